"""`--muon-verify-steps`: the applied update against a plain reference that uses no plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.fp8_utils import is_float8tensor, is_grouped_tensor_with_quantized_storage
from torch import Tensor

from megatron_muon.megatron.inner import Holding, InnerOptimizer
from megatron_muon.megatron.report import on_every_rank, say
from megatron_muon.megatron.routing import Route
from megatron_muon.rules.reference import reference_update
from megatron_muon.settings import MuonSettings
from megatron_muon.sharding.blocks import Matrix

# A wrong split is off by more than 0.1.
_TOLERANCES = {"high": 1e-3, "medium": 3e-2}
# Delayed FP8 scaling can saturate the few largest elements of a weight that has just grown.
_STALE_SHARE = 0.01


@dataclass
class _Check:
    """One weight of each kind, with what its current step should do and did."""

    inner: InnerOptimizer
    route: Route
    matrix: Matrix
    before: Tensor | None = None
    expected: Tensor | None = None
    allowed: float = 0.0
    error: float = 0.0

    @property
    def holding(self) -> Holding:
        return self.inner.holdings[self.route]


class Verifier:
    """Checks the first steps that an optimizer applies. All its methods are collective."""

    def __init__(
        self,
        inners: Sequence[InnerOptimizer],
        settings: MuonSettings,
        world: Any,
        gathers_late: bool,
    ) -> None:
        self._settings = settings
        self._world = world
        self._steps_left = settings.verify_steps
        # With --overlap-param-gather the model gets its weights during the next forward pass.
        self._gathers_late = gathers_late
        self._copies_due = False
        self._inners = inners
        self._checks: list[_Check] = []
        for inner in inners:
            kinds = {route.kind: route for route in reversed(inner.holdings)}
            checks = [
                _Check(inner, route, route.matrix) for route in kinds.values() if route.matrix
            ]
            inner.after_update.append(partial(self._measure, checks))
            self._checks += checks

    @torch.no_grad()
    def around(self, step: Callable[[], bool]) -> bool:
        """Run one optimizer step, and raise on every rank if it was not the reference's."""
        if self._copies_due:
            self._copies_due = False
            self._conclude("forward copies", self._copy_errors)
        if not self._steps_left:
            return step()
        self._steps_left -= 1
        label = f"update {self._inners[0].t}"
        for check in self._checks:
            self._predict(check)
        success = step()
        self._conclude(label, self._update_errors)
        self._copies_due = self._gathers_late
        if not self._gathers_late:
            self._conclude("forward copies", self._copy_errors)
        return success

    def _predict(self, check: _Check) -> None:
        inner, master, settings = check.inner, check.holding.master, self._settings
        lr, weight_decay, beta = inner.rates(check.route)
        grad = _whole(check, None if master is None else master.grad)
        momentum = _whole(check, None if master is None else inner.state[master]["exp_avg"])
        momentum = momentum.lerp(grad, 1 - beta)
        if settings.momentum_dtype == "bf16":
            momentum = momentum.bfloat16().float()
        direction = grad.lerp(momentum, beta) if settings.nesterov else momentum

        update, noise = _reference(check, direction, inner.t, settings), 0.0
        if settings.fp32_matmul_prec != "high" and inner.t % settings.refresh_period == 0:
            unrounded, update = update, _reference(check, direction.bfloat16(), inner.t, settings)
            # On a steep spectrum NS magnifies rounding. An fp16 iteration adds less than bf16 did.
            noise = (update - unrounded).norm().item() / 2
        check.before = _whole(check, master).double()
        check.expected = -lr * (update + weight_decay * check.before)
        check.allowed = (
            _TOLERANCES[settings.fp32_matmul_prec] * check.expected.norm().item()
            + lr * noise
            + 2 * torch.finfo(torch.float32).eps * check.before.norm().item()
        )

    def _measure(self, checks: Sequence[_Check]) -> None:
        for check in checks:
            if check.before is not None and check.expected is not None:
                applied = _whole(check, check.holding.master).double() - check.before
                check.error = (applied - check.expected).norm().item()

    def _update_errors(self) -> dict[str, str]:
        errors = {}
        for check in self._checks:
            assert check.expected is not None
            size = check.expected.norm().item()
            check.before = check.expected = None
            relative = f"{check.error / size:.2e}" if size else "not measured: the update is zero"
            if not check.error <= check.allowed:
                raise ValueError(
                    f"--muon-verify-steps: the update of {check.route.name} differs from the "
                    f"reference (error {relative}). Do not train with this configuration."
                )
            errors[check.route.name] = f"error {relative}"
        return errors

    def _copy_errors(self) -> dict[str, str]:
        masters = [_tp_slice(check, check.holding.master) for check in self._checks]
        errors = {}
        for check, master in zip(self._checks, masters, strict=True):
            param = check.route.param
            read = param.detach().float().reshape(-1)
            if is_float8tensor(param) or is_grouped_tensor_with_quantized_storage(param):
                # Half a unit in the last place of E4M3, and its smallest step.
                limit = 0.07 * master.abs() + 1e-5 * master.abs().max()
                stale = ((read - master).abs() > limit).float().mean().item() > _STALE_SHARE
            else:
                stale = not torch.equal(read, master.to(param.dtype).float())
            relative = ((read - master).norm() / master.norm().clamp(min=1e-30)).item()
            if stale:
                raise ValueError(
                    f"--muon-verify-steps: the forward pass reads a copy of {check.route.name} "
                    f"that is not its master (error {relative:.2e}). Do not train with this "
                    "configuration."
                )
            errors[check.route.name] = f"error {relative:.2e}"
        return errors

    def _conclude(self, label: str, errors: Callable[[], dict[str, str]]) -> None:
        merged = {
            name: text for each in on_every_rank(self._world, errors) for name, text in each.items()
        }
        say(
            "\n  ".join(
                [f"verified {label}", *(f"{name}: {text}" for name, text in merged.items())]
            )
        )


