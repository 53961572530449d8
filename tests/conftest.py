import os
import shutil
from pathlib import Path

import pytest
import torch
from support import CPU, TINY, as_upstream

from hydit import Pipeline
from hydit.backends.tensorrt.library import installed_flavors
from hydit.weights.assemble import save_random_model

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton then runs its kernels with NumPy.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and PyTorch sees none")
    if item.get_closest_marker("tensorrt") and not installed_flavors():
        pytest.skip("needs TensorRT; run sh trt/install.sh")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models") / "tiny"
    save_random_model(root, TINY, CPU)
    return root


@pytest.fixture(scope="session")
def upstream_root(tiny_root, tmp_path_factory):
    return as_upstream(tiny_root, tmp_path_factory.mktemp("models") / "upstream")


@pytest.fixture
def tiny_copy(tiny_root, tmp_path):
    return Path(shutil.copytree(tiny_root, tmp_path / "copy"))


@pytest.fixture(scope="session")
def pipeline(tiny_root):
    return Pipeline(tiny_root, device="cpu")


@pytest.fixture(scope="session")
def demo():
    return Pipeline(demo=True, device="cpu")


@pytest.fixture(scope="session")
def engine_dir(tmp_path_factory):
    """Set HYDIT_TEST_ENGINES to keep engines between runs, or to share them between workers."""
    return Path(os.environ.get("HYDIT_TEST_ENGINES") or tmp_path_factory.mktemp("engines"))
