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
    assignments: list[list[Assignment]]
    buckets: tuple[Bucket, ...]
    row_sums: RowSums
    # The same on every rank of the grid, if they agree on the model and the settings.
    digest: str


def make_plan(
    weights: Sequence[Weight],
    settings: MuonSettings,
    grid: Grid,
    shard_rank: int,
    tp_rank: int,
    bucket_size: int,
) -> Plan:
    """Plan both kinds of step for one rank. `bucket_size` is in elements for each owner."""
    duplicated, blockwise = settings.tp_mode == "duplicated", settings.tp_mode == "blockwise"
    blocks = [blocks_of(weight.matrix, grid.tp_size, blockwise) for weight in weights]
    assignments = assign_owners(
        weights,
        blocks,
        grid,
        duplicated=duplicated,
        ns_steps=settings.num_ns_steps,
        bucket_size=bucket_size,
    )
    buckets = tuple(
        lay_out_bucket(
            bucket, weights, grid, shard_rank, tp_rank, duplicated=duplicated, run_limit=bucket_size
        )
        for bucket in assignments
    )
    row_sums = lay_out_row_sums(weights, blocks, grid.tp_size, shard_rank, tp_rank, bucket_size)
    owners = [[(one.weight, *one[2:]) for one in bucket] for bucket in assignments]
    digest = hashlib.sha256(repr((tuple(weights), settings, grid, owners)).encode()).hexdigest()
    return Plan(assignments, buckets, row_sums, digest)
