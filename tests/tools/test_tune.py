"""hydit tune, and the presets that it saves."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from PIL import Image
from support import PROMPT, QUICK_FLAGS, hydit

from hydit import Pipeline, Request
from hydit.families.hunyuandit import DEFAULTS
from hydit.pictures import read_settings
from hydit.pictures.metrics import psnr
from hydit.request.settings import Preset, Skipping, read_preset, save_preset

PICTURE = ("--demo", "--device", "cpu", "--prompt", PROMPT, "--steps", 20, "--sampler", "ddim")
HALF = Preset(skipping=Skipping(0.5, 10))


@pytest.mark.slow
def test_the_saved_preset_gives_the_error_that_was_measured(capsys):
    assert hydit("tune", *PICTURE, "--min-psnr", 20, "--name", "mine") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines[1:5]] == ["all", "14", "10", "10"]
    assert hydit("sample", *PICTURE) == 0
    assert hydit("sample", *PICTURE, "--preset", "mine") == 0
    measured = json.loads(Path("ckpts/presets/mine.json").read_text())["measured"]
    assert psnr(Image.open("results/0.png"), Image.open("results/1.png")) == pytest.approx(measured["median_psnr"])
    assert measured["median_psnr"] >= 20
    assert read_settings("results/1.png")["request"]["evaluations"] < 20


@pytest.mark.slow
def test_a_precisions_walk_ends_at_its_first_failure(tiny_root, capsys):
    picture = ("--model-root", tiny_root, *PICTURE[1:], "--image-size", 256, "--cfg-scale", 1)
    assert hydit("tune", *picture, "--steps", 12, "--min-psnr", 150, "--try-precisions", "bf16") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[1:4]] == [["fp32", "all"], ["fp32", "10"], ["bf16", "all"]]
    assert replace(read_preset("tuned"), dit_digest=None) == Preset(precision="fp32")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--name turbo", "not exact, fast, turbo"),
        ("--name ../up", "letters, digits"),
        ("--evaluations 5", "--evaluations would change"),
        ("--min-psnr nan", "from 0.0 to 200.0"),
    ],
)
def test_bad_flags(flags, message, capsys):
    assert hydit("tune", "--demo", "--min-psnr", 30, *flags.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "evaluations"),
    [
        ({"steps": 50}, 25),
        ({"steps": 14}, 10),
        ({"steps": 10}, None),
        ({"steps": 50, "evaluations": 50}, 50),
        ({"steps": 50, "image": Image.new("RGB", (256, 256)), "strength": 0.6}, 15),
    ],
)
def test_a_preset_keeps_a_floor_on_evaluations(options, evaluations):
    assert Request("", **options).resolve(DEFAULTS, HALF).evaluations == evaluations


def test_a_preset_from_other_weights_gets_a_warning(caplog):
    save_preset("mine", replace(HALF, dit_digest="0"), {})
    Pipeline(demo=True, device="cpu", preset="mine")(PROMPT, steps=1)
    assert "tuned on other weights" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [({"cache_interval": "half"}, "is not a preset"), ({"precision": "fp4"}, "choose one of"), ({"x": 1}, "'x'")],
)
def test_a_damaged_preset_is_named(change, message, capsys):
    path = save_preset("mine", HALF, {})
    path.write_text(json.dumps({"format": 1, "preset": asdict(HALF) | change}))
    assert hydit("sample", "--demo", "--preset", "mine") == 2
    assert message in capsys.readouterr().err


def test_a_batch_is_made_again_when_its_preset_is_saved_anew(tiny_root, capsys):
    Path("p.txt").write_text("a\n")
    for share in (1.0, 0.5):
        save_preset("mine", Preset(skipping=Skipping(share, 1)), {})
        assert hydit("batch", "p.txt", "--model-root", tiny_root, *QUICK_FLAGS, "--preset", "mine") == 0
        assert "1 made" in capsys.readouterr().out
