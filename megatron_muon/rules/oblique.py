"""The oblique step, which keeps each row or column w of a weight at unit length.

    r = d − w·(w·d)
    w ← normalize((1 − lr·wd)·w − lr·r)

The result is a combination of w and d, so three sums decide it, and only they need to travel.
"""

from torch import Tensor


def oblique_factors(
    ww: Tensor, wd: Tensor, dd: Tensor, lr: float, weight_decay: float, eps: float
) -> tuple[Tensor, Tensor]:
    """From w·w, w·d and d·d, return the (p, q) for which the new w is p·w + q·d."""
    kept = 1 - lr * weight_decay + lr * wd
    square = kept * (kept * ww - 2 * lr * wd) + lr**2 * dd
    length = square.clamp(min=0).sqrt().clamp(min=eps)
    return kept / length, -lr / length
