"""What users stored with the released hydit opens whole."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from PIL import Image
from record import FILES, QUICK
from support import hydit

from hydit import Pipeline, Request
from hydit.backends.measurements import remembered
from hydit.backends.tensorrt.profiles import Profiles, Use, use_counts
from hydit.backends.tensorrt.store import Store
from hydit.pictures import read_settings
from hydit.pictures.metrics import psnr
from hydit.weights.card import Card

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
    assert entry == stored(FILES / "batch/batch.jsonl")


def test_a_calibration_still_converts_its_weights():
    pipeline = Pipeline(demo=True, device="cpu", precision="int8", scales=FILES / "scales.safetensors")
    (picture,) = pipeline("a red star on a white background", steps=2).pictures
    assert 25 < psnr(picture.image, Image.open(PICTURE)) < 70


def test_the_engine_folders_records():
    folder = Path(shutil.copytree(FILES / "engines", "engines"))
    (manifest,) = folder.glob("merge-*.json")
    assert asdict(Store(folder).manifest(manifest.stem)) == stored(manifest)
    assert Store(folder).manifest(manifest.stem).recipe.name == manifest.stem
    assert Profiles.read(folder) == Profiles(max_batch=4, fixed=(Use(2, 256, 384), Use(1, 256, 384)))
    assert use_counts(folder) == {Use(2, 256, 384): 1}
    assert remembered(folder, ["a GPU", "a case"], dict) == {"trt": 1.5, "fa": 2.5}


def test_a_model_card():
    assert asdict(Card.read(FILES)) == stored(FILES / "hydit.json")
