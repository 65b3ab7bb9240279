"""The start-up check of each Triton kernel against the PyTorch path, and the choice after it."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from megatron_muon import kernels
from megatron_muon.settings import MuonSettings
from megatron_muon.sharding.blocks import Matrix, Weight, blocks_of
from megatron_muon.sharding.fusion import Fusion
from megatron_muon.sharding.passes import Fragment, Passes, Rates
from megatron_muon.sharding.precision import Precision
from megatron_muon.sharding.row_sums import LONGEST_WHOLE_ROW, lay_out_row_sums
from megatron_muon.sharding.runs import Run

# (what was run, the kernel's result, PyTorch's, the coarsest type that it passed through)
type _Comparison = tuple[str, Tensor, Tensor, torch.dtype]

_RUNS = (Run(0, 5, 3, 2500), Run(0, 3001, 2600, 77, 9, 131, 90))
_BUFFER = 4500


def find_fault(
    settings: MuonSettings,
    device: torch.device,
    matrices: Collection[Matrix],
    dtypes: Collection[torch.dtype],
) -> str | None:
    """Run the kernels that these matrices and weight types need. Describe the first to fail."""
    if settings.kernels != "triton" or not kernels.can_run(device):
        return None
    # A generator of our own leaves the training run's random numbers as they are.
    generator = torch.Generator().manual_seed(0)
    # Whole rows have a kernel for each power of two.
    longest = min(max((matrix.cols for matrix in matrices), default=0), LONGEST_WHOLE_ROW)
    widths = [2**power - 3 for power in range(8, max((longest - 1).bit_length(), 8) + 1)]
    checks = [_passes(settings, device, widths, dtype, generator) for dtype in dtypes]
    if settings.uses_symmetric_kernel:
        checks.append(_products(Precision.of(settings, device).ns, device, generator))
    try:
        for name, result, expected, dtype in chain(*checks):
            allowed = max(4 * torch.finfo(dtype).eps, 1e-5) * expected.abs().max()
            if not (result - expected).abs().max() <= allowed:
                return f"the kernel for {name} does not give PyTorch's result"
    except Exception as error:  # Triton raises many types, say without a C compiler.
        return f"a kernel could not run ({type(error).__name__}: {str(error)[-300:]})"
    return None


def choose_kernels(
    settings: MuonSettings, device: torch.device, faults: Sequence[str | None]
) -> tuple[MuonSettings, str]:
    """From every rank's `find_fault`, return the settings to run with, and a line for the log."""
    if fault := next(filter(None, faults), None):
        text = f"warning: {fault} on at least one rank, so all ranks use PyTorch's operations"
        return replace(settings, kernels="torch", use_syrk=False), text
    if settings.kernels == "torch":
        return settings, "kernels: PyTorch's"
    if not kernels.can_run(device):
        return settings, f"kernels: PyTorch's, since Triton cannot run here ({device.type})"
    products = "Triton's" if settings.uses_symmetric_kernel else "PyTorch's"
    return settings, f"kernels: Triton's passes and {products} products; the start-up check passed"


def _passes(
    settings: MuonSettings,
    device: torch.device,
    widths: Sequence[int],
    dtype: torch.dtype,
    generator: torch.Generator,
) -> Iterator[_Comparison]:
    from megatron_muon.sharding.triton_passes import Tables, TritonPasses

    def random(size: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(size, generator=generator, device="cpu").to(device, dtype)

    def row_scale(m: int, n: int) -> float:
        return math.sqrt(max(m, n))

    # Shard rank 1 lacks the first three elements of each weight, and the last two.
    shapes = [(261, 135), (3, 2100), *((4, width) for width in widths)]
    weights = [Weight("", Matrix(Fusion((m,)), n), m * n - 5, m * n - 8) for m, n in shapes]
    plan = lay_out_row_sums(weights, [blocks_of(each.matrix) for each in weights], 1, 1, 0, 0)
    precision = Precision.of(settings, device)
    types = (dtype, dtype, precision.momentum)
    fragments = [[random(each.shard_size, type_) for type_ in types] for each in weights]
    buffer, other = random(_BUFFER, precision.wire), random(_BUFFER, precision.wire)
    sums = random(plan.size, torch.float32).abs() / 10
    calls: dict[str, tuple[Any, ...]] = {
        "pack": (_RUNS, buffer),
        "move": (_RUNS, other, buffer),
        "apply": (_RUNS, buffer),
        "step_rows": (plan.whole_rows,),
        "sum_squares": (plan.cut_tiles, sums),
        "apply_rows": (plan.cut_tiles, sums),
    }
    tables, rates = Tables(device, row_scale), Rates(lr=0.5, weight_decay=0.5, momentum=0.7)
    for name, (work, *given) in calls.items():
        outcomes = []
        for is_triton in (True, False):
            tensors = [tensor.clone() for tensor in given]
            own = [Fragment(w.clone(), g.clone(), m.clone(), rates) for w, g, m in fragments]
            passes = (
                TritonPasses(own, settings.nesterov, tables)
                if is_triton
                else Passes(own, settings.nesterov, row_scale)
            )
            getattr(passes, name)(work, *tensors)
            outcomes.append([*tensors, *(tensor for each in own for tensor in each[:3])])
        for result, expected in zip(*outcomes, strict=True):
            coarsest = max(result.dtype, precision.momentum, key=lambda t: torch.finfo(t).eps)
            yield name, result, expected, coarsest


def _products(
    dtype: torch.dtype, device: torch.device, generator: torch.Generator
) -> Iterator[_Comparison]:
    """Try each layout of the operands that NS uses: on odd sizes, and on both kinds of tile."""
    from megatron_muon.kernels.symmetric import symmetric_product

    for n, depth in ((75, 83), (80, 144), (528, 80)):
        x = torch.randn(2, n, depth, generator=generator, device="cpu") / math.sqrt(depth)
        x = x.to(device, dtype)
        tall, gram = x.mT.contiguous(), x @ x.mT
        for left, right, addend in ((x, x.mT, None), (tall.mT, tall, None), (gram, gram, gram)):
            expected = 0.7 * left.double() @ right.double() - (
                0 if addend is None else 1.5 * addend.double()
            )
            result = symmetric_product(left, right, addend, 0.7, -1.5)
            yield "symmetric products", result, expected, dtype
