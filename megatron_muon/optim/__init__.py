"""`torch.optim` front ends, for plain tensors and DTensors. They never import Megatron."""
