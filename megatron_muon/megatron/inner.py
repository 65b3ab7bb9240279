"""The torch optimizer inside Megatron's wrappers: Muon for matrices, AdamW or Lion for the rest."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_muon.megatron.checkpoints import STAMP_KEY
from megatron_muon.megatron.routing import Route
from megatron_muon.settings import MuonSettings
from megatron_muon.sharding.blocks import Weight
from megatron_muon.sharding.engine import Engine
from megatron_muon.sharding.passes import Fragment, Rates


class Holding(NamedTuple):
    """What this rank's optimizer holds of a weight, and how the shard axis cuts it."""

    # The fp32 master fragment and its first element; None if other ranks hold the whole weight.
    master: Tensor | None
    start: int
    shard_size: int
    shard_offset: int = 0
    shard_group: Any = None


class InnerOptimizer(torch.optim.Optimizer):
    """Steps Megatron's master fragments.

    Each of Megatron's parameter groups becomes two, told apart by `optimizer`. All of them carry
    the step count t, so a checkpoint is the same whichever Adam Megatron found. Muon's momentum
    is the state `exp_avg`. No Muon setting is stored in a group, so none comes back on resume.
    """

    def __init__(
        self,
        adam: torch.optim.Optimizer,
        config: Any,
        settings: MuonSettings,
        routes: Mapping[nn.Parameter, Route],
        stamp: str,
    ) -> None:
        groups = [
            {
                **group,
                "params": [p for p in group["params"] if bool(routes[p].matrix) == is_muon],
                "optimizer": "muon" if is_muon else settings.scalar_optimizer,
                "step": 0,
                STAMP_KEY: stamp,
            }
            for group in adam.param_groups
            for is_muon in (False, True)
        ]
        super().__init__(groups, defaults={})
        self.settings = settings
        self.stamp = stamp
        # Megatron's wrappers replace the groups' parameters with masters, so note these now.
        self.group_index = {
            routes[param]: index
            for index, group in enumerate(self.param_groups)
            for param in group["params"]
        }
        self.holdings: dict[Route, Holding] = {}
        self.engines: list[tuple[Engine, list[Route]]] = []
        # Called on the updated masters, before Megatron copies them to the model.
        self.after_update: list[Callable[[], None]] = []
        self._adam = adam
        adam.param_groups = []
        self._config = config

    @property
    def t(self) -> int:
        """The number of steps applied so far."""
        return int(self.param_groups[0]["step"])

    def bind(self, locate: Callable[[nn.Parameter], Holding]) -> None:
        """Create the state and the engines, once the wrapper has made its masters."""
        self.holdings = {route: locate(route.param) for route in self.group_index}
        half = self.settings.momentum_dtype == "bf16"
        by_engine: dict[str, list[Route]] = defaultdict(list)
        for route, holding in self.holdings.items():
            if route.matrix:
                # Copies of a tied embedding stay bit-identical only if their plans are equal.
                by_engine[route.name if hasattr(route.param, "shared_embedding") else ""].append(
                    route
                )
            if (master := holding.master) is not None:
                dtype = torch.bfloat16 if route.matrix and half else torch.float32
                self.state[master]["exp_avg"] = torch.zeros_like(master, dtype=dtype)
                if not route.matrix and self.settings.scalar_optimizer == "adam":
                    self.state[master]["exp_avg_sq"] = torch.zeros_like(master)
        self.engines = [(self._make_engine(routes), routes) for routes in by_engine.values()]

    def _make_engine(self, routes: list[Route]) -> Engine:
        weights = [
            Weight(route.name, route.matrix, holding.shard_size, holding.shard_offset)
            for route in routes
            if route.matrix and (holding := self.holdings[route])
        ]
        first = routes[0]
        shard_group = self.holdings[first].shard_group
        return Engine(weights, self.settings, first.param.device, shard_group, first.tp_group)

    def rates(self, route: Route) -> Rates:
        """Return a Muon weight's rates for the coming step."""
        group = self.param_groups[self.group_index[route]]
        ratio = self.settings.lr / self._config.lr if self.settings.lr > 0 else 1.0
        return Rates(float(group["lr"]) * ratio, group["weight_decay"], self.settings.momentum)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for engine, routes in self.engines:
            engine.step([self._fragment(route) for route in routes], self.t)
        groups = [g for g in self.param_groups if g["optimizer"] != "muon" and g["params"]]
        if self.settings.scalar_optimizer == "lion":
            self._lion_step(groups)
        else:
            self._adam_step(groups)
        for callback in self.after_update:
            callback()
        for group in self.param_groups:
            group["step"] += 1

    def _fragment(self, route: Route) -> Fragment | None:
        master = self.holdings[route].master
        if master is None or master.grad is None:
            return None
        momentum = self.state[master]["exp_avg"]
        return Fragment(master.detach(), master.grad, momentum, self.rates(route))

    def _adam_step(self, groups: list[dict[str, Any]]) -> None:
        """Lend Megatron's Adam our state. Torch's counts steps there; TE's and Apex's in groups."""
        adam = self._adam
        adam.param_groups = [{**adam.defaults, **group} for group in groups]
        adam.state = defaultdict(dict)
        for group in groups:
            for master in group["params"]:
                adam.state[master] = {**self.state[master], "step": torch.tensor(float(self.t))}
        adam.step()
        adam.state.clear()

    def _lion_step(self, groups: list[dict[str, Any]]) -> None:
        for group in groups:
            for master in group["params"]:
                if master.grad is not None:
                    momentum = self.state[master]["exp_avg"]
                    direction = momentum.lerp(master.grad, 1 - self._config.lion_beta1).sign_()
                    master.mul_(1 - group["lr"] * group["weight_decay"])
                    master.add_(direction, alpha=-group["lr"])
                    momentum.lerp_(master.grad, 1 - self._config.lion_beta2)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load in place. Torch's own method would cast a bf16 momentum to the master's type."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for master, index in zip(group["params"], saved["params"], strict=True):
                for key, tensor in self.state.get(master, {}).items():
                    tensor.copy_(state_dict["state"][index][key])
            group.update({key: value for key, value in saved.items() if key != "params"})
