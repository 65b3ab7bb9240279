"""The element-wise rules: each advances its state in place and returns the direction d."""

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


def lion_direction(grad: Tensor, mean: Tensor, betas: tuple[float, float]) -> Tensor:
    direction = mean.lerp(grad, 1 - betas[0]).sign_()
    mean.lerp_(grad, 1 - betas[1])
    return direction
