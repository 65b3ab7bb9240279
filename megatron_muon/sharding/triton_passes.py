"""The passes as Triton kernels: one launch serves all of a rank's fragments."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from megatron_muon.kernels import launch
from megatron_muon.kernels import rows as row_kernels
from megatron_muon.kernels import runs as run_kernels
from megatron_muon.kernels.table import Table, make_table, on_host, upload
from megatron_muon.rules.norms import ZERO_NORM
from megatron_muon.sharding.passes import Fragments, Passes, RowScale
from megatron_muon.sharding.row_sums import Tile
from megatron_muon.sharding.runs import Run

_TYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}


class _Pieces(NamedTuple):
    table: Table
    scales: Tensor
    # Which partial sums belong to which sum, as `add_partials` reads it.
    order: Tensor
    starts: Tensor
    targets: Tensor


class Tables:
    """A plan's runs and tiles on the device. Each table is built when it is first needed."""

    def __init__(self, device: torch.device, row_scale: RowScale) -> None:
        # With its index, as a tensor reports it.
        self.device = torch.empty(0, device=device).device
        self.row_scale = row_scale
        # Keeping the sequence itself stops its id from being used again.
        self._built: dict[int, tuple[Sequence[Any], Any]] = {}

    def of[T](self, work: Sequence[Any], build: Callable[[Any], T]) -> T:
        if id(work) not in self._built:
            self._built[id(work)] = work, build(work)
        built: T = self._built[id(work)][1]
        return built

    def runs(self, runs: Sequence[Run]) -> Table:
        programs = [run_kernels.programs(run.width, run.repeats) for run in runs]
        return make_table(runs, programs, self.device)

    def whole_rows(self, tiles: Sequence[Tile]) -> dict[int, tuple[Table, Tensor]]:
        by_width: dict[int, list[Tile]] = defaultdict(list)
        for tile in _unrolled(tiles):
            by_width[row_kernels.row_width(tile.cols)].append(tile)
        return {
            width: (
                make_table(list(map(_entry, alike)), [tile.rows for tile in alike], self.device),
                self._scales(alike),
            )
            for width, alike in by_width.items()
        }

    def pieces(self, tiles: Sequence[Tile]) -> _Pieces:
        tiles = _unrolled(tiles)
        entries, programs, sum_of, partials = [], [], [], 0
        for tile in tiles:
            along, across = row_kernels.pieces(tile.rows, tile.cols, tile.by_rows)
            entries.append((*_entry(tile), partials))
            programs.append(along * across)
            lines = torch.arange(tile.rows if tile.by_rows else tile.cols, device="cpu")
            sum_of.append((tile.run.target + lines).repeat(along))
            partials += len(sum_of[-1])
        ordered, order = torch.cat(sum_of).sort(stable=True)
        targets, counts = ordered.unique_consecutive(return_counts=True)
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        return _Pieces(
            make_table(entries, programs, self.device),
            self._scales(tiles),
            *(upload(tensor, self.device) for tensor in (order, starts, targets)),
        )

    def _scales(self, tiles: Sequence[Tile]) -> Tensor:
        scales = [self.row_scale(*tile.block_shape) for tile in tiles]
        return upload(on_host(scales, torch.float32), self.device)


def _unrolled(tiles: Sequence[Tile]) -> list[Tile]:
    return [tile._replace(run=run) for tile in tiles for run in tile.run.stretches()]


def _entry(tile: Tile) -> tuple[int, ...]:
    run = tile.run
    return run.weight, run.source, tile.rows, tile.cols, run.target, int(tile.by_rows)


def fastest_passes(fragments: Fragments, nesterov: bool, tables: Tables) -> Passes:
    """Choose the kernels, unless a tensor is not plain memory, as a quantized subclass is not."""
    for weight, grad, momentum, _ in filter(None, fragments):
        for tensor in (weight, grad, momentum):
            if not (
                type(tensor) is Tensor
                and tensor.device == tables.device
                and tensor.is_contiguous()
                and tensor.numel() == weight.numel()
            ):
                return Passes(fragments, nesterov, tables.row_scale)
    return TritonPasses(fragments, nesterov, tables)


