import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is imported
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models, and several processes at once
torch.set_num_threads(1)

import tiny  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A folder with a model, data and a reward, as a user would have them."""
    return tiny.write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def config(project, tmp_path):
    return tiny.config(project, tmp_path / "run")


@pytest.fixture
def stand_in_graphs(monkeypatch):
    """Makes the engine capture and replay on the CPU, and lists the graphs."""
    import stand_in

    return stand_in.install(monkeypatch.setattr)
