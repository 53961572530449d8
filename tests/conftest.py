import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from adapter_files import save_lora
from support import CPU, TINY, as_upstream, until

from hydit import Pipeline
from hydit.backends.tensorrt.library import installed_flavors
from hydit.server.service import GenerationService
from hydit.tools.random_model import ModelSizes, save_random_model

os.environ["HYDIT_HOME"] = "ckpts"  # In each test's own folder, and never the user's.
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


@pytest.fixture(scope="session")
def full_root(tmp_path_factory):
    """Random weights of the real size, for GPU tests."""
    root = tmp_path_factory.mktemp("models") / "full"
    save_random_model(root, ModelSizes(), torch.device("cuda"))
    yield root
    shutil.rmtree(root)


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


@pytest.fixture
def make_service(tmp_path):
    """Makes a queue in front of the demo model, with the LoRAs `one` and `two`."""

    def make(queue_size=16, **settings):
        pipeline = Pipeline(demo=True, **(settings or {"device": "cpu"}))
        for seed, name in enumerate(("one", "two")):
            save_lora(tmp_path / "ckpts/t2i/lora" / name, pipeline.arch, seed)
        return GenerationService(pipeline, tmp_path / "results", queue_size)

    return make


@pytest.fixture
def start_site(make_service, tmp_path, monkeypatch):
    from hydit.server.listener import address, listen
    from hydit.web.application import Server

    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "cache"))
    running = []

    def start(language="en", credentials=None, **settings):
        service = make_service(**settings)
        listener = listen("127.0.0.1", 0, protected=False)
        server = Server(service, language, credentials)
        thread = threading.Thread(target=server.run, args=([listener],))
        running.append((service, server, thread))
        thread.start()
        until(lambda: server.started)
        return SimpleNamespace(url=address(listener), service=service, results=service.results)

    yield start
    for service, server, thread in running:
        service.queue.stop_all()
        server.should_exit = True
        thread.join()
