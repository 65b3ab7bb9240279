"""Every Muon setting, with its flag, default and help text, validated once."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from megatron_muon.rules.coefficients import COEFFICIENT_SETS
from megatron_muon.rules.norms import SCALES


def _stock(default: Any, flag: str, choices: Collection[str] = ()) -> Any:
    """Describe a setting whose flag and `OptimizerConfig` field stock Megatron defines."""
    return field(default=default, metadata={"flag": flag, "choices": choices})


def _ours(default: Any, flag: str, text: str, **argument: Any) -> Any:
    """Describe a setting whose flag we add; `argument` goes to argparse."""
    choices = argument.get("choices", ())
    metadata = {"flag": flag, "choices": choices, "argument": {"help": text, **argument}}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class MuonSettings:
    """Muon's settings. Each is named after its flag, without the `--muon-` prefix.

    A setting that stock Megatron also has, and that is not given here, is read from the
    `OptimizerConfig`.
    """

    momentum: float = _stock(0.95, "--muon-momentum")
    nesterov: bool = _stock(False, "--muon-nesterov")
    scale_mode: str = _stock("spectral", "--muon-scale-mode", tuple(SCALES))
    extra_scale_factor: float = _stock(1.0, "--muon-extra-scale-factor")
    coefficient_type: str = _stock("quintic", "--muon-coefficient-type", COEFFICIENT_SETS)
    num_ns_steps: int = _stock(5, "--muon-num-ns-steps")
    fp32_matmul_prec: str = _stock("medium", "--muon-fp32-matmul-prec", ("medium", "high"))
    tp_mode: str = _stock(
        "duplicated",
        "--muon-tp-mode",
        ("auto", "duplicated", "blockwise", "distributed", "layer_sharded"),
    )
    split_qkv: bool = _stock(True, "--muon-no-split-qkv")
    split_qkv_per_head: bool = _stock(False, "--muon-split-qkv-per-head")
    split_mla_qkv: bool = _stock(False, "--muon-split-mla-qkv")
    scalar_optimizer: str = _stock("adam", "--muon-scalar-optimizer", ("adam", "lion"))
    use_syrk: bool = _stock(False, "--muon-use-syrk")

    refresh_period: int = _ours(
        1,
        "--muon-refresh-period",
        "Run Newton-Schulz every K steps, and take row steps in between. 1 is plain Muon.",
        type=int,
        metavar="K",
    )
    row_scale: float = _ours(
        0.15, "--muon-row-scale", "Size of a row step.", type=float, metavar="GAMMA"
    )
    split: str = _ours(
        "head",
        "--muon-split",
        "Orthogonalize fused weights by head, by projection, or whole.",
        choices=("head", "projection", "none"),
    )
    split_gate_up: bool = _ours(
        True,
        "--muon-no-split-gate-up",
        "Keep the gate and up halves of a gated MLP as one block.",
        action="store_false",
    )
    lr: float = _ours(
        0.0,
        "--muon-lr",
        "Muon's rate is the scheduled rate times LR / --lr. Zero or less means --lr.",
        type=float,
        metavar="LR",
    )
    include: tuple[str, ...] = _ours(
        (),
        "--muon-include",
        "Send the matrices with these names to Muon.",
        nargs="+",
        action="extend",
        metavar="GLOB",
    )
    exclude: tuple[str, ...] = _ours(
        (),
        "--muon-exclude",
        "Send the weights with these names to the scalar optimizer.",
        nargs="+",
        action="extend",
        metavar="GLOB",
    )
    momentum_dtype: str = _ours(
        "fp32",
        "--muon-momentum-dtype",
        "Type in which Muon's momentum is kept.",
        choices=("fp32", "bf16"),
    )
    kernels: str = _ours(
        "triton",
        "--muon-kernels",
        "What runs the element-wise passes on a GPU.",
        choices=("triton", "torch"),
    )
    verify_steps: int = _ours(
        0,
        "--muon-verify-steps",
        "Check the first N updates after a start or a resume against a plain reference.",
        type=int,
        metavar="N",
    )
    momentum_cycle: tuple[float, ...] = _ours(
        (),
        "--momentum-cycle",
        "Move Muon's momentum and AdamW's beta1 from MAX to MIN and back, mirroring the rate.",
        nargs=2,
        type=float,
        metavar=("MIN", "MAX"),
    )
    oblique_params: tuple[str, ...] = _ours(
        (),
        "--oblique-params",
        "Keep the rows or columns of the weights with these names at unit length.",
        nargs="+",
        action="extend",
        metavar="GLOB",
    )
    oblique_optimizer: str = _ours(
        "adam",
        "--oblique-optimizer",
        "Where oblique steps get their direction.",
        choices=("adam", "sgd"),
    )
    oblique_dim: int = _ours(
        1, "--oblique-dim", "1 keeps rows at unit length, and 0 columns.", type=int, choices=(0, 1)
    )

    # The names that the caller passed: a default must not override the OptimizerConfig.
    given: ClassVar[frozenset[str]]

    def __new__(cls, **given: Any) -> Self:
        settings = super().__new__(cls)
        object.__setattr__(settings, "given", frozenset(given))
        return settings

    def __post_init__(self) -> None:
        for name in ("include", "exclude", "oblique_params", "momentum_cycle"):
            globs = getattr(self, name)
            object.__setattr__(self, name, (globs,) if isinstance(globs, str) else tuple(globs))
        for setting in fields(self):
            if choices := setting.metadata["choices"]:
                valid = getattr(self, setting.name) in choices
                self._require(setting.name, valid, f"one of {', '.join(map(str, choices))}")
        for name, least in (("refresh_period", 1), ("num_ns_steps", 1), ("verify_steps", 0)):
            value = getattr(self, name)
            valid = isinstance(value, int) and value >= least
            self._require(name, valid, f"a whole number of at least {least}")
        for name in ("row_scale", "extra_scale_factor"):
            self._require(name, 0 <= getattr(self, name) < math.inf, "finite and not negative")
        self._require("momentum", 0 <= self.momentum < 1, "in [0, 1)")
        self._require("lr", math.isfinite(self.lr), "finite")
        cycle = self.momentum_cycle
        valid = not cycle or (len(cycle) == 2 and 0 <= cycle[0] <= cycle[1] < 1)
        self._require("momentum_cycle", valid, "MIN and MAX with 0 <= MIN <= MAX < 1")
        for name, default in (("oblique_optimizer", "adam"), ("oblique_dim", 1)):
            if getattr(self, name) != default and not self.oblique_params:
                raise ValueError(f"{flag(name)} needs --oblique-params.")
        self._check_contradictions()

    @property
    def uses_symmetric_kernel(self) -> bool:
        """As in stock Megatron, only at `medium`: tensor cores have no IEEE fp32 product."""
        return self.use_syrk and self.fp32_matmul_prec == "medium"

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(
                f"{flag(name)} ({name}) must be {expected}, not {getattr(self, name)!r}."
            )

    def _check_contradictions(self) -> None:
        whole_qkv, split = flag("split_qkv"), f"{flag('split')} {self.split}"
        for name, other, contradicted in (
            ("split_qkv_per_head", whole_qkv, not self.split_qkv),
            ("split_qkv_per_head", split, self.split != "head"),
            ("split_mla_qkv", whole_qkv, not self.split_qkv),
            ("split_mla_qkv", split, self.split == "none"),
            ("use_syrk", f"{flag('kernels')} torch", self.kernels == "torch"),
        ):
            if getattr(self, name) and contradicted:
                raise ValueError(f"{flag(name)} contradicts {other}. Drop one of them.")


def flag(name: str) -> str:
    """Return the command-line flag of a setting."""
    return str(MuonSettings.__dataclass_fields__[name].metadata["flag"])
