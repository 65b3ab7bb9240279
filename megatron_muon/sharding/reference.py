"""The update of one block, written as plainly as possible in float64, to check the fast path."""

import torch
from torch import Tensor

from megatron_muon.rules.coefficients import coefficients
from megatron_muon.rules.norms import SCALES, ZERO_NORM
from megatron_muon.settings import MuonSettings


def reference_update(
    block: Tensor, t: int, settings: MuonSettings, transposed: bool = False
) -> Tensor:
    """Return extra · scale(m, n) · U for one block of the direction D."""
    if transposed:
        return reference_update(block.T, t, settings).T
    m, n = block.shape
    x = block.double() if m <= n else block.double().T
    if t % settings.refresh_period == 0:
        x = _unit(x, x.norm())
        for a, b, c in coefficients(settings.coefficient_type, settings.num_ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
    else:
        x = settings.row_scale * _unit(x, x.norm(dim=1, keepdim=True))
    return settings.extra_scale_factor * SCALES[settings.scale_mode](m, n) * (x if m <= n else x.T)


def _unit(x: Tensor, norm: Tensor) -> Tensor:
    return torch.where(norm < ZERO_NORM, 0.0, x / norm)
