"""One rank's plan, computed from shapes and layouts alone: no tensors and no communication."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_muon.settings import MuonSettings
from megatron_muon.sharding.blocks import Weight, blocks_of
from megatron_muon.sharding.buckets import Bucket, lay_out_bucket
from megatron_muon.sharding.owners import Assignment, Grid, assign_owners
from megatron_muon.sharding.row_sums import RowSums, lay_out_row_sums


@dataclass(frozen=True)
class Plan:
    buckets: tuple[Bucket, ...]
    row_sums: RowSums
    # The same on every rank of the grid, if they agree on the model and the settings.
    digest: str


class Planner:
    """What all ranks of a grid decide alike. `bucket_size` is in elements for each owner."""

    def __init__(
        self, weights: Sequence[Weight], settings: MuonSettings, grid: Grid, bucket_size: int
    ) -> None:
        self._weights = weights
        self._grid = grid
        self._bucket_size = bucket_size
        self._duplicated = settings.tp_mode == "duplicated"
        blockwise = settings.tp_mode == "blockwise"
        self._blocks = [blocks_of(weight.matrix, grid.tp_size, blockwise) for weight in weights]
        self.assignments = assign_owners(
            weights,
            self._blocks,
            grid,
            duplicated=self._duplicated,
            ns_steps=settings.num_ns_steps,
            bucket_size=bucket_size,
        )

    def bucket(self, assignments: Sequence[Assignment], shard_rank: int, tp_rank: int) -> Bucket:
        return lay_out_bucket(
            assignments,
            self._weights,
            self._grid,
            shard_rank,
            tp_rank,
            duplicated=self._duplicated,
            run_limit=self._bucket_size,
        )

    def row_sums(self, shard_rank: int, tp_rank: int) -> RowSums:
        # A tile is read several times, so it is kept small enough to stay in the cache.
        limit = -(-self._bucket_size // 4)
        return lay_out_row_sums(
            self._weights, self._blocks, self._grid.tp_size, shard_rank, tp_rank, limit
        )


def make_plan(
    weights: Sequence[Weight],
    settings: MuonSettings,
    grid: Grid,
    shard_rank: int,
    tp_rank: int,
    bucket_size: int,
) -> Plan:
    """Plan both kinds of step for one rank."""
    planner = Planner(weights, settings, grid, bucket_size)
    assignments = planner.assignments
    buckets = tuple(planner.bucket(bucket, shard_rank, tp_rank) for bucket in assignments)
    owners = [[(one.weight, *one[2:]) for one in bucket] for bucket in assignments]
    digest = hashlib.sha256(repr((tuple(weights), settings, grid, owners)).encode()).hexdigest()
    return Plan(buckets, planner.row_sums(shard_rank, tp_rank), digest)
