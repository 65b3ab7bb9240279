"""What one step should do to a whole weight, worked out with no plan, to check the engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_muon.settings import MuonSettings
from megatron_muon.sharding.blocks import Matrix
from megatron_muon.sharding.passes import Fragment
from megatron_muon.sharding.reference import reference_update

# A wrong split is off by more than 0.1.
_TOLERANCES = {"high": 1e-3, "medium": 3e-2}


class Prediction:
    """Made before a step from whole (experts, rows, columns) tensors, and checked after it."""

    def __init__(
        self, whole: Fragment, matrix: Matrix, tp_size: int, t: int, settings: MuonSettings
    ) -> None:
        (lr, weight_decay, beta), grad = whole.rates, whole.grad.float()
        momentum = whole.momentum.float().lerp(grad, 1 - beta)
        if settings.momentum_dtype == "bf16":
            momentum = momentum.bfloat16().float()
        direction = grad.lerp(momentum, beta) if settings.nesterov else momentum

        update, noise = _update(direction, matrix, tp_size, t, settings), 0.0
        if settings.fp32_matmul_prec != "high" and t % settings.refresh_period == 0:
            unrounded, update = update, _update(direction.bfloat16(), matrix, tp_size, t, settings)
            # On a steep spectrum NS magnifies rounding. An fp16 iteration adds less than bf16 did.
            noise = (update - unrounded).norm().item() / 2
        before = whole.weight.double()
        change = -lr * (update + weight_decay * before)
        self._expected, self._size = before + change, change.norm().item()
        self._allowed = (
            _TOLERANCES[settings.fp32_matmul_prec] * self._size
            + lr * noise
            + max(torch.finfo(whole.weight.dtype).eps, 2**-22) * self._expected.norm().item()
        )

    def check(self, name: str, weight: Tensor) -> str:
        """Describe the error of the updated whole weight, or raise if it is too large."""
        error = (weight.double() - self._expected).norm().item()
        text = f"error {error / self._size:.2e}" if self._size else "not measured: the rate is zero"
        if not error <= self._allowed:
            raise ValueError(
                f"--muon-verify-steps: the update of {name} differs from the reference ({text}). "
                "Do not train with this configuration."
            )
        return text


def join_tp_slices(matrix: Matrix, slices: Sequence[Tensor], cols: int) -> Tensor:
    """Put the TP ranks' flat slices of `cols` columns together as (experts, rows, columns)."""
    fusion = matrix.fusion
    if matrix.tp_dim == 0 and fusion.cut_per_part:
        heights = [part // len(slices) for part in fusion.parts]
        parts = [each.view(-1, sum(heights), cols).split(heights, dim=1) for each in slices]
        whole = torch.cat([piece for part in zip(*parts, strict=True) for piece in part], dim=1)
        return whole.view(matrix.experts, fusion.rows, cols)
    pieces = [each.view(matrix.experts, -1, cols) for each in slices]
    return torch.cat(pieces, dim=2 if matrix.tp_dim == 1 else 1)


def _update(
    direction: Tensor, matrix: Matrix, tp_size: int, t: int, settings: MuonSettings
) -> Tensor:
    fusion = matrix.fusion
    labels = []
    for group in range(fusion.groups):
        for part, rows in enumerate(fusion.parts):
            if matrix.split == "head" and fusion.head_sizes:
                labels += [(part, group, row // fusion.head_sizes[part]) for row in range(rows)]
            else:
                labels += [(0 if matrix.split == "none" else part, 0, 0)] * rows

    ranks, column_parts = [0] * fusion.rows, 1
    if settings.tp_mode == "blockwise" and matrix.tp_dim == 0:
        marks = [torch.full(matrix.local_shape(tp_size)[:1], rank) for rank in range(tp_size)]
        ranks = join_tp_slices(matrix, marks, cols=1)[0, :, 0].tolist()
    elif settings.tp_mode == "blockwise" and matrix.tp_dim == 1:
        column_parts = tp_size
    blocks: dict[Any, list[int]] = {}
    for row, key in enumerate(zip(labels, ranks, strict=True)):
        blocks.setdefault(key, []).append(row)

    update = torch.empty_like(direction, dtype=torch.float64)
    for expert in range(matrix.experts):
        for block in blocks.values():
            pieces = direction[expert, block].chunk(column_parts, dim=1)
            updates = [reference_update(piece, t, settings, matrix.transposed) for piece in pieces]
            update[expert, block] = torch.cat(updates, dim=1)
    return update
