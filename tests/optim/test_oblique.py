import copy

import numpy as np
import pytest
import torch
from torch import nn

from megatron_muon import ObliqueAdam, ObliqueSGD
from tests.optim.test_muon import follow, one_cycle, one_cycle_scheduler
from tests.reference import adam, oblique_step, sgd


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 5, bias=False), nn.Embedding(9, 4))


def uncorrected(state, grad, t):
    adam(state, grad, t, (0.9, 0.99))
    return state["m"] / (np.sqrt(state["v"]) + 1e-8)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("kind", "options", "direction"),
    [
        (ObliqueSGD, {}, sgd),
        (ObliqueAdam, {}, lambda *args: adam(*args, (0.9, 0.99))),
        (ObliqueAdam, {"correct_bias": False}, uncorrected),
    ],
)
def test_the_formula_holds_from_the_first_step(kind, options, direction, dim):
    model, states = layers(), {}
    optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.3, dim=dim, **options)
    assert all(map(torch.equal, model.parameters(), layers().parameters()))

    def expected(name, weight, grad, t):
        return oblique_step(weight, direction(states.setdefault(name, {}), grad, t), 0.1, 0.3, dim)

    follow(model, optimizer, expected)
    for param in model.parameters():
        assert torch.allclose(param.norm(dim=dim), torch.tensor(1.0))


@pytest.mark.parametrize("kind", [ObliqueSGD, ObliqueAdam])
def test_one_cycle_across_a_resume(kind):
    model, states, saved = layers(), {}, None

    def expected(name, weight, grad, t):
        beta, state = 0.9 - 0.3 * one_cycle(t), states.setdefault(name, {})
        direction = (
            sgd(state, grad, t, beta) if kind is ObliqueSGD else adam(state, grad, t, (beta, 0.99))
        )
        return oblique_step(weight, direction, 0.1 * (1 + one_cycle(t)), 0, 0)

    for steps in (range(2), range(2, 6)):
        optimizer = kind(model.parameters())
        scheduler = one_cycle_scheduler(optimizer, max_lr=0.2, base_momentum=0.6, max_momentum=0.9)
        if saved:
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
        follow(model, optimizer, expected, steps, after=scheduler.step)
        saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))


def test_a_zero_column_stays_finite_and_a_weight_without_gradient_stays_put():
    zero, idle = nn.Parameter(torch.zeros(3, 2)), nn.Parameter(torch.ones(3, 2))
    zero.grad = torch.zeros(3, 2)
    ObliqueAdam([zero, idle]).step()
    assert not zero.any()
    assert (idle == 1).all()


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (ObliqueSGD, (3,), {}),
        (ObliqueAdam, (3, 2, 2), {}),
        (ObliqueSGD, (3, 2), {"momentum": 1.0}),
        (ObliqueSGD, (3, 2), {"lr": -0.1}),
        (ObliqueSGD, (3, 2), {"weight_decay": float("nan")}),
        (ObliqueAdam, (3, 2), {"dim": 2}),
        (ObliqueAdam, (3, 2), {"eps": -1}),
        (ObliqueAdam, (3, 2), {"betas": (0.9, 1.0)}),
    ],
)
def test_bad_input_is_refused_at_construction(kind, shape, options):
    with pytest.raises(ValueError, match=next(iter(options), "2-D")):
        kind([nn.Parameter(torch.ones(shape))], **options)
