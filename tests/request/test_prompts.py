"""Weights and LoRA tags in prompts, and pictures and batches from when both were text."""

import json
import random
from pathlib import Path

import pytest
import torch
from adapter_files import save_lora
from PIL import Image
from support import QUICK, hydit, post

from hydit import InputError, Lora, Request
from hydit.pictures import read_settings
from hydit.pictures.png import Picture
from hydit.prompts import as_text, bare, spans, take_lora_tags, token_weights


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a (red:1.4) fox", [("a ", 1), ("red", 1.4), (" fox", 1)]),
        ("(a (red: .5 ) fox:2)", [("a ", 2), ("red", 0.5), (" fox", 2)]),
        ("(fox (animal):-1)", [("fox (animal)", -1)]),
        ("(plain) [too] :) ((open", [("(plain) [too] :) ((open", 1)]),
        ("wide (16:9) at (5:30), (1girl:2)", [("wide (16:9) at (5:30), ", 1), ("1girl", 2)]),
        (r"\(red:1.4) C:\dir \\(红:2)", [("(red:1.4) C:\\dir \\", 1), ("红", 2)]),
    ],
)
def test_weights(prompt, expected):
    assert spans(prompt) == expected


def test_any_text_can_be_escaped():
    draw = random.Random(0)
    pieces = ["(", ")", "\\", ":", "1.5", "99", "a", " ", "<lora:", "<", ">", "b:2"]
    for _ in range(3000):
        text = "".join(draw.choices(pieces, k=draw.randrange(12)))
        assert take_lora_tags(as_text(text)) == (as_text(text), [])
        assert spans(as_text(text)) == ([(text, 1)] if text else [])
    assert as_text("a (plain) one") == "a (plain) one"


def test_a_tag_becomes_a_lora_and_takes_the_place_of_its_namesake():
    request = Request("<lora:ink:0.8> a fox <LORA:oil>, snow", loras=["styles/ink.safetensors", "pen:2"])
    assert (request.prompt, request.loras) == ("a fox , snow", (Lora("pen", 2), Lora("ink", 0.8), Lora("oil", 1)))
    assert not take_lora_tags(Request("<lora:b<lora:a>:1>").prompt)[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "(red:40)"}, "the weight 40, and the limit is 10"),
        ({"prompt": "<lora:../ink:1>"}, "a path within a folder of LoRAs"),
        ({"prompt": "<lora:ink:strong>"}, "write <lora:NAME:STRENGTH>"),
        ({"prompt": "", "negative": "<lora:ink:1>"}, "move it to the prompt"),
    ],
)
def test_what_cannot_be_read_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        Request(**fields)


def test_a_weight_moves_its_own_tokens_alone_as_in_comfyui(demo):
    encoders = demo.model.conditioner.encoders
    prompt = "a (red:1.4) circle on a (blue background:0.5)"
    weights = token_weights(prompt, encoders._bert_ids, 10)
    assert weights == [1, 1, 1.4, 1, 1, 1, 0.5, 0.5, 1, 1]
    weighted, plain, empty = (encoders(text) for text in (prompt, bare(prompt), ""))
    expected = empty.bert[0, :10] + torch.tensor(weights)[:, None] * (plain.bert - empty.bert)[0, :10]
    assert torch.allclose(weighted.bert[0, :10], expected, atol=1e-5)
    assert 0 < (weighted.t5 != plain.t5).any(-1).sum() < plain.t5_mask.sum()
    assert torch.equal(demo("a (red:1) circle", **QUICK).latents, demo("a red circle", **QUICK).latents)


def test_a_family_that_cannot_weight_words_gets_them_bare_and_says_so(z_pipeline, caplog):
    assert torch.equal(z_pipeline("a (red:1.4) fox", **QUICK).latents, z_pipeline("a red fox", **QUICK).latents)
    assert caplog.text.count("Z-Image cannot weight words") == 1


def test_on_a_server_a_tag_takes_only_the_names_on_offer(start_site, demo):
    site = start_site(language=None)
    save_lora(Path("private"), demo.config.checkpoint.arch)
    assert "there is no LoRA named 'private'" in post(site.url, prompt="a <lora:private:1>").json()["error"]["message"]
    assert post(site.url, prompt="a <lora:one:0.5>").status_code == 200
    assert read_settings(site.results / "0.png")["request"]["loras"] == [["one", 0.5]]


OLD = "a (red:1.4) circle <lora:gone:1>"
FLAGS = ("--demo", "--device", "cpu", "--steps", 2)


def make_old(path):
    """Store a picture as a hydit did that took its prompt as text."""
    settings = read_settings(path)
    del settings["prompt_syntax"]
    settings["request"]["prompt"] = bare(settings["request"]["prompt"])
    Picture(Image.open(path).copy(), settings).write(path)
    return settings


def test_an_older_picture_draws_the_same(demo):
    path = demo(as_text(OLD), **QUICK).pictures[0].save(".")
    assert make_old(path)["request"]["prompt"] == OLD
    assert hydit("sample", "--from", path, "--device", "cpu") == 0
    again = demo.generate(Request(**read_settings(path)["request"])).pictures[0].image
    assert Image.open("results/0.png").tobytes() == again.tobytes() == Image.open(path).tobytes()


def test_an_older_batch_goes_on_as_it_began_and_another_file_does_not(capsys):
    Path("prompts.txt").write_text("a blue star\n")
    assert hydit("batch", "prompts.txt", *FLAGS, "--seed", 42) == 0
    record = Path("results/batch.jsonl")
    entry = json.loads(record.read_text())
    record.write_text(json.dumps(entry | {"settings": make_old(Path("results", entry["file"]))}) + "\n")

    Path("prompts.txt").write_text(f"a blue star\n{OLD}\n")
    for expected in ("1 made, 1 done earlier", "0 made, 2 done earlier"):
        assert hydit("batch", "prompts.txt", *FLAGS) == 0
        assert expected in capsys.readouterr().out
    assert read_settings(max(Path("results").glob("*.png")))["request"]["prompt"] == as_text(OLD)

    Path("other.txt").write_text(f"a green {OLD}\n")
    assert hydit("batch", "other.txt", *FLAGS) == 2
    assert "there is no LoRA at gone" in capsys.readouterr().err


def test_long_runs_and_deep_brackets_are_read_in_one_pass():
    """Each would take hours if its time grew with the square of its length."""
    digits = "(a:" + "1" * 1_000_000 + "x)"
    assert spans(digits) == [(digits, 1.0)]
    assert spans("(" * 100_000 + "a:2)" + ":3)" * 99_999) == [("a", 2.0)]
    with pytest.raises(InputError, match="the number of LoRA tags is 17"):
        Request("<lora:a>" * 2000)
