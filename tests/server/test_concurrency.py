"""Eight clients at once get the pictures that each would get alone."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import save_file
from support import PROMPT, decoded, pixels, post

from hydit import Pipeline, Request
from hydit.pictures import read_settings
from hydit.server.service import GenerationRequest
from hydit.weights.checkpoint import read_checkpoint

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


def test_over_http(start_site):
    site = start_site(device="cpu")

    def ask(request, choice):
        reply = post(site.url, 600, **request | choice | {"size": "{1}x{0}".format(*request["size"])})
        return decoded(reply.json()["data"][0]["b64_json"])

    require_independent(site.service, ask, {"device": "cpu"})


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [pytest.param("trt", marks=pytest.mark.tensorrt), "fa"])
def test_from_threads_on_the_gpu(mode, make_service, engine_dir):
    settings = {"mode": mode, "engine_dir": engine_dir}
    service = make_service(**settings)

    def ask(request, choice):
        (made,) = service.submit(GenerationRequest(Request(PROMPT, **request), **choice), preview=True).result()
        assert made.settings["backend"] == mode
        return pixels(Image.open(made.path))

    require_independent(service, ask, settings)
