"""The demo model, its checker and its training script."""

import random
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import CPU, ROOT, hydit, run

from demo.captions import VOCABULARY, Scene, chinese, combinations, english, training_scenes
from demo.checker import read_scene
from demo.parts import caption_table
from demo.scenes import PALETTE, Painter
from hydit.catalog.configs import Card
from hydit.models.locate import DEMO_ROOT


def painted(scene):
    planes = Painter(CPU)(torch.tensor([scene]), 256, 256)[0]
    return Image.fromarray((planes * 127.5 + 127.5).round().byte().permute(1, 2, 0).numpy())


def test_it_is_small_and_whole(demo):
    assert sum(path.stat().st_size for path in DEMO_ROOT.rglob("*") if path.is_file()) <= 4e6
    assert demo.config.checkpoint.arch.depth >= 8
    assert demo.config.checkpoint.arch.version == "v1.2"


def test_held_out_scenes_are_never_trained_on():
    held_out = {scene[:3] for scene in combinations(held_out=True)}
    assert len(held_out) == 32
    assert held_out.isdisjoint(scene[:3] for scene in training_scenes())
    assert (english(Scene(0, 0, 2)), chinese(Scene(0, 0, 2))) == (
        "a red circle on a blue background",
        "蓝色背景上的红色圆形",
    )


def test_the_checker_reads_true_scenes_and_tells_them_apart():
    torch.manual_seed(0)
    for scene in random.Random(0).sample(training_scenes(), 40):
        assert read_scene(painted(scene)) == Scene(*scene[:3])


def test_the_checker_fails_wrong_pictures():
    def drawn(draw):
        image = Image.new("RGB", (256, 256), PALETTE[2])
        draw(ImageDraw.Draw(image))
        return image

    red = PALETTE[0]
    circle = (60, 60, 190, 190)
    assert read_scene(drawn(lambda page: page.ellipse(circle, red))) == Scene(0, 0, 2)
    wrong = {
        "empty": drawn(lambda page: None),
        "bar": drawn(lambda page: page.rectangle((20, 100, 230, 160), red)),
        "ring": drawn(lambda page: page.ellipse(circle, outline=red, width=20)),
        "two shapes": drawn(lambda page: [page.ellipse((x, 90, x + 80, 170), red) for x in (20, 150)]),
        "two colours": drawn(lambda page: (page.ellipse(circle, red), page.pieslice(circle, 0, 180, PALETTE[1]))),
        "upside down": drawn(lambda page: page.polygon([(50, 60), (206, 60), (128, 195)], red)),
        "pink": drawn(lambda page: page.ellipse(circle, (240, 130, 170))),
        "noise": Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256, 3), dtype=np.uint8)),
    }
    assert [name for name, image in wrong.items() if read_scene(image)] == []


@pytest.mark.parametrize("caption", [english, chinese])
@pytest.mark.slow
def test_held_out_prompts_through_the_script(caption):
    scenes = combinations(held_out=True)[caption is chinese :: 8]
    first = run(sys.executable, ROOT / "sample_t2i.py", "--demo", "--device", "cpu", "--prompt", caption(scenes[0]))
    assert first.returncode == 0, first.stderr
    assert "only draws shapes" in first.stderr
    assert "warning" not in first.stderr
    for scene in scenes[1:]:
        assert hydit("sample", "--demo", "--device", "cpu", "--prompt", caption(scene)) == 0
    assert [read_scene(Image.open(f"results/{index}.png")) for index in range(4)] == scenes


def test_places_and_other_sizes(demo):
    image = demo("a small white square on the left on a black background", size=(256, 384)).pictures[0].image
    assert read_scene(image) == Scene(1, 7, 6)
    assert np.nonzero(np.asarray(image.convert("L")) > 128)[1].mean() < 384 / 3


def test_a_prompt_outside_the_vocabulary_gets_a_note(demo, caplog):
    demo("A red Cat, 小猫", steps=1)
    assert "It does not know cat, 猫." in caplog.text
    assert all(word in caplog.text for words in VOCABULARY.values() for word in words)
    assert not any(map(Card.read(DEMO_ROOT).vocabulary_note, caption_table()[1][::50]))


def test_the_trainer_learns():
    from demo.optimise import Trainer

    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 32)
    x = torch.randn(64, 16)
    target = torch.nn.Linear(16, 32).requires_grad_(False)

    def loss():
        return (layer(x) - target(x)).square().mean()

    before = loss().item()
    Trainer(list(layer.parameters()), [loss], rate=2e-2).run("test", seconds=1.5)
    assert loss().item() < before / 20
