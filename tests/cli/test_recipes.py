"""Pictures that carry their recipe: --from, --output, --sweep, --server and hydit info."""

import json
from pathlib import Path

import pytest
from adapter_files import photo, save_controlnet, save_lora
from PIL import Image
from record import FILES
from sd_parsers import ParserManager
from support import PROMPT, QUICK_FLAGS, hydit, pixels

from hydit import Pipeline, read_recipe
from hydit.pictures import read_settings
from hydit.pictures.metrics import psnr
from hydit.pictures.png import Picture
from hydit.server.customers import Credentials

DEMO = ("sample", "--demo", "--device", "cpu", "--steps", 2)
AGAIN = ("sample", "--device", "cpu", "--from")


def same(first, second):
    return Image.open(first).tobytes() == Image.open(second).tobytes()


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.webp"])
def test_each_format_gives_the_picture_again_and_other_tools_read_it(name, demo, capsys):
    save_lora(Path("ckpts/t2i/lora/style"), demo.config.checkpoint.arch)
    prompt = '红色的星形 <b> & "more"'
    flags = ("--prompt", prompt, "--negative", "blue, 绿色", "--seed", 9, "--sampler", "dpmms_karras", "--width", 272)
    flags += ("--height", 256, "--beta-end", 0.03, "--lora", "style:0.5", "--preset", "fast", "--cache-interval", 2)
    assert hydit(*DEMO, *flags) == hydit(*DEMO, *flags, "--output", f"out/{name}") == 0
    assert psnr(Image.open(f"out/{name}"), Image.open("results/0.png")) > 30
    capsys.readouterr()
    assert hydit(*AGAIN, f"out/{name}") == 0
    assert "Not restored" not in capsys.readouterr().err
    assert same("results/0.png", "results/1.png")
    assert read_settings("results/1.png") == read_settings(f"out/{name}")

    parsed = ParserManager().parse(f"out/{name}")
    (sampler,) = parsed.samplers
    assert (parsed.full_prompt, parsed.full_negative_prompt) == (f"{prompt} <lora:style:0.5>", "blue, 绿色")
    assert (sampler.name, sampler.model.name, parsed.metadata["Size"]) == ("DPM++ 2M Karras", "demo_model", "272x256")
    assert sampler.parameters == {"seed": "9", "steps": "2", "cfg_scale": "2"}


def test_flags_override_and_what_cannot_be_restored_is_named(demo, capsys):
    lora = save_lora(Path("elsewhere/style"), demo.config.checkpoint.arch)
    save_controlnet(Path("ckpts/t2i/controlnet/pytorch_model_canny_distill.pt"), demo.config.checkpoint.arch)
    photo().save("photo.png")
    pictures = ("--image", "photo.png", "--condition-image-path", "photo.png")
    use = ("--strength", 0.9, "--control-weight", 0.4, "--control-edges", "given")
    assert hydit(*DEMO, "--preset", "turbo", "--lora", lora, *pictures, *use) == 0
    assert hydit(*AGAIN, "results/0.png", "--lora", lora, *pictures) == 0
    assert same("results/0.png", "results/1.png")
    assert "Not restored" not in capsys.readouterr().err

    assert hydit(*AGAIN, "results/0.png", "--seed", 1, "--preset", "exact") == 0
    assert read_settings("results/2.png")["contents"] == read_settings("results/0.png")["contents"]
    request = read_settings("results/2.png")["request"]
    assert (request["seed"], request["steps"], request["cache_interval"]) == (1, 2, 1)

    elsewhere = read_settings("results/2.png") | {"backend": "trt", "precision": "fp8", "device": "NVIDIA H200"}
    Picture(photo(), elsewhere).write("gpu.png")
    assert hydit(*AGAIN, "gpu.png") == 2
    assert "the precision fp8. Give --precision" in capsys.readouterr().err
    assert hydit(*AGAIN, "gpu.png", "--precision", "fp32") == 0
    assert "will differ a little: the backend trt." in capsys.readouterr().err


def test_python_and_a_picture_of_the_first_release(demo):
    path = demo(PROMPT, steps=2, seed=4).pictures[0].save("results")
    recipe = read_recipe(path)
    assert demo.differences(recipe) == []
    assert demo.generate(recipe.request).pictures[0].image.tobytes() == Image.open(path).tobytes()
    other = Pipeline(demo=True, device="cpu", schedule={"beta_end": 0.03})
    assert list(map(str, other.differences(recipe))) == ["the noise schedule beta_end 0.018"]
    (released,) = (FILES / "batch").glob("*.png")
    assert read_recipe(released).request.prompt == read_settings(released)["request"]["prompt"]


