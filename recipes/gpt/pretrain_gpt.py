"""Pretrain a GPT on Megatron's indexed data sets: an ordinary Megatron script."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.training.argument_utils import (
    gpt_config_from_args,
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from torch import Tensor

type Loss = tuple[Tensor, Tensor, dict[str, Tensor]]


def datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    """Build the data sets on every rank, so that no batch has to be broadcast."""
    return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=lambda **_: True)


vars(datasets)["is_distributed"] = True


def context_slice(tokens: Tensor) -> Tensor:
    """Keep this context-parallel rank's two chunks of the sequence: an early and a late one."""
    size, rank = mpu.get_context_parallel_world_size(), mpu.get_context_parallel_rank()
    if size == 1:
        return tokens
    chunks = tokens.chunk(2 * size, dim=1)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim=1)


def masked_loss(loss_mask: Tensor, token_losses: Tensor) -> Loss:
    total = (token_losses.float() * loss_mask).sum()
    count = loss_mask.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(
    batches: Iterator[dict[str, Tensor]], model: Any
) -> tuple[Tensor, Callable[..., Loss]]:
    batch = {name: tensor.cuda(non_blocking=True) for name, tensor in next(batches).items()}
    tokens, positions, labels, loss_mask = (
        context_slice(batch[name]) for name in ("tokens", "position_ids", "labels", "loss_mask")
    )
    output = model(
        tokens, positions, batch.get("attention_mask"), labels=labels, loss_mask=loss_mask
    )
    return output, partial(masked_loss, loss_mask)


def configure() -> Any:
    """Read the command line into Megatron's run configuration."""
    args = parse_and_validate_args()
    if not (
        args.mock_data
        or args.data_path
        or args.train_data_path
        or args.data_args_path
        or args.per_split_data_args_path
    ):
        raise ValueError("No data: pass --data-path PREFIX, or --mock-data for random tokens.")
    model = gpt_config_from_args(args, vocab_size_from_tokenizer=True)
    config = pretrain_cfg_container_from_args(args, model, data_cfg=gpt_data_config_from_args(args))
    set_run_config(config)
    return config


if __name__ == "__main__":
    pretrain(configure(), datasets, ModelType.encoder_or_decoder, forward_step)
    torch.distributed.destroy_process_group()
