"""CPU mode: stand-ins for the CUDA calls that Megatron makes, so that its own code runs on gloo.

Only the launcher's `--cpu` imports this module.
"""

import contextlib
import functools
import logging
import sys
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # It indexes torch's functions when imported, and must see the real ones.
import torch.distributed as dist
import torch.utils._device

from megatron_muon.megatron.patching import when_imported, wrap
from megatron_muon.megatron.report import say

type _Original = Callable[..., Any]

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

_FACTORIES = (
    *("arange", "as_tensor", "eye", "linspace", "randint", "randperm", "tensor"),
    *(
        f"{name}{like}"
        for name in ("empty", "full", "ones", "rand", "randn", "zeros")
        for like in ("", "_like")
    ),
)


def enable_cpu_mode() -> None:
    """Switch this process to CPU mode, for good. Call it before Megatron is imported."""
    # Where they are installed, Megatron would pick their CUDA kernels.
    missing: Any = None
    sys.modules.update(dict.fromkeys(("transformer_engine", "apex", "amp_C"), missing))
    warnings.filterwarnings("ignore", message=".*(Transformer Engine|Apex).* not (installed|found)")
    warnings.filterwarnings("ignore", message="'pin_memory' argument")
    _map_devices()
    _stand_in_for_cuda()
    _use_gloo()
    when_imported("megatron.core", _adapt_core)
    when_imported("megatron.training", _adapt_training)


def _on_cpu(device: Any) -> Any:
    is_cuda = type(device) is int or (
        isinstance(device, str | torch.device) and torch.device(device).type == "cuda"
    )
    return "cpu" if is_cuda else device


def _map_devices() -> None:
    def create(original: _Original, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return original(*args, **kwargs)

    def move(original: _Original, self: Any, *args: Any, **kwargs: Any) -> Any:
        return create(original, self, *map(_on_cpu, args[:1]), *args[1:], **kwargs)

    def type_name(original: _Original, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        is_name = isinstance(result, str) and _called_by_megatron(depth=3)
        return result.replace("torch.", "torch.cuda.") if is_name else result

    # `with torch.device(...)` remembers the factories on first use; it must see the real ones.
    torch.utils._device._device_constructors()
    for name in _FACTORIES:
        setattr(torch, name, functools.partial(create, getattr(torch, name)))
    tensor: Any = torch.Tensor
    wrap(tensor, "to", move)
    wrap(tensor, "type", type_name)
    wrap(torch.nn.Module, "to", move)
    tensor.cuda = tensor.pin_memory = lambda self, *args, **kwargs: self
    tensor.record_stream = _nothing


def _called_by_megatron(depth: int = 2) -> bool:
    """Say whether a Megatron function made the call; code run by an import sees the truth."""
    frame = sys._getframe(depth)
    in_megatron = frame.f_globals.get("__name__", "").startswith("megatron.")
    return in_megatron and frame.f_code.co_name != "<module>"


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._time - self._time)

    query = _constant(True)
    wait = synchronize = _nothing


class _Stream(contextlib.nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()

    priority_range = staticmethod(_constant((0, 0)))
    wait_stream = wait_event = synchronize = _nothing


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def _get_rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


def _stand_in_for_cuda() -> None:
    properties = SimpleNamespace(
        name="CPU", major=9, minor=0, total_memory=0, multi_processor_count=1
    )
    vars(torch.cuda).update(
        current_device=_constant(0),
        get_device_properties=_constant(properties),
        get_device_capability=_constant((properties.major, properties.minor)),
        get_device_name=_constant(properties.name),
        is_current_stream_capturing=_constant(False),
        memory_stats=_constant({}),
        **dict.fromkeys(("set_device", "set_stream", "synchronize", "empty_cache"), _nothing),
        **dict.fromkeys(("Stream", "stream", "current_stream", "default_stream"), _Stream),
        Event=_Event,
        # Dropout draws from the CPU's generator, so that is the state that Megatron must track.
        manual_seed=_seed,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
    )
    vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing)


def _use_gloo() -> None:
    def initialize(original: _Original, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device_id", None)
        return original(backend if backend == "fake" else "gloo", *args, **kwargs)

    def exchange(original: _Original, output: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        # MoE passes its split sizes as arrays of floats, which gloo rejects.
        for name in ("output_split_sizes", "input_split_sizes"):
            if kwargs.get(name) is not None:
                kwargs[name] = [int(size) for size in kwargs[name]]
        return original(output, input, *args, **kwargs)

    wrap(dist, "init_process_group", initialize)
    wrap(dist, "all_to_all_single", exchange)


def _adapt_core() -> None:
    vars(torch.cuda).update(
        is_available=lambda: _called_by_megatron(),
        device_count=lambda: int(_called_by_megatron()),
    )
    random = import_module("megatron.core.tensor_parallel.random")
    vars(random).update(_get_cuda_rng_state=_get_rng_state, _set_cuda_rng_state=_set_rng_state)
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG" not in str(record.msg))

    def norm(original: _Original, cls: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        # Torch's norms refuse sequence parallelism, yet only need their gradients summed over TP.
        sequence_parallel, config.sequence_parallel = config.sequence_parallel, False
        layer = original(cls, config, *args, **kwargs)
        config.sequence_parallel = sequence_parallel
        for param in layer.parameters():
            param.sequence_parallel = sequence_parallel
        return layer

    wrap(import_module("megatron.core.ops.norm.torch_norm").WrappedTorchNorm, "__new__", norm)


def _adapt_training() -> None:
    def set_arguments(original: _Original, args: Any, *rest: Any, **kwargs: Any) -> Any:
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
        wrap(training, name, _nothing)
