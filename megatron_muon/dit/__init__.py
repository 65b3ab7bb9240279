"""A text-to-image diffusion transformer on Megatron: data, training, sampling and evaluation."""
