"""Measures the update's error against float64, for each precision setting and kind of spectrum."""

from typing import Any

import torch
from torch import Tensor

from megatron_muon import MuonSettings
from megatron_muon.sharding.blocks import Matrix, Weight
from megatron_muon.sharding.engine import Engine
from megatron_muon.sharding.fusion import Fusion
from megatron_muon.sharding.passes import Fragment, Rates
from megatron_muon.sharding.reference import reference_update

ROWS, COLS, STEPS, MOMENTUM = 96, 384, 100, 0.95
SETTINGS: dict[str, dict[str, Any]] = {
    "`high`": {"fp32_matmul_prec": "high"},
    "`medium`": {},
    "`high`, bf16 momentum": {"fp32_matmul_prec": "high", "momentum_dtype": "bf16"},
    "`medium`, bf16 momentum": {"momentum_dtype": "bf16"},
}


def worst_error(settings: MuonSettings, grads: Tensor) -> float:
    weight = Weight("weight", Matrix(Fusion((ROWS,)), COLS), ROWS * COLS)
    engine = Engine([weight], settings, grads.device)
    dtype = torch.bfloat16 if settings.momentum_dtype == "bf16" else torch.float32
    momentum, exact = grads.new_zeros(ROWS * COLS, dtype=dtype), torch.zeros_like(grads[0]).double()
    errors = []
    for t, grad in enumerate(grads):
        update = torch.zeros_like(grad)
        engine.step([Fragment(update.view(-1), grad.view(-1), momentum, Rates(-1, 0, MOMENTUM))], t)
        expected = reference_update(exact.lerp_(grad.double(), 1 - MOMENTUM), t, settings)
        errors.append(float((update - expected).norm() / expected.norm()))
    return max(errors)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    basis = torch.linalg.qr(torch.randn(ROWS, ROWS)).Q
    noise, ranks = torch.randn(STEPS, ROWS, COLS), torch.arange(1.0, ROWS + 1)
    spectra = [((basis * ranks**-power) @ noise).to(device) for power in (0, 1, 2)]
    print("| setting | flat | 1/k | 1/k² |\n|---|--:|--:|--:|")
    for name, options in SETTINGS.items():
        errors = (worst_error(MuonSettings(**options), grads) for grads in spectra)
        print(f"| {name} | {' | '.join(f'{error:.1e}' for error in errors)} |")


if __name__ == "__main__":
    main()
