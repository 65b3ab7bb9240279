"""Oblique steps on fragments, by the plan that row steps use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_muon.rules.oblique import oblique_factors
from megatron_muon.sharding.blocks import Weight, blocks_of
from megatron_muon.sharding.passes import tile_of, tile_sums
from megatron_muon.sharding.row_sums import lay_out_row_sums


class ObliqueFragment(NamedTuple):
    weight: Tensor
    direction: Tensor
    lr: float
    weight_decay: float
    eps: float


class ObliqueEngine:
    """Keeps columns (`dim=0`) or rows (`dim=1`) at unit length. `step` is collective."""

    def __init__(
        self,
        weights: Sequence[Weight],
        dim: int,
        device: torch.device,
        shard_group: dist.ProcessGroup | None = None,
        tp_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._device = device
        self._groups = shard_group, tp_group
        tp_size = tp_group.size() if tp_group else 1
        blocks = [blocks_of(weight.matrix, tp_size) for weight in weights]
        shard_rank, tp_rank = (group.rank() if group else 0 for group in self._groups)
        self._plan = lay_out_row_sums(weights, blocks, tp_size, shard_rank, tp_rank, 0, dim == 1)

    @torch.no_grad()
    def step(self, fragments: Sequence[ObliqueFragment | None]) -> None:
        plan = self._plan
        work = [
            (tile, fragment, tile_of(fragment.weight, tile), tile_of(fragment.direction, tile))
            for tile in plan.cut_tiles
            if (fragment := fragments[tile.run.weight]) is not None
        ]
        # The new length is a difference of these sums, so they are kept in float64.
        sums = torch.zeros(3, plan.size, dtype=torch.float64, device=self._device)
        for tile, _, weight, direction in work:
            w = weight.to(direction.dtype)
            for total, product in zip(
                sums, (w * w, w * direction, direction * direction), strict=True
            ):
                tile_sums(total, tile).add_(product.sum(dim=2 if tile.by_rows else 1))
        for group, partial in zip(self._groups, (plan.shard_sums, plan.tp_sums), strict=True):
            if partial:
                section = sums[:, partial.start : partial.stop]
                dist.all_reduce(
                    reduced := section.clone(memory_format=torch.contiguous_format), group=group
                )
                section.copy_(reduced)
        for tile, fragment, weight, direction in work:
            ww, wd, dd = (
                tile_sums(total, tile).unsqueeze(2 if tile.by_rows else 1) for total in sums
            )
            p, q = oblique_factors(ww, wd, dd, fragment.lr, fragment.weight_decay, fragment.eps)
            weight.copy_(
                torch.addcmul(weight * p.to(direction.dtype), direction, q.to(direction.dtype))
            )