class TritonPasses(Passes):
    """The kernels write through raw addresses, which hold for this step only."""

    def __init__(self, fragments: Fragments, nesterov: bool, tables: Tables) -> None:
        super().__init__(fragments, nesterov, tables.row_scale)
        self._tables = tables
        device, count = tables.device, len(fragments)
        # A kernel is compiled for its types, so each combination of them gets a launch.
        addresses: dict[tuple[torch.dtype, ...], list[int]] = defaultdict(lambda: [0] * 3 * count)
        rates = [0.0] * 4 * count
        written: list[Tensor] = []
        for index, fragment in enumerate(fragments):
            if fragment is None:
                continue
            weight, grad, momentum, (lr, _, beta) = fragment
            addresses[weight.dtype, grad.dtype, momentum.dtype][3 * index : 3 * index + 3] = (
                weight.data_ptr(),
                grad.data_ptr(),
                momentum.data_ptr(),
            )
            rates[4 * index : 4 * index + 4] = lr, fragment.rates.decay, beta, 1 - beta
            written += weight, momentum
        torch.autograd.graph.increment_version(written)
        self._rates = upload(on_host(rates, torch.float32), device)
        self._addresses = {
            dtypes: upload(on_host(each, torch.int64), device) for dtypes, each in addresses.items()
        }

    def pack(self, runs: Sequence[Run], buffer: Tensor) -> None:
        if runs:
            self._launch(run_kernels.pack, self._tables.of(runs, self._tables.runs), buffer)

    def move(self, runs: Sequence[Run], source: Tensor, target: Tensor) -> None:
        if runs:
            table = self._tables.of(runs, self._tables.runs)
            launch(run_kernels.move, table.programs, *table, source, target)

    def apply(self, runs: Sequence[Run], buffer: Tensor) -> None:
        if runs:
            self._launch(run_kernels.apply, self._tables.of(runs, self._tables.runs), buffer)

    def step_rows(self, tiles: Sequence[Tile]) -> None:
        if not tiles:
            return
        for width, (table, scales) in self._tables.of(tiles, self._tables.whole_rows).items():
            self._launch(
                row_kernels.step_rows,
                table,
                scales,
                ZERO_SUM=ZERO_NORM**2,
                WIDTH=width,
                num_warps=max(width // 512, 1),
            )

    def sum_squares(self, tiles: Sequence[Tile], sums: Tensor) -> None:
        if not tiles:
            return
        table, _, order, starts, targets = self._tables.of(tiles, self._tables.pieces)
        partials = sums.new_zeros(len(order))
        self._launch(row_kernels.sum_squares, table, partials)
        programs = -(-len(targets) // row_kernels.SUMS_PER_PROGRAM.value)
        launch(
            row_kernels.add_partials, programs, partials, order, starts, targets, sums, len(targets)
        )

    def apply_rows(self, tiles: Sequence[Tile], inverse: Tensor) -> None:
        if tiles:
            table, scales, *_ = self._tables.of(tiles, self._tables.pieces)
            self._launch(row_kernels.apply_rows, table, scales, inverse)

    def _launch(self, kernel: Any, table: Table, *tensors: Tensor, **options: Any) -> None:
        for dtypes, addresses in self._addresses.items():
            known = dict(zip(("WEIGHT", "GRAD", "MOMENTUM"), map(_TYPES.get, dtypes), strict=True))
            known["NESTEROV"] = self.nesterov
            constants = {name: known[name] for name in kernel.arg_names if name in known}
            arguments = (*table, addresses, self._rates, *tensors)
            launch(kernel, table.programs, *arguments, **constants, **options)
