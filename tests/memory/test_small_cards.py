"""Full-size models on cards that are made small by filling the rest of the GPU. They need it to themselves.

With -s, each picture prints its plan, its step's time and the host's memory.
"""

from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from adapter_files import photo
from stream_models import FLUX_3, KLEIN, KREA, QWEN, QWEN_1
from support import on_a_card
from z_models import save_z_lora

from hydit.families.z_image.dit import Architecture

pytestmark = pytest.mark.gpu
each_mode = pytest.mark.parametrize("mode", [pytest.param("trt", marks=pytest.mark.tensorrt), "fa"])
USUAL = {"size": (1024, 1024)}
LARGEST = {"size": (2048, 2048)}


@pytest.fixture
def model(full_model, mode, engine_dir):
    """Gives a family's arguments for `Pipeline`, in a precision."""
    with ExitStack() as stack:
        root = cache(lambda name: stack.enter_context(full_model(name)))
        common = {"mode": mode, "engine_dir": engine_dir}
        yield lambda name, precision: {"model_root": root(name), "precision": precision, **common}


@each_mode
def test_z_image_at_any_size_on_8_gib_in_a_host_of_16(model):
    lora = save_z_lora(Path("style.safetensors"), Architecture(), rank=64)
    requests = [USUAL, {"size": (1536, 1536)}, LARGEST, USUAL | {"images": 4}, USUAL | {"loras": [lora]}, USUAL]
    found = on_a_card(8, 16, (model("Z-Image", "int8"), requests))
    assert max(one["host"] for one in found) <= 6
    assert (found[0]["tiled"], found[0]["pieces"]) == (False, [0, 0])
    assert found[0]["latents"] == found[-1]["latents"] != found[-2]["latents"]


@each_mode
@pytest.mark.parametrize(("card", "precision", "request_"), [(24, "bf16", LARGEST), (6, "int8", USUAL)])
def test_z_image_on_other_cards(card, precision, request_, model):
    assert len(on_a_card(card, 32, (model("Z-Image", precision), [request_]))) == 1


@each_mode
def test_krea_2_on_12_gib_has_the_whole_cards_latents(model):
    krea = (model(KREA, "int8"), [{"steps": 8}])
    (small,), (whole,) = on_a_card(12, 32, krea), on_a_card(None, 32, krea)
    assert small["streamed"]
    assert small["latents"] == whole["latents"]


@each_mode
@pytest.mark.parametrize("name", ["HunyuanDiT", "Z-Image", KREA, QWEN, KLEIN, FLUX_3, QWEN_1])
def test_every_family_on_8_gib(name, model):
    photo(1024, 1024).save("photo.png")
    edit = {"edit": ["photo.png"]}
    runs = {
        "HunyuanDiT": [("fp16", [USUAL, LARGEST | {"images": 2}])],
        "Z-Image": [("bf16", [USUAL, {"image": "photo.png", "strength": 1}])],
        KREA: [("bf16", [USUAL]), ("int8", [USUAL, LARGEST])],
        QWEN: [("bf16", [USUAL]), ("int8", [USUAL, edit])],
        KLEIN: [("bf16", [USUAL, edit]), ("int8", [USUAL, edit])],
        FLUX_3: [("bf16", [USUAL]), ("int8", [USUAL, edit])],
        QWEN_1: [("int8", [USUAL])],
    }[name]
    found = on_a_card(8, 48, *((model(name, precision), requests) for precision, requests in runs))
    assert len(found) == sum(len(requests) for _, requests in runs)


@each_mode
def test_qwen_image_1_edits_a_photo_on_12_gib_in_a_host_of_32(model):
    photo(1024, 1024).save("photo.png")
    (found,) = on_a_card(12, 32, (model(QWEN_1, "int8"), [{"edit": ["photo.png"]}]))
    assert found["host"] < 24  # That leaves 8 GB to the desktop.
