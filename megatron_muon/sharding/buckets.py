"""One rank's share of one bucket of a refresh: its runs, its exchanges and its batches.

    fragments ──outbound──▶ send buffer ══shard axis══▶ receive buffer ──inbound──┐
    fragments ──resident──────────────────────────────────────────────────────────▶ home
    home: [ TP parts to send | TP parts received | own parts | batches of whole blocks ]

A block that TP does not cut goes straight to its batch. The parts of any other cross the TP axis
within `home`, and `assemble` copies them to the batch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from megatron_muon.sharding.blocks import Part, Weight
from megatron_muon.sharding.owners import Assignment, Grid
from megatron_muon.sharding.runs import NO_WEIGHT, Run, coalesce

# Batches start on multiples of this, so that the copies of a replicated block meet the same
# kernels on every TP rank and stay bit-identical.
_ALIGNMENT = 128


class AllToAll(NamedTuple):
    """Elements sent to, and received from, each rank of an axis on the way to the owners."""

    sent: list[int]
    received: list[int]


class AllGather(NamedTuple):
    """Elements that each TP rank contributes to the start of `home`."""

    size: int


class Batch(NamedTuple):
    """Whole blocks of one shape, side by side in `home`."""

    offset: int
    blocks: int
    rows: int
    cols: int
    block_shape: tuple[int, int]


@dataclass(frozen=True)
class Bucket:
    outbound: tuple[Run, ...]
    shard_exchange: AllToAll | None
    inbound: tuple[Run, ...]
    resident: tuple[Run, ...]
    tp_exchange: AllToAll | AllGather | None
    assemble: tuple[Run, ...]
    batches: tuple[Batch, ...]
    disassemble: tuple[Run, ...]
    home_size: int

    @cached_property
    def returning(self) -> tuple[Run, ...]:
        """The way back of `inbound`."""
        return tuple(run.reversed() for run in self.inbound)


def lay_out_bucket(
    assignments: Sequence[Assignment],
    weights: Sequence[Weight],
    grid: Grid,
    shard_rank: int,
    tp_rank: int,
    *,
    duplicated: bool,
    run_limit: int,
) -> Bucket:
    """Turn a bucket's assignments into what the rank (shard_rank, tp_rank) has to do."""
    # Sender and receiver walk the same order, so no indices travel.
    ordered = sorted(assignments, key=lambda one: (_batch_key(one), one.weight, _top(one)))
    local = [one for one in ordered if one.shard_rank == shard_rank]
    cut = [one for one in local if one.block.is_cut]
    stage = _stage_for_all_gather if duplicated else _stage_for_all_to_all
    tp_exchange, staged, home_size = stage(cut, grid.tp_size, tp_rank)

    batches, assemble, disassemble = [], [], []
    owned = (one for one in local if tp_rank in one.tp_ranks)
    for (rows, cols, shape, _), members in groupby(owned, _batch_key):
        offset = home_size = -(-home_size // _ALIGNMENT) * _ALIGNMENT
        for one in members:
            if not one.block.is_cut:
                staged[one, tp_rank] = home_size
            for rank, run in _assembly(one, staged, home_size):
                assemble.append(run)
                if rank == tp_rank or not duplicated:
                    disassemble.append(run.reversed())
            home_size += rows * cols
        batches.append(Batch(offset, (home_size - offset) // (rows * cols), rows, cols, shape))

    # By peer: (weight, offset in the fragment or in home, elements).
    leaving: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    arriving: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    resident, travels = [], False
    for one in ordered:
        if (part := one.block.parts.get(tp_rank)) is None:
            continue
        weight = weights[one.weight]
        travels |= weight.holders(part) != range(one.shard_rank, one.shard_rank + 1)
        if one.shard_rank != shard_rank:
            for start, _, width in _held(weight, part, shard_rank):
                leaving[one.shard_rank].append((one.weight, start, width))
            continue
        for holder in weight.holders(part):
            for start, position, width in _held(weight, part, holder):
                target = staged[one, tp_rank] + position
                if holder == shard_rank:
                    resident.append(Run(one.weight, start, target, width))
                else:
                    arriving[holder].append((NO_WEIGHT, target, width))

    outbound, sent = _pack_by_peer(leaving, grid.shard_size)
    inbound, received = _pack_by_peer(arriving, grid.shard_size)
    return Bucket(
        outbound=coalesce(outbound, run_limit),
        shard_exchange=AllToAll(sent, received) if travels else None,
        inbound=coalesce((run.reversed() for run in inbound), run_limit),
        resident=coalesce(resident, run_limit),
        tp_exchange=tp_exchange if cut else None,
        assemble=coalesce(assemble, run_limit),
        batches=tuple(batches),
        disassemble=coalesce(disassemble, run_limit),
        home_size=home_size,
    )


# Where in `home` the part of an assignment's block that a TP rank holds is put.
type _Staged = dict[tuple[Assignment, int], int]


def _stage_for_all_to_all(
    cut: Sequence[Assignment], tp_size: int, tp_rank: int
) -> tuple[AllToAll, _Staged, int]:
    staged: _Staged = {}
    exchange = AllToAll([0] * tp_size, [0] * tp_size)
    peers = [rank for rank in range(tp_size) if rank != tp_rank]
    size = 0
    for holder, owner, counts, peer in (
        *((tp_rank, peer, exchange.sent, peer) for peer in peers),
        *((peer, tp_rank, exchange.received, peer) for peer in peers),
        (tp_rank, tp_rank, [0], 0),
    ):
        for one in cut:
            if one.tp_ranks == (owner,) and holder in one.block.parts:
                staged[one, holder] = size
                size += one.block.parts[holder].size
                counts[peer] += one.block.parts[holder].size
    return exchange, staged, size


def _stage_for_all_gather(
    cut: Sequence[Assignment], tp_size: int, tp_rank: int
) -> tuple[AllGather, _Staged, int]:
    offsets: _Staged = {}
    sizes = [0] * tp_size
    for one in cut:
        for rank, part in one.block.parts.items():
            offsets[one, rank] = sizes[rank]
            sizes[rank] += part.size
    size = max(sizes)
    staged = {(one, rank): rank * size + offset for (one, rank), offset in offsets.items()}
    return AllGather(size), staged, tp_size * size


def _assembly(one: Assignment, staged: _Staged, offset: int) -> Iterator[tuple[int, Run]]:
    """Yield (TP rank, run) for each staged part of a cut block that starts at `offset`.

    Parts are stacked in rank order. That may permute the block's rows, which NS commutes with.
    """
    block = one.block
    for rank, part in block.parts.items() if block.is_cut else ():
        source = staged[one, rank]
        if part.cols == block.cols:
            yield rank, Run(NO_WEIGHT, source, offset, part.size)
            offset += part.size
        else:
            yield rank, Run(NO_WEIGHT, source, offset, part.cols, part.rows, part.cols, block.cols)
            offset += part.cols


def _pack_by_peer(
    stretches: dict[int, list[tuple[int, int, int]]], ranks: int
) -> tuple[list[Run], list[int]]:
    """Lay stretches end to end in an exchange buffer; return their runs and each peer's size."""
    ordered = [stretch for peer in sorted(stretches) for stretch in stretches[peer]]
    targets = accumulate((width for _, _, width in ordered), initial=0)
    runs = [
        Run(weight, source, target, width)
        for (weight, source, width), target in zip(ordered, targets, strict=False)
    ]
    sizes = [0] * ranks
    for peer, held in stretches.items():
        sizes[peer] = sum(width for _, _, width in held)
    return runs, sizes


def _held(weight: Weight, part: Part, shard_rank: int) -> Iterator[tuple[int, int, int]]:
    """Yield (offset in the fragment, offset in the part, elements) for what a rank holds."""
    origin, position = weight.first_element(shard_rank), 0
    for top, bottom in part.ranges:
        start, stop = weight.clip(top * part.cols, bottom * part.cols, shard_rank)
        if start < stop:
            yield start - origin, position + start - top * part.cols, stop - start
        position += (bottom - top) * part.cols


def _batch_key(one: Assignment) -> tuple[int, int, tuple[int, int], bool]:
    # Replicated blocks are batched apart: a product's rounding can depend on the batch size.
    return one.block.rows, one.block.cols, one.block.shape, one.block.replicated


def _top(one: Assignment) -> tuple[int, int]:
    rank, part = next(iter(one.block.parts.items()))
    return rank, part.ranges[0][0]
