"""One rank's plan for a row step: which elements add to which sum of squares."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_muon.rules.norms import normalizes_rows
from megatron_muon.sharding.blocks import Block, Weight
from megatron_muon.sharding.runs import Run, coalesce

# A longer row does not fit a GPU's registers, so it takes two passes, as a row that is cut does.
LONGEST_WHOLE_ROW = 2**14


class Tile(NamedTuple):
    """Rectangles of `cols` columns within a fragment, all from blocks of one shape.

    The run's source is the fragment. Its target is the first of the rectangle's sums: one for
    each row, or for each column.
    """

    run: Run
    cols: int
    block_shape: tuple[int, int]
    by_rows: bool

    @property
    def rows(self) -> int:
        return self.run.width // self.cols


@dataclass(frozen=True)
class RowSums:
    # Rows that lie whole on this rank need no one else's sums, and can take their step at once.
    whole_rows: tuple[Tile, ...]
    cut_tiles: tuple[Tile, ...]
    size: int
    # The sums that are partial along each axis. Sums outside both never travel.
    shard_sums: range
    tp_sums: range


class _Region(NamedTuple):
    """The sums of all of a weight's wide blocks, or those of one tall block."""

    weight: int
    blocks: list[Block]
    length: int
    # True if only the rows that the shard axis cuts have sums: one for each rank that starts one.
    sparse: bool


# (partial along the shard axis, partial along TP), in an order that keeps each axis contiguous.
_SECTIONS = ((True, False), (True, True), (False, True), (False, False))


def lay_out_row_sums(
    weights: Sequence[Weight],
    blocks: Sequence[Sequence[Block]],
    tp_size: int,
    shard_rank: int,
    tp_rank: int,
    run_limit: int,
    by_rows: bool | None = None,
) -> RowSums:
    """Give every row or column that needs one a sum, at the same index on all ranks.

    `by_rows` gives a sum to all rows or to all columns, instead of to those that RowNorm scales.
    """

    def sums_rows(block: Block) -> bool:
        return normalizes_rows(*block.shape) != block.transposed if by_rows is None else by_rows

    regions: dict[tuple[bool, bool], list[_Region]] = defaultdict(list)
    for index, weight in enumerate(weights):
        rows, cols = weight.matrix.local_shape(tp_size)
        boundaries = weight.holder(rows * cols - 1) - weight.holder(0)
        wide = []
        for block in blocks[index]:
            if sums_rows(block):
                wide.append(block)
            else:
                across_tp = block.is_cut and block.cols == cols
                regions[boundaries > 0, across_tp].append(_Region(index, [block], cols, False))
        if wide:
            across_tp = wide[0].cols != cols
            sparse = by_rows is None and not across_tp and cols <= LONGEST_WHOLE_ROW
            region = _Region(index, wide, boundaries if sparse else rows, sparse)
            regions[boundaries > 0, across_tp].append(region)

    # By (whole rows, then the rest of a tile).
    runs: dict[tuple[bool, int, tuple[int, int], bool], list[Run]] = defaultdict(list)
    size, ends = 0, []
    for section in _SECTIONS:
        for index, members, length, sparse in regions[section]:
            weight = weights[index]
            for block in members:
                for start, row, col, rows, cols in _rectangles(
                    weight, block, shard_rank, tp_rank, run_limit
                ):
                    whole, line = sparse and cols == block.cols, row if sums_rows(block) else col
                    if sparse:
                        line = 0 if whole else weight.holder(row * block.cols) - weight.holder(0)
                    run = Run(index, start, size + line, rows * cols)
                    runs[whole, cols, block.shape, sums_rows(block)].append(run)
            size += length
        ends.append(size)

    def tiles(whole: bool) -> tuple[Tile, ...]:
        alike = (key for key in runs if key[0] == whole)
        return tuple(Tile(run, *key[1:]) for key in alike for run in coalesce(runs[key], run_limit))

    return RowSums(tiles(True), tiles(False), size, range(ends[1]), range(ends[0], ends[2]))


def _rectangles(
    weight: Weight, block: Block, shard_rank: int, tp_rank: int, limit: int
) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield (offset in the fragment, row, column, rows, columns) for a rank's share of a block.

    A fragment can start and end in the middle of a row, so a range of rows gives up to three,
    and more if it has over `limit` elements. A limit of 0 is none.
    """
    if (part := block.parts.get(tp_rank)) is None:
        return
    origin = weight.first_element(shard_rank)
    for top, bottom in part.ranges:
        start, stop = weight.clip(top * part.cols, bottom * part.cols, shard_rank)
        while start < stop:
            row, col = divmod(start, part.cols)
            cols = min(part.cols - col, stop - start)
            rows = max(min(stop - start, limit or stop) // cols, 1) if cols == part.cols else 1
            yield start - origin, row, col, rows, cols
            start += rows * cols
