"""Every command of docs/guides.md, with small models in the places of the released ones."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from adapter_files import photo, save_lora
from comfyui_files import WORKFLOW, save_workflow
from PIL import Image
from safetensors.torch import save_file
from stream_models import KLEIN
from support import ROOT, hydit, run
from z_models import save_z_lora

from hydit.catalog.configs import Card
from hydit.families.z_image import TURBO
from hydit.models.locate import DEMO_ROOT, locate
from hydit.pictures import read_settings

_, *_PARTS = re.split(r"(?m)^## (.*)\n", (ROOT / "docs/guides.md").read_text(encoding="utf-8"))
GUIDES = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))
SERVICE = "Running it as a service"
COMFYUI = "Coming from ComfyUI or Forge"
SHIPPING = "Building engines ahead and shipping them"


def block_lines(title, language="sh"):
    return "".join(re.findall(rf"```{language}\n(.*?)```", GUIDES[title], re.DOTALL)).splitlines()


def run_guide(title):
    for line in block_lines(title):
        program, *arguments = shlex.split(line)
        assert (program, hydit(*arguments)) == ("hydit", 0), line


def install(source, name, steps=2):
    root = Path(shutil.copytree(source, name))
    card = Card.read(root)
    replace(card, defaults=card.defaults | {"steps": steps, "sizes": [[256, 256]]}).write(root)


@pytest.fixture
def default_model():
    install(DEMO_ROOT, "ckpts/HunyuanDiT-v1.2-Diffusers-Distilled")


@pytest.mark.parametrize("title", [title for title in GUIDES if title not in (SERVICE, SHIPPING, COMFYUI)])
@pytest.mark.slow
def test_a_guides_commands_draw_pictures(title, default_model, z_root, small_model, demo):
    install(z_root, "ckpts/Z-Image-Turbo")
    install(small_model(KLEIN).root, "ckpts/FLUX.2-klein-4B")
    install(DEMO_ROOT, "my-model")
    save_file(
        {name: one.clone() for name, one in locate(z_root).read_checkpoint().weights.items()}, "my-dit.safetensors"
    )
    next(Path(save_lora(Path("peft"), demo.config.checkpoint.arch)).glob("*.safetensors")).rename("ink.safetensors")
    photo().save("photo.jpg")
    Image.linear_gradient("L").resize(photo().size).save("mask.png")
    run_guide(title)
    assert list(Path("results").glob("*.png"))


def test_coming_from_comfyui_with_no_network(z_comfyui, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", None)
    monkeypatch.setattr("hydit.families.z_image._DEFAULTS", {"z-image-turbo": replace(TURBO, sizes=((256, 256),))})
    save_z_lora(z_comfyui / "loras/styles/ink.safetensors")
    Path("ComfyUI/output").mkdir()
    save_workflow(WORKFLOW, "ComfyUI/output/ComfyUI_00001_.png")
    run_guide(COMFYUI)
    assert [len(read_settings(f"results/{index}.png")["request"]["loras"]) for index in range(3)] == [1, 0, 1]


@pytest.mark.slow
def test_the_service(default_model):
    if not shutil.which("curl"):
        pytest.skip("needs curl on the PATH")
    Path("server.toml").write_text("\n".join(block_lines(SERVICE, "toml")))
    start, call = block_lines(SERVICE)
    command = [sys.executable, "-m", *shlex.split(start), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            reply = run(*shlex.split(call.replace("http://127.0.0.1:7860", url)), "--noproxy", "*")
            assert httpx.get(re.search('"url":"(.*?)"', reply.stdout)[1]).headers["content-type"] == "image/png"
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.tensorrt
def test_shipping_and_its_gate(capsys):
    check = ("engines", "--engine-dir", "engines", "--check")
    assert hydit(*check) == 1
    run_guide(SHIPPING)
    capsys.readouterr()
    assert hydit(*check, "--json") == 0
    assert {engine["status"] for engine in json.loads(capsys.readouterr().out)} == {"ready"}
    next(Path("engines").glob("*.plan")).write_bytes(b"cut")
    assert hydit(*check) == 1
    assert "is damaged" in capsys.readouterr().err
