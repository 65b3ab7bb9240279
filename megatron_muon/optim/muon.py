"""`MuonWithAuxAdam`: Muon for hidden matrices and AdamW for the rest, in one optimizer."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from megatron_muon import kernels
from megatron_muon.optim import placement
from megatron_muon.optim.base import EagerOptimizer, require, zeros_like
from megatron_muon.optim.placement import Axes, local, local_grad
from megatron_muon.optim.routing import route_weights
from megatron_muon.ranks import say, values_across
from megatron_muon.rules.directions import lion_step
from megatron_muon.settings import MuonSettings
from megatron_muon.sharding.blocks import Weight
from megatron_muon.sharding.engine import Engine
from megatron_muon.sharding.passes import Fragment, Rates
from megatron_muon.sharding.precision import Precision
from megatron_muon.sharding.self_check import choose_kernels, find_fault
from megatron_muon.sharding.table import format_table, kind_of, muon_row, scalar_row
from megatron_muon.sharding.verification import Prediction

FORMAT_VERSION = 1

# With these, the update is torch.optim.Muon's.
_DEFAULTS = {
    "nesterov": True,
    "coefficient_type": "simple",
    "scale_mode": "shape_scaling",
    "tp_mode": "auto",
}
_MEGATRON_ONLY = {
    "momentum_cycle": "torch.optim.lr_scheduler.OneCycleLR",
    "oblique_params": "ObliqueAdam or ObliqueSGD",
    "oblique_optimizer": "ObliqueAdam or ObliqueSGD",
    "oblique_dim": "ObliqueAdam or ObliqueSGD",
    "split_mla_qkv": "declare_blocks",
}


class MuonWithAuxAdam(EagerOptimizer):
    """Group 0 holds the Muon matrices and group 1 the other weights.

    Build it after the model has been sharded. Construction and `step` are collective then.

    Args:
        model: The model, whose module types and names decide the routing.
        lr: The AdamW group's rate.
        muon_lr: The Muon group's rate. Unset, zero or less means `lr`.
        weight_decay: Decoupled, for both groups.
        betas: AdamW's. The Muon group keeps its momentum as `betas[0]`, where schedulers look.
        eps: AdamW's.
        params: The only parameters to train; all that are not frozen by default.
        **settings: Fields of `MuonSettings`, such as `refresh_period`, `momentum` or `exclude`.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        muon_lr: float | None = None,
        weight_decay: float = 0.1,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        params: Iterable[Tensor] | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("MuonWithAuxAdam takes the model itself; pass a subset as params=.")
        for name in settings.keys() & _MEGATRON_ONLY.keys():
            raise ValueError(f"{name} is for Megatron. Here, use {_MEGATRON_ONLY[name]}.")
        self.settings = MuonSettings(**{**_DEFAULTS, **settings}, lr=muon_lr or 0.0)
        for name, value in (("lr", lr), ("weight_decay", weight_decay), ("eps", eps)):
            require(name, value)
        for beta in betas:
            require("betas", beta, below=1)

        self._replicas = placement.replica_groups(model)
        routes = route_weights(model, params, self.settings)
        self._routes = [route for route in routes.values() if route.matrix]
        self._scalar_names = [route.name for route in routes.values() if not route.matrix]
        muon: dict[str, Any] = {
            "params": [param for param, route in routes.items() if route.matrix],
            "lr": self.settings.lr if self.settings.lr > 0 else lr,
            "betas": (self.settings.momentum, betas[1]),
            "use_muon": True,
        }
        rest = {"params": [param for param, route in routes.items() if not route.matrix]}
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        super().__init__(
            [muon, rest], {**defaults, "use_muon": False, "step": 0, "format": FORMAT_VERSION}
        )
        self._shapes = [param.shape for param in muon["params"]]
        self._verify_steps = self.settings.verify_steps
        self._follow_parameters()

    def table(self) -> str:
        """Return each kind of weight with its optimizer, its blocks and its update's size."""
        rows = [
            muon_row(kind_of(weight.name), weight.matrix, _size(axes.tp), self.settings)
            for weight, axes in self._located
        ]
        rows += [scalar_row(kind_of(name), self.settings) for name in self._scalar_names]
        return format_table(rows, self.settings)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["param_groups"][0].get("format") != FORMAT_VERSION:
            raise ValueError("The saved state is another optimizer's, or a later megatron-muon's.")
        super().load_state_dict(state_dict)
        self._verify_steps = self.settings.verify_steps

    def _follow_parameters(self) -> None:
        if [param.shape for param in self.param_groups[0]["params"]] != self._shapes:
            raise ValueError(f"Each of Muon's weights {placement.FLAT_WRAPPER}")
        if len(self.param_groups) != 2:
            raise ValueError("MuonWithAuxAdam routes the weights itself, and takes no more groups.")
        super()._follow_parameters()

    def _prepare(self) -> None:
        matrices, others = (group["params"] for group in self.param_groups)
        for param in matrices:
            dtype = Precision.of(self.settings, param.device).momentum
            self.state[param] = self.state[param] or {"momentum_buffer": zeros_like(param, dtype)}
        keys = ["exp_avg"] + ["exp_avg_sq"] * (self.settings.scalar_optimizer == "adam")
        for param in others:
            self.state[param] = self.state[param] or {
                "step": torch.tensor(0.0),
                **{key: torch.zeros_like(param) for key in keys},
            }

        tp_groups = placement.column_groups(matrices)
        self._located: list[tuple[Weight, Axes]] = [
            placement.locate(route.name, param, route.matrix, tp_groups)
            for route, param in zip(self._routes, matrices, strict=True)
            if route.matrix
        ]
        members: dict[tuple[torch.device, Axes], list[int]] = defaultdict(list)
        for index, (_, axes) in enumerate(self._located):
            members[matrices[index].device, axes].append(index)
        settings = self._with_checked_kernels(matrices)
        self._engines = [
            (Engine([self._located[i][0] for i in indices], settings, device, *axes), indices)
            for (device, axes), indices in members.items()
        ]

    def _with_checked_kernels(self, params: list[Tensor]) -> MuonSettings:
        """Make one choice for all ranks that hold a share or a copy of these weights."""
        devices = [
            each for each in dict.fromkeys(p.device for p in params) if kernels.can_run(each)
        ]
        if not devices or self.settings.kernels == "torch":
            return self.settings
        matrices, dtypes = [weight.matrix for weight, _ in self._located], {p.dtype for p in params}
        faults = (find_fault(self.settings, device, matrices, dtypes) for device in devices)
        fault = next(filter(None, faults), None)
        groups = self._replicas + placement.mesh_groups(params)
        if fault and not groups and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"On this rank {fault}, and the optimizer does not know which other ranks to tell. "
                "Pass kernels='torch' on all of them, or build it on the DDP-wrapped model."
            )
        shared = sorted(filter(None, values_across(groups, fault)))
        settings, verdict = choose_kernels(self.settings, devices[0], shared)
        if shared:
            say(verdict)
        return settings

    def _update(self) -> None:
        muon, rest = self.param_groups
        self._muon_step(muon)
        self._scalar_step(rest)
        muon["step"] += 1

    def _muon_step(self, group: dict[str, Any]) -> None:
        rates = Rates(float(group["lr"]), group["weight_decay"], group["betas"][0])
        params = group["params"]
        predictions = self._predict(params, rates, group["step"])
        with placement.flat_views(params) as weights:
            fragments = [
                None
                if (grad := local_grad(param)) is None
                else Fragment(
                    weight, grad.contiguous().view(-1), self._momentum(param).view(-1), rates
                )
                for param, weight in zip(params, weights, strict=True)
            ]
            for engine, indices in self._engines:
                engine.step([fragments[index] for index in indices], group["step"])

        wholes = {index: self._whole(index, params[index]) for index in predictions}
        for index, prediction in predictions.items():
            text = prediction.check(name := self._routes[index].name, wholes[index])
            say(f"verified update {group['step']} of {name}: {text}")

    def _momentum(self, param: Tensor) -> Tensor:
        return local(self.state[param]["momentum_buffer"])

    def _predict(self, params: list[Tensor], rates: Rates, t: int) -> dict[int, Prediction]:
        if not self._verify_steps:
            return {}
        self._verify_steps -= 1
        active = (index for index, param in enumerate(params) if param.grad is not None)
        predictions = {}
        for index in {kind_of(self._routes[index].name): index for index in active}.values():
            param, (weight, axes) = params[index], self._located[index]
            tensors = (param, param.grad, self.state[param]["momentum_buffer"])
            values, grad, momentum = (self._whole(index, tensor) for tensor in tensors)
            fragment = Fragment(values, grad, momentum, rates)
            predictions[index] = Prediction(
                fragment, weight.matrix, _size(axes.tp), t, self.settings
            )
        return predictions

    def _whole(self, index: int, tensor: Any) -> Tensor:
        matrix = self._located[index][0].matrix
        return placement.whole(tensor).reshape(matrix.experts, -1, matrix.cols).clone()

    def _scalar_step(self, group: dict[str, Any]) -> None:
        active = [(p, grad) for p in group["params"] if (grad := local_grad(p)) is not None]
        weights, grads = [local(param) for param, _ in active], [grad for _, grad in active]

        def state(key: str) -> list[Tensor]:
            return [local(self.state[param][key]) for param, _ in active]

        lr, (beta1, beta2) = group["lr"], group["betas"]
        if self.settings.scalar_optimizer == "lion":
            for weight, grad, mean in zip(weights, grads, state("exp_avg"), strict=True):
                lion_step(weight, grad, mean, (beta1, beta2), lr, group["weight_decay"])
            return
        options = {"beta1": beta1, "beta2": beta2, "lr": lr, "amsgrad": False, "maximize": False}
        adamw(
            weights,
            grads,
            state("exp_avg"),
            state("exp_avg_sq"),
            [],
            state("step"),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            **options,
        )


def _size(group: dist.ProcessGroup | None) -> int:
    return group.size() if group else 1
