"""Eight clients at once get the pictures that each would get alone."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import PROMPT, decoded, pixels, post, until

from hydit import Pipeline, Request
from hydit.errors import StoppedError
from hydit.pictures import read_settings
from hydit.pictures.metrics import psnr
from hydit.server.service import GenerationRequest
from hydit.tools.bench.run import PeakMemory
from hydit.weights.checkpoint import read_checkpoint

both_modes = pytest.mark.parametrize("mode", [pytest.param("trt", marks=pytest.mark.tensorrt), "fa"])
LORAS = [[], ["one"], ["two:0.5"], ["one:0.3", "two"]]
REQUESTS = [{"size": (256, 256 + 32 * (i % 3)), "seed": i, "loras": LORAS[i % 4], "steps": 3} for i in range(8)]


def require_independent(service, ask, settings):
    other = Path("ckpts/t2i/checkpoints/other.safetensors")
    other.parent.mkdir()
    save_file({name: tensor * 0.9 for name, tensor in read_checkpoint(service.files.dit).weights.items()}, other)
    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(ask, REQUESTS, [{"preset": "fast"}, {"checkpoint": other.name}, *[{}] * 6]))
    choices = [{"preset": "fast"}, {"dit_weight": other}, *[{}] * 6]
    for request, choice, picture in zip(REQUESTS, choices, together, strict=True):
        alone = Pipeline(demo=True, **settings, **choice)(PROMPT, **request)
        assert (pixels(alone.pictures[0].image) == picture).all()
    assert [read_settings(path)["seconds"] > 0 for path in service.results.glob("*.png")] == [True] * 8


@pytest.mark.slow
def test_over_http(start_site):
    site = start_site(device="cpu")

    def ask(request, choice):
        reply = post(site.url, 600, **request | choice | {"size": "{1}x{0}".format(*request["size"])})
        return decoded(reply.json()["data"][0]["b64_json"])

    require_independent(site.service, ask, {"device": "cpu"})


@pytest.mark.gpu
@both_modes
def test_from_threads_on_the_gpu(mode, make_service, engine_dir):
    settings = {"mode": mode, "engine_dir": engine_dir}
    service = make_service(**settings)

    def ask(request, choice):
        (made,) = service.submit(GenerationRequest(Request(PROMPT, **request), **choice), preview=True).result()
        assert made.settings["backend"] == mode
        return pixels(Image.open(made.path))

    require_independent(service, ask, settings)


@pytest.mark.gpu
@pytest.mark.tensorrt
def test_compare_runs_trt_beside_fa(make_service, engine_dir):
    service = make_service(mode="auto", engine_dir=engine_dir)
    sides = [GenerationRequest(Request(PROMPT, seed=1), backend=backend) for backend in ("trt", "fa")]
    for _ in range(2):
        left, right = service.submit(*sides, preview=True).result()
        assert (left.settings["backend"], right.settings["backend"]) == ("trt", "fa")
        assert psnr(left.picture.image, right.picture.image) > 40


@pytest.mark.gpu
@pytest.mark.tensorrt
def test_stop_during_an_engine_build_ends_within_one_engine(make_service, tmp_path):
    service = make_service(mode="trt", engine_dir=tmp_path / "engines")
    order = GenerationRequest(Request(PROMPT, steps=2))
    ticket = service.submit(order)
    until(lambda: ticket.started)
    time.sleep(0.5)
    built = len(list(tmp_path.glob("engines/*.plan")))
    ticket.stop()
    assert isinstance(ticket.error(), StoppedError)
    assert ticket.state.steps is None
    assert len(list(tmp_path.glob("engines/*.plan"))) <= built + 1
    assert service.submit(order).result()[0].settings["backend"] == "trt"


@pytest.mark.gpu
@both_modes
def test_at_full_size_http_gives_the_pipelines_pictures(mode, start_site, full_root, engine_dir):
    site = start_site(None, root=full_root, mode=mode, engine_dir=engine_dir)
    pipeline = site.service.workers.pipeline
    post(site.url, 600, prompt="The worker's thread has cuDNN plans of its own to make")
    for text in ("warm", "up"):
        pipeline(text, steps=25)
    start = time.perf_counter()
    alone = [pipeline(f"picture {seed}", steps=25, seed=seed).pictures[0].image for seed in range(8)]
    seconds_alone = time.perf_counter() - start
    pipeline.model.conditioner.encoders._cached.cache_clear()

    start = time.perf_counter()
    with ThreadPoolExecutor(8) as clients:
        replies = list(
            clients.map(lambda seed: post(site.url, 600, prompt=f"picture {seed}", steps=25, seed=seed), range(16))
        )
    share = 2 * seconds_alone / (time.perf_counter() - start)
    print(f"{mode}: HTTP makes {share:.3f} of the pipeline's pictures a second")
    for image, reply in zip(alone, replies[:8], strict=True):
        assert (decoded(reply.json()["data"][0]["b64_json"]) == pixels(image)).all()


@pytest.mark.gpu
@both_modes
def test_at_full_size_gpu_memory_stays_flat(mode, start_site, full_root, engine_dir):
    site = start_site(None, root=full_root, mode=mode, engine_dir=engine_dir, profiles="fixed")

    def used_after(numbers):
        for number in numbers:
            size = ("1024x1024", "768x512", "512x512")[number // 8 % 3]
            assert post(site.url, 600, prompt=str(number), size=size, loras=LORAS[number // 12 % 4]).is_success
        memory = PeakMemory(torch.device("cuda", 0))
        memory.sample()
        return memory.gigabytes

    warm, *later = (used_after(range(first, first + 48)) for first in range(0, 240, 48))
    print(f"{mode}: {warm:.2f} GB after 48 requests, and then", *(f"{used:.2f}" for used in later))
    assert max(later) - warm < 0.2
