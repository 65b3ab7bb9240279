"""The element-wise rules: each advances its state in place."""

import math

from torch import Tensor


def sgd_direction(grad: Tensor, buffer: Tensor, momentum: float) -> Tensor:
    return buffer.mul_(momentum).add_(grad)


def adam_direction(
    grad: Tensor, mean: Tensor, square: Tensor, betas: tuple[float, float], eps: float, step: float
) -> Tensor:
    """Return m̂ / (√v̂ + eps) at `step`, counted from 1. Infinity leaves the bias uncorrected."""
    mean.lerp_(grad, 1 - betas[0])
    square.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    root = square.sqrt().div_(math.sqrt(1 - betas[1] ** step)).add_(eps)
    return (mean / root).div_(1 - betas[0] ** step)


def lion_step(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    betas: tuple[float, float],
    lr: float,
    weight_decay: float,
) -> None:
    weight.mul_(1 - lr * weight_decay).add_(mean.lerp(grad, 1 - betas[0]).sign_(), alpha=-lr)
    mean.lerp_(grad, 1 - betas[1])
