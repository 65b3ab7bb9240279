"""Speaking from one rank, and agreeing or failing on all of them."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist


def say(message: str) -> None:
    """Print on rank 0. Megatron leaves Python's logging silent unless it is asked otherwise."""
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
    if rank == 0:
        print(f"megatron-muon: {message}", flush=True)


def on_every_rank[T](group: dist.ProcessGroup | None, work: Callable[[], T]) -> list[T]:
    """Run `work` and return every rank's result. A ValueError on any rank is raised on all."""
    outcome: tuple[T | None, str | None]
    try:
        outcome = work(), None
    except ValueError as error:
        outcome = None, str(error)
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(outcomes, outcome, group=group)
    for _, message in outcomes:
        if message is not None:
            raise ValueError(message)
    return [result for result, _ in outcomes]


def values_across[T](groups: Iterable[dist.ProcessGroup], value: T) -> set[T]:
    """Return the values of all ranks in the mesh that these groups span."""
    values = {value}
    for group in groups:
        gathered: list[set[T]] = [set()] * group.size()
        dist.all_gather_object(gathered, values, group=group)
        values = values.union(*gathered)
    return values
