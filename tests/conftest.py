import subprocess
import sys

import pytest
import torch

from tests.harness.ranks import ROOT, Ranks
from tests.harness.runs import Trainer



def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """`ranks(n)` gives n running processes."""
    pools = {}

    def get(size):
        pool = pools.pop(size, None)
        if pool is None or not pool.alive:
            if pool:
                pool.stop()
            pool = Ranks(size, tmp_path_factory.mktemp(f"ranks{size}-"))
        pools[size] = pool
        return pool

    yield get
    for pool in pools.values():
        pool.stop()


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """The prefix of an indexed data set of real English."""
    prefix = tmp_path_factory.mktemp("text") / "text"
    subprocess.run([sys.executable, ROOT / "recipes/gpt/prepare_text.py", prefix], check=True)
    return prefix


@pytest.fixture(scope="session")
def train(ranks, text):
    return Trainer(ranks, text)