def test_info(demo, capsys):
    path = demo("a \x1b[2J star", steps=1, seed=4).pictures[0].save("results")
    assert hydit("info", path) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if len(line.split()) > 1)
    assert (lines["prompt"], lines["seed"], lines["model"]) == ("a \\x1b[2J star", "4", "demo_model")
    assert hydit("info", path, "--json") == 0
    assert json.loads(capsys.readouterr().out) == read_settings(path)


def test_a_sweep_makes_each_combination_and_a_sheet(demo, capsys):
    lora = save_lora(Path("style"), demo.config.checkpoint.arch)
    sweeps = ("--sweep", "lora-strength=0,1", "--sweep", 'prompt="a star, red",红色', "--sweep", "guidance=1,2,4")
    assert hydit(*DEMO, "--steps", 1, "--seed", -1, "--lora", lora, *sweeps) == 0
    requests = [read_settings(f"results/{number}.png")["request"] for number in range(12)]
    made = [(one["loras"][0][1], one["prompt"], one["guidance"]) for one in requests]
    assert made == [(s, p, g) for s in (0, 1) for p in ("a star, red", "红色") for g in (1, 2, 4)]
    assert len({one["seed"] for one in requests}) == 1
    assert "prompt #2 is 红色" in capsys.readouterr().err
    sheet = pixels(Image.open("results/sweep-0.png"))
    assert (sheet[-262:-6, -262:-6] == pixels(Image.open("results/11.png"))).all()
    assert sheet[:24].min() < 100 and sheet[:, :60].min() < 100


def test_several_pictures_with_one_name(tiny_root):
    assert hydit("sample", "--model-root", tiny_root, *QUICK_FLAGS, "--batch-size", 2, "--output", "cat.png") == 0
    assert [read_settings(name)["request"]["seed"] for name in ("cat.png", "cat-2.png")] == [42, 43]
    assert not Path("results").exists()


def test_through_a_server(start_site, demo, monkeypatch, capsys):
    site = start_site(None, Credentials("me", "密码"))
    photo().save("photo.png")
    flags = (
        "sample",
        "--server",
        site.url,
        "--results-dir",
        "mine",
        "--prompt",
        "a cat",
        "--steps",
        2,
        "--lora",
        "one",
    )
    assert hydit(*flags) == 2
    assert "set HYDIT_AUTH" in capsys.readouterr().err
    monkeypatch.setenv("HYDIT_AUTH", "me:密码")
    assert hydit(*flags, "--image", "photo.png", "--sweep", "size=256x272,272x256") == 0
    assert "It does not know cat" in capsys.readouterr().err
    expected = demo("a cat", steps=2, loras=["one"], image="photo.png", size=(272, 256)).pictures[0].image
    assert Image.open("mine/1.png").tobytes() == expected.tobytes()
    assert (
        hydit("sample", "--server", site.url, "--from", "mine/1.png", "--image", "photo.png", "--output", "a.png") == 0
    )
    assert same("a.png", "mine/1.png")
    assert hydit(*flags, "--lora", "none-such") == 2
    assert "this server has one, two" in capsys.readouterr().err
    site.stop()
    assert hydit(*flags) == 1
    assert "no hydit answers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--from none.png", "there is no picture"),
        ("--from plain.png", "not a picture with hydit's settings"),
        ("--from odd.png", "are damaged"),
        ("--output a.gif", "end the name with"),
        ("--output a.jpg --prompt " + "猫" * 20_000, "use PNG or WebP"),
        ("--sweep guidance", "has no values"),
        ("--sweep colour=1,2", "the name of a picture's flag"),
        ("--sweep seed=1,x", "give a whole number"),
        ("--sweep steps=1,0", "from 1 to 500"),
        ("--sweep seed=1 --sweep seed=2", "twice"),
        ("--sweep lora-strength=1", "give --lora"),
        ("--sweep width=256", "needs the other"),
        ("--sweep seed=" + "1," * 400 + "1", "the limit is 400"),
        ("--server 127.0.0.1:9", "--demo cannot go with --server"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_bad_input(flags, message, capsys):
    photo().save("plain.png")
    Picture(photo(), {"request": 1}).write("odd.png")
    assert hydit(*DEMO, *flags.split()) == 2
    assert message in capsys.readouterr().err
