import gc
import os
import shutil
import signal
import ssl
import threading
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from adapter_files import save_lora
from filelock import FileLock
from support import CPU, TINY, as_upstream, until

from hydit import Pipeline
from hydit.backends.tensorrt.library import installed_flavors
from hydit.catalog import family_named
from hydit.components.vae import VaeDecoder
from hydit.families.hunyuandit.random_model import save_random_model
from hydit.host.system import IS_WINDOWS
from hydit.models.locate import DEMO_ROOT

os.environ["HYDIT_HOME"] = "ckpts"  # In each test's own folder, and never the user's.
os.environ.pop("HYDIT_KEEP_WARM", None)
os.environ.pop("HYDIT_MODELS_DIR", None)
ssl.create_default_context = cache(ssl.create_default_context)  # httpx reads every certificate for each request.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton then runs its kernels with NumPy.


def pytest_collection_finish():
    gc.freeze()  # Or each collection, which loading a model asks for, would search all of the libraries' objects.


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if IS_WINDOWS and (marker := item.get_closest_marker("linux")):
        pytest.skip(f"needs Linux's {marker.args[0]}")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and PyTorch sees none")
    if item.get_closest_marker("tensorrt") and not installed_flavors():
        pytest.skip("needs TensorRT; run sh trt/install.sh")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_decoding(monkeypatch):
    """Every picture is grey. A CPU takes longer to decode in 16 bits than to do all else."""
    monkeypatch.setattr(VaeDecoder, "pixels", lambda vae, latents: torch.zeros(1, 3, 8, 8))


@pytest.fixture
def cudnn_for_single_queries(monkeypatch):
    """Collects whether cuDNN, whose result would not repeat, might have run each attention with a single query."""
    attend = torch.nn.functional.scaled_dot_product_attention
    allowed = set()

    def watched(query, *arguments, **options):
        if query.shape[-2] == 1:
            allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(query, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    return allowed


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models") / "tiny"
    save_random_model(root, TINY, CPU)
    return root


@pytest.fixture(scope="session")
def upstream_root(tiny_root, tmp_path_factory):
    return as_upstream(tiny_root, tmp_path_factory.mktemp("models") / "upstream")


@pytest.fixture(scope="session")
def full_model(tmp_path_factory):
    """Lends the folder of a family's random weights of the real size, for GPU tests.

    Set HYDIT_TEST_MODELS to keep them between runs, or to share them between workers.
    """
    kept = os.environ.get("HYDIT_TEST_MODELS")

    @contextmanager
    def lend(name):
        root = Path(kept or tmp_path_factory.mktemp("models")) / f"full-{next(iter(family_named(name).models))}"
        with FileLock(f"{root}.lock"):
            if not (root / "model_index.json").exists():
                random_model = family_named(name).part("random_model")
                random_model.save_random_model(root, random_model.ModelSizes(), torch.device("cuda", 0))
        yield root
        if not kept:
            shutil.rmtree(root)

    return lend


@pytest.fixture(scope="session")
def full_root(full_model):
    with full_model("HunyuanDiT") as root:
        yield root


@pytest.fixture(scope="session")
def z_root(tmp_path_factory):
    """A small Z-Image Turbo, which diffusers saved in shards."""
    from z_models import TINY_Z

    from hydit.families.z_image.random_model import save_random_model

    root = tmp_path_factory.mktemp("models") / "small-z"
    save_random_model(root, TINY_Z, CPU, max_shard_size="5MB")
    return root


@pytest.fixture
def z_copy(z_root, tmp_path):
    return Path(shutil.copytree(z_root, tmp_path / "z-copy"))


@pytest.fixture
def z_comfyui(z_root, tmp_path):
    """The folder `models` of a ComfyUI that has that Z-Image."""
    from comfyui_files import make_comfyui

    return make_comfyui(tmp_path / "ComfyUI", z_root)


@pytest.fixture(scope="session")
def z_pipeline(z_root):
    return Pipeline(z_root, device="cpu")


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Gives a small model by the family's name: its folder, and a pipeline of it."""
    from stream_models import save_small_model

    @cache
    def make(name):
        root = save_small_model(name, tmp_path_factory.mktemp("models") / "small")
        return SimpleNamespace(name=name, root=root, pipeline=Pipeline(root, device="cpu"))

    return make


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
    from z_models import save_z_lora

    from hydit.server.service import GenerationService
    from hydit.workers.local import LocalWorker

    def make(queue_size=16, results=tmp_path / "results", warm_up=None, root=None, options=None, **settings):
        pipeline = Pipeline(root or DEMO_ROOT, **(settings or {"device": "cpu"}))
        for seed, name in enumerate(("one", "two")):
            folder = tmp_path / "ckpts/t2i/lora" / name
            if pipeline.config.files.family.name == "Z-Image":
                save_z_lora(folder / "adapter_model.safetensors", seed=seed)
            else:
                save_lora(folder, pipeline.config.checkpoint.arch, seed)
        return GenerationService(LocalWorker(pipeline, warm_up), results, queue_size, **(options or {}))

    return make


@pytest.fixture
def start_site(make_service, tmp_path, monkeypatch):
    """Makes a server on loopback. With `language=None` it has no page."""
    from hydit.server.access import address, listen
    from hydit.server.application import api_application
    from hydit.server.runner import Doors, Server

    sites = []

    def start(language="en", credentials=None, port=0, customers=(), doors=None, **settings):
        """`doors` has the other fields of `Doors`."""
        service = make_service(**settings)
        doors = Doors([credentials] if credentials else customers, **(doors or {}))
        if language:
            from hydit.web.page import page_application
            from hydit.web.translator import Translator

            (tmp_path / f"cache{len(sites)}").mkdir()
            monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / f"cache{len(sites)}"))
            server = Server(service, partial(page_application, language=language), doors, Translator(language).message)
        else:
            server = Server(service, api_application, doors)
        listener = listen("127.0.0.1", port)
        thread = threading.Thread(target=server.run, args=([listener],))

        def stop(signal_number=signal.SIGINT):
            server.handle_exit(signal_number, None)
            thread.join()

        sites.append(SimpleNamespace(url=address(listener), service=service, results=service.results, stop=stop))
        thread.start()
        until(lambda: server.started and (settings.get("warm_up") or not service.queue.open_tickets()))
        return sites[-1]

    yield start
    for site in sites:
        site.stop()
