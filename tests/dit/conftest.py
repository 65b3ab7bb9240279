import pytest

from megatron_muon.dit.demo import prepare_digits


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """scikit-learn's digits, prepared for the demo's recipe."""
    folder = tmp_path_factory.mktemp("digits") / "data"
    prepare_digits(folder)
    return folder
