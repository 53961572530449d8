"""The seam: a model's files choose its family, and a family's features decide what is refused and what is shown."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import ROOT, hydit, run

from hydit import InputError, Pipeline, Request, read_recipe
from hydit.catalog import FAMILIES, Entry, family_named, family_of_class
from hydit.families.hunyuandit import FEATURES, HunyuanFamily
from hydit.models.locate import DEMO_ROOT, locate
from hydit.pictures.png import Picture

NARROW = replace(
    FEATURES,
    title="Narrow",
    fields=FEATURES.fields - {"negative", "loras", "control", "cache_interval"},
    samplers=("ddim", "euler"),
    precisions=("bf16", "fp32"),
    sides=range(256, 1025, 32),
)


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setattr(HunyuanFamily, "features", NARROW)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--negative", "blue"], "Narrow does not take negative"),
        (["--cache-interval", 2], "Narrow does not take cache_interval"),
        (["--sampler", "ddpm"], "Narrow does not take the sampler ddpm; use one of ddim, euler"),
        (["--precision", "int8"], "Narrow does not take the precision int8; use one of bf16, fp32"),
        (["--image-size", 272], "Narrow does not take a side of 272; use multiples of 32 from 256 to 1024"),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(flags, message, narrow, capsys):
    assert hydit("sample", "--demo", "--device", "cpu", *flags) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().glob("results/*.png"))


def test_python_and_batches_refuse_it_too(narrow, demo, capsys):
    with pytest.raises(InputError, match="Narrow does not take negative"):
        demo("a red star", negative="blue")
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "a", "sampler": "unipc"}\n')
    assert hydit("batch", "rows.jsonl", "--demo", "--check") == 2
    assert "line 2: Narrow does not take the sampler unipc" in capsys.readouterr().err


def test_the_page_hides_it_and_the_server_refuses_it(narrow, start_site):
    import httpx

    url = start_site(device="cpu").url
    shown = {}
    for component in httpx.get(f"{url}/config").json()["components"]:
        shown[component["props"].get("label")] = component["props"]
    hidden = {label for label, props in shown.items() if label and props.get("visible") is False}
    assert {"Negative prompt", "LoRAs", "ControlNet"} <= hidden
    assert hidden.isdisjoint({"Sampler", "Inpainting"})
    assert [value for _, value in shown["Sampler"]["choices"]] == ["ddim", "euler"]
    assert (shown["Height"]["maximum"], shown["Height"]["step"]) == (1024, 32)
    reply = httpx.post(f"{url}/v1/images/generations", json={"prompt": "a star", "negative": "blue"})
    assert reply.status_code == 400
    assert "Narrow does not take negative" in reply.text


def test_a_second_family_is_one_folder_and_one_line_of_the_table(tiny_copy, monkeypatch):
    Path("twin.py").write_text(
        "from hydit.families.hunyuandit import HunyuanFamily\n"
        "class Twin(HunyuanFamily): name = 'Twin'\n"
        "FAMILY = Twin()\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(FAMILIES, "Twin", Entry("twin", ("twin_embedder.",), "twins", "Twin", None))
    assert locate(tiny_copy).family.name == "HunyuanDiT"
    assert "twin" not in sys.modules
    (tiny_copy / "model_index.json").write_text(json.dumps({"_class_name": "TwinPipeline"}))
    assert locate(tiny_copy).family.name == "Twin"
    with pytest.raises(InputError, match=r"is a HunyuanDiT, and .* is not; give its own --model-root"):
        Pipeline(tiny_copy, device="cpu")
    with pytest.raises(InputError, match=r"holds a FluxPipeline, and hydit runs HunyuanDiT, .*, Twin"):
        family_of_class("FluxPipeline", "it")
    del sys.modules["twin"]


@pytest.mark.parametrize("flag", ["--model-root", "--dit-weight"])
@pytest.mark.parametrize(
    ("tensor", "name"),
    [
        ("model.diffusion_model.double_blocks.0.img_attn.qkv.weight", "FLUX"),
        ("addition_t_embedding.weight", "Qwen-Image-Layered"),
    ],
)
def test_a_file_of_another_family_is_refused_by_its_name(flag, tensor, name, capsys):
    save_file({tensor: torch.zeros(1)}, "other.safetensors")
    root = ["--model-root", DEMO_ROOT] if flag == "--dit-weight" else []
    assert hydit("sample", *root, flag, "other.safetensors") == 2
    error = capsys.readouterr().err
    assert f"holds {name}" in error
    assert "hydit runs HunyuanDiT" in error


def test_a_picture_records_its_family_and_one_with_none_is_hunyuandits(demo):
    (picture,) = demo.generate(Request("a red star", steps=1)).pictures
    assert read_recipe(picture.save(".")).family == "HunyuanDiT"
    assert Image.open("0.png").info["Comment"] == "Machine generated with HunyuanDiT."
    (old,) = (ROOT / "tests/released/files/batch").glob("*.png")
    assert family_named(read_recipe(old).family).name == "HunyuanDiT"
    later = Picture(picture.image, picture.settings | {"family": "Later"}).save(".")
    assert hydit("sample", "--from", later) == 2


def test_importing_the_pipeline_imports_no_family():
    script = (
        "import sys, hydit.pipeline, hydit.server.service; print([n for n in sys.modules if 'hydit.families' in n])"
    )
    assert run(sys.executable, "-c", script).stdout == "[]\n"
