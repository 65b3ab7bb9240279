"""How kernels reach fragments, and the element-wise arithmetic that they share.

Two small arrays describe a step, with a row for each weight:

    addresses   weight, gradient, momentum; zeros if this launch leaves the weight alone
    rates       lr, 1 − lr·wd, β, 1 − β
"""

import triton
import triton.language as tl


@triton.jit
def is_present(addresses: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.load(addresses + 3 * weight) != 0


@triton.jit
def direction_at(
    addresses: tl.tensor,
    rates: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    GRAD: tl.constexpr,
    MOMENTUM: tl.constexpr,
    NESTEROV: tl.constexpr,
    ADVANCE: tl.constexpr,
) -> tl.tensor:
    """Return D in fp32, and zero outside the mask. With ADVANCE, first store M ← β·M + (1−β)·G."""
    grads = tl.load(addresses + 3 * weight + 1).to(tl.pointer_type(GRAD)) + offsets
    momenta = tl.load(addresses + 3 * weight + 2).to(tl.pointer_type(MOMENTUM)) + offsets
    beta, rest = tl.load(rates + 4 * weight + 2), tl.load(rates + 4 * weight + 3)
    momentum = tl.load(momenta, mask, other=0.0).to(tl.float32)
    if ADVANCE or NESTEROV:
        fresh = rest * tl.load(grads, mask, other=0.0).to(tl.float32)
    if ADVANCE:
        kept = (beta * momentum + fresh).to(MOMENTUM)
        tl.store(momenta, kept, mask)
        momentum = kept.to(tl.float32)
    if NESTEROV:
        momentum = beta * momentum + fresh
    return momentum


@triton.jit
def decay_and_subtract(
    addresses: tl.tensor,
    rates: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    update: tl.tensor,
    WEIGHT: tl.constexpr,
) -> None:
    """Store W ← (1 − lr·wd)·W − lr·update."""
    weights = tl.load(addresses + 3 * weight).to(tl.pointer_type(WEIGHT)) + offsets
    lr, decay = tl.load(rates + 4 * weight), tl.load(rates + 4 * weight + 1)
    values = tl.load(weights, mask)
    if WEIGHT.primitive_bitwidth < 32:
        values = values.to(tl.float32)
    tl.store(weights, (decay * values - lr * update).to(WEIGHT), mask)