def _tp_slice(check: _Check, fragment: Tensor | None) -> Tensor:
    """Rebuild this TP rank's flat slice of a weight from the fragments along the shard axis."""
    param, holding = check.route.param, check.holding
    flat = torch.zeros(param.numel(), dtype=torch.float32, device=param.device)
    if fragment is not None:
        flat[holding.start : holding.start + fragment.numel()] = fragment.view(-1)
    if holding.shard_group is not None:
        dist.all_reduce(flat, group=holding.shard_group)
    return flat


def _whole(check: _Check, fragment: Tensor | None) -> Tensor:
    """Rebuild a whole weight, as (experts, rows, columns)."""
    matrix, flat = check.matrix, _tp_slice(check, fragment)
    slices = [flat]
    if matrix.tp_dim is not None:
        slices = [torch.empty_like(flat) for _ in range(check.route.tp_size)]
        dist.all_gather(slices, flat, group=check.route.tp_group)
    return _join(matrix, slices, matrix.local_shape(check.route.tp_size)[1])


def _join(matrix: Matrix, slices: Sequence[Tensor], cols: int) -> Tensor:
    fusion = matrix.fusion
    if matrix.tp_dim == 0 and fusion.cut_per_part:
        heights = [part // len(slices) for part in fusion.parts]
        parts = [each.view(-1, sum(heights), cols).split(heights, dim=1) for each in slices]
        whole = torch.cat([piece for part in zip(*parts, strict=True) for piece in part], dim=1)
        return whole.view(matrix.experts, fusion.rows, cols)
    pieces = [each.view(matrix.experts, -1, cols) for each in slices]
    return torch.cat(pieces, dim=2 if matrix.tp_dim == 1 else 1)


def _reference(check: _Check, direction: Tensor, t: int, settings: MuonSettings) -> Tensor:
    matrix, tp_size = check.matrix, check.route.tp_size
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
        local_rows = matrix.local_shape(tp_size)[0]
        marks = [torch.full((local_rows,), rank) for rank in range(tp_size)]
        ranks = _join(matrix, marks, cols=1)[0, :, 0].tolist()
    elif settings.tp_mode == "blockwise" and matrix.tp_dim == 1:
        column_parts = tp_size
    blocks: dict[Any, list[int]] = {}
    for row, key in enumerate(zip(labels, ranks, strict=True)):
        blocks.setdefault(key, []).append(row)

    update = torch.empty_like(direction, dtype=torch.float64)
    for expert in range(matrix.experts):
        for block in blocks.values():
            pieces = direction[expert, block].chunk(column_parts, dim=1)
            update[expert, block] = torch.cat([reference_update(p, t, settings) for p in pieces], 1)
    return update
