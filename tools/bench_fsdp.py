"""Times `MuonWithAuxAdam` under FSDP2 beside gathering each matrix on every rank. Use torchrun."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from megatron_muon import MuonWithAuxAdam

HIDDEN, FFN, LAYERS, PERIODS = 768, 3072, 2, 5


def sharded_model(mesh: Any) -> nn.Module:
    """The matrices of transformer layers: Q, K, V, their output, and the MLP's two."""
    shapes = [(HIDDEN, HIDDEN)] * 4 + [(HIDDEN, FFN), (FFN, HIDDEN)]
    model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in LAYERS * shapes))
    fully_shard(model, mesh=mesh)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    return model


def gathering_muon(model: nn.Module) -> Callable[[], None]:
    """The usual port: every rank gathers each matrix and runs the standard form, here in fp32."""
    params: list[Any] = list(model.parameters())
    momenta = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def step() -> None:
        for param, momentum in zip(params, momenta, strict=True):
            direction = param.grad.lerp(momentum.lerp_(param.grad, 0.05), 0.95).full_tensor()
            m, n = direction.shape
            x = (direction.T if m > n else direction) / direction.norm()
            for _ in range(5):
                gram = x @ x.T
                polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
                x = torch.addmm(x, polynomial, x, beta=3.4445)
            own = (x.T if m > n else x).chunk(dist.get_world_size())[dist.get_rank()]
            param.to_local().mul_(1 - 1e-4).add_(own, alpha=-1e-3 * max(1, m / n) ** 0.5)

    return step


def seconds_a_step(step: Callable[[], Any], period: int) -> float:
    times = []
    for count in (0, period):
        for _ in range(count):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        dist.barrier()
        times.append(time.perf_counter())
    return (times[1] - times[0]) / period


def main() -> None:
    size = int(os.environ["WORLD_SIZE"])
    on_gpus = torch.cuda.device_count() >= size
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (size,))
    steps: dict[str, tuple[Callable[[], Any], int]] = {
        "gather": (gathering_muon(sharded_model(mesh)), 1)
    }
    for period in (1, 3):
        optimizer = MuonWithAuxAdam(
            sharded_model(mesh), refresh_period=period, fp32_matmul_prec="high"
        )
        steps[f"K = {period}"] = optimizer.step, period
    rounds = [[seconds_a_step(*each) for each in steps.values()] for _ in range(1 + PERIODS)]
    peer, *ours = map(statistics.median, zip(*rounds[1:], strict=True))
    if dist.get_rank() == 0:
        print(f"\n## FSDP2 on {size} ranks\n\n- gathering on every rank: {peer:.3f} s a step")
        for name, seconds, target in zip(list(steps)[1:], ours, (2.5, 5), strict=True):
            verdict = "met" if peer / seconds >= target else "MISSED"
            print(
                f"- {name}: {seconds:.3f} s, {peer / seconds:.2f} times as fast "
                f"(>= {target}: {verdict})"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
