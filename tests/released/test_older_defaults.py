"""Pictures and batches keep the seeds, the edge, the mask and the precision that they were stored with."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from record import FILES, QUICK
from support import hydit

from hydit import Pipeline, read_recipe
from hydit.cli import batch, make_parser
from hydit.pictures import read_settings
from hydit.pictures.metrics import psnr
from hydit.prompts import bare
from hydit.request.settings import ShortCuts

FIRST = FILES / "batch"
SECOND = FILES / "7ead8dc"
THIRD = FILES / "d240530"


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    Path("ckpts/t2i/lora").mkdir(parents=True)
    shutil.copy(SECOND / "style.safetensors", "ckpts/t2i/lora")
    for path in (SECOND / "photo.png", SECOND / "mask.png", THIRD / "rows.csv"):
        shutil.copy(path, ".")


def record(folder="results"):
    return [json.loads(line) for line in Path(folder, "batch.jsonl").read_text().splitlines()]


def restated(source, **changes):
    """Return a copy of a stored picture, with some of its request changed."""
    settings = json.loads(Image.open(source).info["hydit"])
    settings["request"] |= changes.pop("request", {})
    info = PngInfo()
    info.add_itxt("hydit", json.dumps(settings | changes))
    Image.open(source).save("restated.png", pnginfo=info)
    return "restated.png"


@pytest.mark.parametrize(
    ("picture", "flags"),
    [
        (THIRD / "lora.png", ()),
        (THIRD / "outpainted.png", ("--image", "photo.png")),
        (SECOND / "inpainted.png", ("--image", "photo.png", "--mask", "mask.png")),
    ],
    ids=["digests of format 2", "an edge by the canvas", "a dark and blurred mask"],
)
def test_a_picture_is_made_again_and_so_is_its_copy(picture, flags):
    assert hydit("sample", "--device", "cpu", "--from", picture, *flags, "--output", "again.png") == 0
    assert hydit("sample", "--device", "cpu", "--from", "again.png", "--output", "third.png") == 0
    assert psnr(Image.open("third.png"), Image.open(picture)) > 55


def test_a_prompt_that_its_escapes_take_past_the_limit():
    prompt = "(a:2)" * 4000
    recipe = read_recipe(restated(next(FIRST.glob("*.png")), request={"prompt": prompt}))
    assert bare(recipe.request.prompt) == prompt


def test_an_enlarged_edit_that_lost_its_pictures_is_not_passed_off_as_the_same(capsys):
    picture = restated(THIRD / "lora.png", request={"hires": 2}, pictures_used={"edit": {"count": 1}})
    assert hydit("sample", "--device", "cpu", "--from", picture, "--edit", "photo.png") == 2
    assert "which left out the pictures. Give --hires" in capsys.readouterr().err


@pytest.mark.parametrize("lost", ["nothing", "*.png", "*.jsonl"])
def test_a_batch_keeps_its_seeds_and_its_edge(lost, capsys):
    shutil.copytree(THIRD / "batch", "results")
    for path in Path("results").glob(lost):
        path.unlink()
    assert hydit("batch", "rows.csv", *QUICK) == 0
    assert f"{2 * (lost == '*.png')} made" in capsys.readouterr().out
    for stored in (THIRD / "batch").glob("*.png"):
        assert psnr(Image.open(f"results/{stored.name}"), Image.open(stored)) > 55
    Path("rows.csv").write_text("prompt\na red star\na green circle\n")
    assert hydit("batch", "rows.csv", *QUICK) == 0
    assert [entry["settings"]["request"]["seed"] for entry in record()] == [42, 42]


def test_a_batch_of_plain_text_stays_so_once_its_pictures_are_gone():
    Path("results").mkdir()
    shutil.copy(FIRST / "batch.jsonl", "results")
    Path("prompts.txt").write_text("a red star on a white background\na star <lora:style:1>\n")
    for _ in range(2):
        assert hydit("batch", "prompts.txt", *QUICK) == 0
        requests = [read_settings(path)["request"] for path in Path("results").glob("*.png")]
        assert [request["loras"] for request in requests] == [[], []]
        for path in Path("results").glob("*.png"):
            path.unlink()


def test_a_batch_that_turbo_began_in_fp8_goes_on_in_it():
    Path("results").mkdir()
    Path("results/batch.jsonl").write_text((THIRD / "turbo.jsonl").read_text().replace('"fp32"', '"fp8"'))
    options = make_parser().parse_args(["batch", "rows.csv", *QUICK, "--preset", "turbo"])
    assert {row.key for row in batch._prompt_rows(options)} == {entry["key"] for entry in record()}
    assert options.precision == "fp8"


def test_a_batch_that_turbo_began_keeps_what_turbo_skipped_then():
    Path("results").mkdir()
    shutil.copy(THIRD / "turbo.jsonl", "results/batch.jsonl")
    Path("rows.csv").write_text("prompt,steps,guidance_interval\na red star,,\nlong,40,\nown,,1 999\n")
    skipped = {}
    for folder in ("results", "new"):
        assert hydit("batch", "rows.csv", *QUICK, "--preset", "turbo", "--results-dir", folder) == 0
        requests = [entry["settings"]["request"] for entry in record(folder)]
        skipped[folder] = {one["prompt"]: [one[name] for name in ShortCuts._fields] for one in requests}
    unchanged = {"long": [1, [200, 1000], 20]}
    assert skipped["results"] == {"a red star": [3, [200, 900], None], "own": [3, [1, 999], None], **unchanged}
    assert skipped["new"] == {"a red star": [2, [200, 1000], None], "own": [2, [1, 999], None], **unchanged}


def test_a_calibration_and_a_tuned_preset_still_know_their_weights(caplog):
    Path("ckpts/presets").mkdir()
    shutil.copy(THIRD / "tuned.json", "ckpts/presets")
    settings = {"preset": "tuned", "precision": "int8", "scales": THIRD / "scales.safetensors"}
    (picture,) = Pipeline(demo=True, device="cpu", **settings)("a red star", steps=2).pictures
    assert picture.settings["precision"] == "int8"
    assert "tuned on other weights" not in caplog.text
