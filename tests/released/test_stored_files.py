"""What users stored with the released hydit opens whole."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from PIL import Image
from record import FILES, QUICK
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import hydit

from hydit import Pipeline, Request
from hydit.backends.contest import contest
from hydit.backends.tensorrt.profiles import Profiles, Use, use_counts
from hydit.backends.tensorrt.store import Store
from hydit.catalog.configs import Card
from hydit.pictures import read_settings
from hydit.pictures.metrics import psnr

(PICTURE,) = FILES.glob("batch/*.png")


def stored(path):
    record = json.loads(path.read_text(encoding="utf-8"))
    assert record.pop("format") == 1
    return record


def test_a_picture_is_made_again_from_its_settings(demo):
    settings = read_settings(PICTURE)
    assert settings == stored(FILES / "batch/batch.jsonl")["settings"]
    (again,) = demo.generate(Request(**settings["request"])).pictures
    assert psnr(again.image, Image.open(PICTURE)) > 50
    record = json.loads(json.dumps(again.settings))
    assert record.keys() >= settings.keys()
    assert record["request"].items() >= settings["request"].items()


def test_a_finished_batch_has_nothing_left_to_make(capsys):
    shutil.copytree(FILES / "batch", "results")
    Path("prompts.txt").write_text("a red star on a white background\n")
    assert hydit("batch", "prompts.txt", *QUICK) == 0
    assert "0 made, 1 done earlier" in capsys.readouterr().out
    entry = stored(Path("results/batch.jsonl"))
    del entry["settings"]["contents"]
    assert entry.pop("conventions") == 1
    assert entry == stored(FILES / "batch/batch.jsonl")


def test_a_calibration_still_converts_its_weights():
    pipeline = Pipeline(demo=True, device="cpu", precision="int8", scales=FILES / "scales.safetensors")
    (picture,) = pipeline("a red star on a white background", steps=2).pictures
    assert 25 < psnr(picture.image, Image.open(PICTURE)) < 70


def test_the_engine_folders_records():
    folder = Path(shutil.copytree(FILES / "engines", "engines"))
    (manifest,) = folder.glob("merge-*.json")
    assert Store(folder).manifest(manifest.stem).record() == stored(manifest)
    assert Store(folder).manifest(manifest.stem).spec.name == manifest.stem
    assert Profiles.read(folder) == Profiles(max_tokens=16384, max_batch=4, fixed=(Use(2, 256, 384), Use(1, 256, 384)))
    assert use_counts(folder) == {Use(2, 256, 384): 1}
    assert contest(folder, ["a GPU", "a case"], dict.fromkeys(("trt", "fa"), pytest.fail)) == {"trt": 1.5, "fa": 2.5}


def test_a_model_card():
    assert asdict(Card.read(FILES)) == stored(FILES / "hydit.json")


LATER = FILES / "7ead8dc"


@pytest.fixture
def style():
    Path("ckpts/t2i/lora").mkdir(parents=True)
    return Path(shutil.copy(LATER / "style.safetensors", "ckpts/t2i/lora"))


@pytest.mark.parametrize("name", ["lora.jpg", "lora.webp", "fast.webp"])
def test_a_lossy_picture_finds_its_files_by_their_first_digests_and_is_made_again(name, style):
    assert hydit("sample", "--device", "cpu", "--from", LATER / name, "--output", name) == 0
    assert read_settings(name)["request"].items() >= read_settings(LATER / name)["request"].items()
    assert psnr(Image.open(name), Image.open(LATER / name)) > 38


def test_the_first_digests_still_tell_a_changed_file(style, capsys):
    shutil.copytree(LATER / "batch", "results")
    Path("prompts.txt").write_text("a red star on a white background\n")
    assert hydit("batch", "prompts.txt", *QUICK, "--lora", "style:0.5") == 0
    assert "0 made, 1 done earlier" in capsys.readouterr().out
    shutil.copy(LATER / "batch/batch.jsonl", "results")
    save_file({name: 2 * tensor for name, tensor in load_file(style).items()}, style)
    assert hydit("batch", "prompts.txt", *QUICK, "--lora", "style:0.5") == 0
    assert "1 made" in capsys.readouterr().out
    assert hydit("sample", "--device", "cpu", "--from", LATER / "lora.jpg") == 2


def test_a_tuned_preset_knows_its_weights(caplog):
    Path("ckpts/presets").mkdir(parents=True)
    shutil.copy(LATER / "tuned.json", "ckpts/presets")
    (picture,) = Pipeline(demo=True, device="cpu", preset="tuned")("a red star", steps=20).pictures
    assert picture.settings["request"]["evaluations"] == 10
    assert "tuned on other weights" not in caplog.text


def test_a_calibration_in_the_engine_folder_is_found_under_its_first_digest(caplog):
    with safe_open(FILES / "scales.safetensors", "pt") as file:
        digest = json.loads(file.metadata()["hydit"])["weights"]
    Path("ckpts/engines/scales").mkdir(parents=True)
    shutil.copy(FILES / "scales.safetensors", f"ckpts/engines/scales/{digest}-int8.safetensors")
    with caplog.at_level("INFO", "hydit"):
        Pipeline(demo=True, device="cpu", precision="int8")
    assert "Calibrating" not in caplog.text
