"""`--oblique-*` and `--momentum-cycle` through Megatron's `pretrain()`."""

import re
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest

from tests.harness.pretraining import Scenario
from tests.harness.runs import EXACT, SHARDED, pp, tp
from tests.reference import Muon, Training, adam, oblique_step, sgd

OBLIQUE = "--oblique-params *word_embeddings.weight *.linear_fc2.weight *.linear_qkv.weight"


class LargeGradients(Scenario):
    """SGD's step must stand well above the fp32 rounding of a unit vector."""

    def gradient(self, name, iteration, grad):
        return 128 * grad


@dataclass
class WithOblique(Training):
    direction: object = adam
    dim: int = 1

    def _step(self, name, weight, grad):
        if not re.search(r"(word_embeddings|output_layer|linear_fc2|linear_qkv)\.weight", name):
            return super()._step(name, weight, grad)
        direction = self.direction(self.states.setdefault(name, {}), grad, self.t)
        return oblique_step(weight, direction, 0.01, 0.1, self.dim)


@pytest.mark.parametrize(
    ("size", "flags", "direction", "dim"),
    [
        (8, f"{tp(2)} {pp(2)} {SHARDED}", adam, 1),
        (6, f"{pp(2)} {SHARDED} --oblique-dim 0 --ckpt-format torch", adam, 0),
        (
            4,
            f"{tp(2)} {SHARDED} --oblique-dim 0 --oblique-optimizer sgd --sgd-momentum 0.7",
            partial(sgd, momentum=0.7),
            0,
        ),
        (2, f"{tp(2)} --bf16", adam, 1),
    ],
)
def test_oblique_weights_on_flat_and_tp_shards_across_a_resume(
    train, tmp_path, size, flags, direction, dim
):
    training = WithOblique(direction=direction, dim=dim)
    resuming = f"--save {tmp_path} --load {tmp_path} --save-interval 2 --exit-interval 2"
    for _ in range(2):
        run = train(size, flags, EXACT, OBLIQUE, resuming, scenario=LargeGradients())
        training.check(run)
    assert training.t == 4
    embedding = run.weight("embedding.word_embeddings.weight")
    assert np.allclose(np.linalg.norm(embedding, axis=dim), 1, atol=1e-6)
    if "output_layer.weight" in run.names:
        assert np.array_equal(run.weight("output_layer.weight"), embedding)


@dataclass
class Cycled(Training):
    betas: list = field(default_factory=list)

    def _step(self, name, weight, grad):
        self.muon = Muon(momentum=self.betas[self.t], period=2)
        self.scalar = partial(adam, betas=(self.betas[self.t], 0.999))
        return super()._step(name, weight, grad)


@pytest.mark.parametrize("sharded", ["", SHARDED])
def test_momentum_mirrors_the_rate_from_max_and_across_a_resume(train, tmp_path, sharded):
    flags = (
        "--momentum-cycle 0.5 0.9 --lr-decay-style linear --lr-warmup-iters 2 --train-iters 6 "
        "--lr-warmup-init 0.004 --min-lr 0.002 --muon-refresh-period 2 --muon-verify-steps 1 "
        f"--save {tmp_path} --load {tmp_path} --save-interval 3 --exit-interval 3"
    )
    rates = [0.004, 0.007, 0.01, 0.008, 0.006, 0.004]
    training = Cycled(lr=lambda name, on_muon, t: rates[t], betas=[0.9, 0.7, 0.5, 0.6, 0.7, 0.8])
    for _ in range(2):
        training.check(train(2, sharded, EXACT, flags))
    assert training.t == 6


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--momentum-cycle 0.8 0.9 --lr-decay-style cosine", "warm-up, and there is none"),
        ("--momentum-cycle 0.8 0.9 --lr-warmup-iters 2", "decay, and there is none"),
        ("--momentum-cycle 0.9 0.8", "--momentum-cycle (momentum_cycle) must be"),
        ("--momentum-cycle 0.8 0.9 --optimizer adam", "lacks --momentum-cycle"),
        ("--oblique-dim 0", "--oblique-dim needs --oblique-params"),
        ("--oblique-params nothing", "matches no weight"),
        ("--oblique-params *final_layernorm*", "not 2-D"),
        ("--oblique-params *fc2.weight --muon-include *.mlp.*", "both match"),
        (f"{OBLIQUE} --oblique-dim 0 --vocab-size 257", "padded from 257 to 264"),
    ],
)
def test_refusals(train, flags, cause):
    assert cause in train.refusal(2, flags)
