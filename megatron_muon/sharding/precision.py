"""The type that each stage of the update is kept or computed in."""

from typing import NamedTuple, Self

import torch

from megatron_muon.settings import MuonSettings


class Precision(NamedTuple):
    momentum: torch.dtype
    # What travels. Raw momentum underflows fp16, so this is bf16 even where NS runs in fp16.
    wire: torch.dtype
    # The Gram form diverges in bf16, and many CPUs have no fast half-precision product.
    ns: torch.dtype

    @classmethod
    def of(cls, settings: MuonSettings, device: torch.device) -> Self:
        exact = settings.fp32_matmul_prec == "high"
        return cls(
            momentum=torch.bfloat16 if settings.momentum_dtype == "bf16" else torch.float32,
            wire=torch.float32 if exact else torch.bfloat16,
            ns=torch.float16 if device.type == "cuda" and not exact else torch.float32,
        )
