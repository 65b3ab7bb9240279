"""The few changes to Megatron itself, and to its arguments, that CPU mode needs."""

import logging
from importlib import import_module
from typing import Any

import torch

from megatron_muon.megatron.cpu.cuda import (
    called_by_megatron,
    get_rng_state,
    nothing,
    set_rng_state,
)
from megatron_muon.megatron.patching import Original, wrap
from megatron_muon.ranks import say

# Megatron's arguments that choose a CUDA implementation of something that torch can also do.
_ARGUMENTS = {
    "distributed_backend": "gloo",
    "transformer_impl": "local",
    "use_cpu_initialization": True,
    "no_persist_layer_norm": True,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "bias_gelu_fusion": False,
    "bias_swiglu_fusion": False,
    "bias_dropout_fusion": False,
    "apply_rope_fusion": False,
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
    "tp_comm_overlap": False,
    "async_ckpt_use_cpu_shm": True,
}

# Arguments that change the numbers on a GPU, and would do nothing here.
_REFUSED = {
    "fp8": "--fp8-format",
    "fp8_param_gather": "--fp8-param-gather",
    "fp4": "--fp4-format",
    "fp4_param_gather": "--fp4-param-gather",
    "qk_clip": "--qk-clip",
    "moe_single_grouped_weight": "--moe-single-grouped-weight",
}


def adapt_core() -> None:
    vars(torch.cuda).update(
        is_available=lambda: called_by_megatron(),
        device_count=lambda: int(called_by_megatron()),
    )
    random = import_module("megatron.core.tensor_parallel.random")
    vars(random).update(_get_cuda_rng_state=get_rng_state, _set_cuda_rng_state=set_rng_state)
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG" not in str(record.msg))

    def norm(original: Original, cls: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        # Torch's norms refuse sequence parallelism, yet only need their gradients summed over TP.
        sequence_parallel, config.sequence_parallel = config.sequence_parallel, False
        layer = original(cls, config, *args, **kwargs)
        config.sequence_parallel = sequence_parallel
        for param in layer.parameters():
            param.sequence_parallel = sequence_parallel
        return layer

    wrap(import_module("megatron.core.ops.norm.torch_norm").WrappedTorchNorm, "__new__", norm)


def adapt_training() -> None:
    def set_arguments(original: Original, args: Any, *rest: Any, **kwargs: Any) -> Any:
        for name, flag in _REFUSED.items():
            if getattr(args, name, None):
                raise ValueError(
                    f"--cpu cannot honour {flag}: it needs Transformer Engine on a GPU."
                )
        vars(args).update(_ARGUMENTS)
        say("CPU mode: gloo, Megatron's local layers, no fused kernels")
        return original(args, *rest, **kwargs)

    wrap(import_module("megatron.training.arguments"), "validate_args", set_arguments)
    training = import_module("megatron.training.training")
    for name in ("warmup_training_kernels", "report_memory", "set_jit_fusion_options"):
        wrap(training, name, nothing)
