"""The miniature FLUX.2 klein, and what its trained weights show of the flow families."""

from pathlib import Path

import pytest
import torch
from diffusers import Flux2KleinPipeline
from PIL import Image
from support import ROOT, hydit, pixels

from demo.captions import Scene
from demo.checker import read_scene
from demo.klein import flow, measure, text
from hydit import Pipeline, Request
from hydit.cli import make_parser
from hydit.cli.options import model_arguments
from hydit.models.locate import DEMO_ROOT, DEMOS
from hydit.pictures import read_settings
from hydit.pictures.metrics import psnr
from hydit.pictures.png import Picture

FOLDER = DEMOS["klein"]
PROMPT = "a red circle on a blue background"


@pytest.fixture(scope="module")
def klein():
    return Pipeline(demo="klein", device="cpu")


@pytest.fixture(scope="module")
def fast():
    return Pipeline(demo="klein", device="cpu", preset="fast")


def test_it_is_small_and_stock_diffusers_draws_the_same(klein):
    assert sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file()) <= 12e6
    stock = Flux2KleinPipeline.from_pretrained(FOLDER, dtype=torch.float32)
    settings = {"height": 256, "width": 256, "num_inference_steps": 4, "guidance_scale": 2}
    (expected,) = stock(prompt=PROMPT, generator=torch.Generator().manual_seed(3), **settings).images
    assert abs(pixels(klein(PROMPT, steps=4, seed=3).pictures[0].image) - pixels(expected)).max() <= 2


def test_held_out_pictures_and_edits_are_right(klein):
    cases = measure.drawings(2) + measure.edits(4)[1:3]
    assert list(map(read_scene, measure.draw(klein, cases, steps=10))) == [case.expected for case in cases]


def test_the_pages_example_edit_from_the_command_line(capsys):
    photo = ROOT / "hydit/web/red_circle.png"
    flags = ("--device", "cpu", "--infer-steps", 6, "--edit", photo, "--prompt", "make the circle green")
    assert hydit("sample", "--demo", "klein", *flags) == 0
    assert "does not know" not in capsys.readouterr().err
    assert read_scene(Image.open("results/0.png")) == read_scene(Image.open(photo))._replace(colour=1)


@pytest.mark.parametrize(
    ("words", "root"),
    [
        ("--demo prompts.txt", DEMO_ROOT),
        ("prompts.txt --demo", DEMO_ROOT),
        ("--demo --device cpu prompts.txt", DEMO_ROOT),
        ("--demo klein prompts.txt", FOLDER),
    ],
)
def test_a_bare_flag_is_hunyuandits_and_takes_no_word_from_the_command(words, root):
    options = make_parser().parse_args(["batch", *words.split()])
    assert (options.file, model_arguments(options)["model_root"]) == (Path("prompts.txt"), root)


@pytest.mark.slow
def test_fast_runs_half_of_40_steps_and_stays_near(klein, fast):
    (case,) = measure.drawings(1)
    (exact,) = klein(**case.request, steps=40).pictures
    (skipped,) = fast(**case.request, steps=40).pictures
    assert skipped.settings["request"]["evaluations"] == 21
    assert psnr(skipped.image, exact.image) >= 35
    assert read_scene(skipped.image) == case.expected


def test_fewer_steps_a_noisy_sampler_and_a_distilled_model_skip_nothing(fast, z_root):
    assert fast.resolve(Request(PROMPT, steps=50)).evaluations == 26
    assert fast.resolve(Request(PROMPT, steps=39)).evaluations is None
    assert fast.resolve(Request(PROMPT, steps=50, sampler="euler_a")).evaluations is None
    assert Pipeline(z_root, device="cpu", preset="fast").resolve(Request(PROMPT, steps=50)).evaluations is None


def test_a_picture_from_when_fast_skipped_nothing_is_drawn_again_whole(klein):
    (exact,) = klein(PROMPT, steps=40, guidance=1).pictures
    older = Picture(exact.image, exact.settings | {"preset": "fast"}).save("older")
    assert hydit("sample", "--device", "cpu", "--from", older, "--output", "again.png") == 0
    assert read_settings("again.png")["preset"] == "fast"
    assert (pixels(Image.open("again.png")) == pixels(exact.image)).all()


def test_the_training_loss_pairs_an_edit_with_its_instruction_and_never_waits_for_the_device():
    captions = list(dict.fromkeys(text.every_caption()))
    scenes = torch.tensor([[Scene(0, 0, 2, 1, 1), Scene(0, 1, 2, 1, 1), Scene(0, 0, 3, 1, 1)]])
    pictures = flow.Pictures(scenes, torch.rand(1, 3, 256, 12))
    states = torch.zeros(len(captions), text.PROMPT_LENGTH + text.SAMPLED_PADDING, 96, device="meta")
    loss = flow.FlowLoss(flow.new_dit(torch.device("meta")), pictures, captions, states)
    assert loss.drawing(2, 256).shape == loss.editing(2, 64).shape == ()  # A meta tensor has no value to wait for.
    _, instructions = flow._caption_rows(scenes, captions)
    assert {captions[row].text.lower().rstrip(".。") for row in instructions[0, 1]} == {
        "make the circle green",
        "把圆形变成绿色",
    }
