"""LoRAs by name in sub-folders, thousands of them, and those that the page offers."""

import json
import os
import shutil
import time
from pathlib import Path

import httpx
import pytest
from adapter_files import save_lora
from comfyui_files import save
from PIL import Image
from support import QUICK_FLAGS, TINY, hydit, load_file
from z_models import save_z_lora

from hydit import InputError, Request
from hydit.models.folders import checked_models_dirs
from hydit.models.loras import lora_names, trigger_words


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.wine
def test_a_name_is_any_end_of_a_path_and_one_that_fits_several_is_refused():
    comfyui = ("ink.safetensors", "old/ink.safetensors", "a/oil.safetensors", "b/oil.safetensors", "a/b/Wash v1.5.pt")
    touch(*(f"ComfyUI/models/loras/{name}" for name in (*comfyui, "both.pt", "notes.txt", ".hidden/x.pt")))
    touch("Forge/models/Lora/both.pt", "Forge/models/Lora/peft/adapter_model.safetensors")
    touch("Forge/models/Lora/own.pt", "ckpts/t2i/lora/own.pt")
    loras = lora_names(None, checked_models_dirs(["ComfyUI", "Forge"]))
    assert list(loras.by_name) == [
        *("Lora/both", "Lora/own", "a/b/Wash v1.5", "a/oil", "b/oil"),
        *("ink", "loras/both", "old/ink", "own", "peft"),
    ]
    assert all(loras.find(name) == file for name, file in loras.by_name.items())
    for name in ("wash v1.5", "B\\Wash v1.5.PT", "a/b/Wash v1.5"):
        assert loras.find(name).name == "Wash v1.5.pt"
    assert loras.find("own") == Path("ckpts/t2i/lora/own.pt").absolute()
    assert [loras.find(name) for name in ("ink.pt", "notes", "x", "../loras/ink", "", "a")] == [None] * 6
    for name, choices in (("oil", "a/oil, b/oil"), ("both", "loras/both, Lora/both")):
        with pytest.raises(InputError, match=f"names several files; choose one of {choices}$"):
            loras.find(name)


@pytest.mark.linux("symbolic links")
def test_links_are_followed_and_a_circle_ends():
    touch("elsewhere/ink.pt", "models/loras/oil.pt")
    for name, target in (("shared", "elsewhere"), ("round", "models/loras"), ("gone.pt", "absent")):
        Path("models/loras", name).symlink_to(Path(target).absolute())
    assert list(lora_names(None, checked_models_dirs("models")).by_name) == ["oil", "shared/ink"]


def test_a_batch_walks_the_folders_once_and_a_new_file_shows_at_once(z_comfyui, monkeypatch):
    loras = z_comfyui / "loras"
    touch(*(loras / f"{index % 20}/{index}.safetensors" for index in range(2000)))
    save_z_lora(loras / "7/ink.safetensors")
    for folder in (loras, *loras.iterdir()):
        os.utime(folder, (time.time() - 60,) * 2)
    scanned = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scanned.append(path) or scandir(path))
    Path("rows.txt").write_text("a fox <lora:ink>\n" * 50)
    assert hydit("batch", "rows.txt", "--check", "--models-dir", z_comfyui, "--model-root", "z_image_turbo_bf16") == 0
    assert scanned.count(loras / "7") == 1
    touch(loras / "7/new.pt")
    assert lora_names(None, (z_comfyui,)).find("new")


def test_from_takes_the_right_one_of_two_with_one_name_after_it_has_moved(z_comfyui):
    for seed, folder in enumerate("ab"):
        save_z_lora(z_comfyui / f"loras/{folder}/ink.safetensors", seed=seed)
    assert hydit("sample", "--models-dir", z_comfyui, "--prompt", "a fox <lora:b/ink>", *QUICK_FLAGS) == 0
    shutil.move(z_comfyui / "loras/b", z_comfyui / "loras/c")
    assert hydit("sample", "--models-dir", z_comfyui, "--from", "results/0.png", "--device", "cpu") == 0
    assert Image.open("results/1.png").tobytes() == Image.open("results/0.png").tobytes()


def test_a_tag_takes_a_sub_folder_and_forges_two_strengths_but_leaves_no_folder(caplog):
    assert Request("a <lora:b/ink:0.5:0.7>", loras=["a/ink", "x/b/ink"]).loras == (("a/ink", 1), ("b/ink", 0.7))
    assert "its part for the text encoder takes 0.7 too" in caplog.text
    for name in ("/etc/x", "../x", "a/../../x", "~/x", "\\\\host\\x", "C:\\x"):
        with pytest.raises(InputError, match="a path within a folder of LoRAs"):
            Request(f"<lora:{name}:1>")


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"modelspec.trigger_phrase": "ink wash"}, "ink wash"),
        ({"ss_tag_frequency": json.dumps({"1_sks": {"sks": 1}})}, "sks"),
        ({"ss_tag_frequency": json.dumps({"set": {"1girl": 90, "hat": 3}})}, ""),
        ({"ss_tag_frequency": "[not JSON"}, ""),
    ],
)
def test_trigger_words(metadata, words):
    assert trigger_words(metadata) == words


def test_a_server_offers_those_that_fit_and_takes_a_sub_folder_but_no_path(z_comfyui, start_site):
    lora = save_z_lora(z_comfyui / "loras/styles/ink.safetensors")
    save(load_file(lora), lora, **{"modelspec.trigger_phrase": "ink wash"})
    save_lora(z_comfyui / "loras/hunyuan", TINY.arch)
    site = start_site(language=None, device="cpu", models_dirs=z_comfyui)
    service = site.service
    assert service.fitting_loras(service.checkpoints.files("z_image_turbo_bf16")) == {"styles/ink": "ink wash"}
    assert list(service.fitting_loras(service.files)) == ["one", "two"]
    for name, status in (("styles\\ink.safetensors", 200), (str(lora), 400)):
        body = {"model": "z_image_turbo_bf16", "prompt": "a fox", "size": "256x256", "steps": 1, "loras": [name]}
        assert httpx.post(f"{site.url}/v1/images/generations", json=body, timeout=60).status_code == status
