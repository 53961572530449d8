"""Every front end takes every field of the table, and means the same by it."""

import json
from dataclasses import asdict
from pathlib import Path

import httpx
import pytest
from gradio_client import Client
from support import hydit

from hydit import Control, InputError, Reference, Request
from hydit.batch.rows import PromptRows
from hydit.cli import make_parser
from hydit.cli.request_flags import make_request
from hydit.pictures import read_settings
from hydit.request.fields import BY_COLUMN, FIELDS, RECORDED_FIELDS

# For each column: its text as a flag or a cell, and the value that it stands for.
EXAMPLES = {
    "negative": ("blue", "blue"),
    "image_size": ("256 272", (256, 272)),
    "infer_steps": ("2", 2),
    "cfg_scale": ("2.5", 2.5),
    "sampler": ("ddim", "ddim"),
    "seed": ("7", 7),
    "batch_size": ("2", 2),
    "size_cond": ("512 768", (512, 768)),
    "cache_interval": ("2", 2),
    "guidance_interval": ("100 900", (100, 900)),
    "evaluations": ("1", 1),
    "lora": ("one:0.5", ["one:0.5"]),
    "condition_image_path": ("c.png", Path("c.png")),
    "control_type": ("depth", "depth"),
    "control_weight": ("1,0.5", (1.0, 0.5)),
    "control_edges": ("given", "given"),
    "controlnet": ("c.pt", Path("c.pt")),
    "ref_image_path": ("r.png", Path("r.png")),
    "i_scale": ("0.5", 0.5),
    "ip_adapter": ("ip", Path("ip")),
    "image": ("i.png", Path("i.png")),
    "strength": ("0.3", 0.3),
    "mask": ("m.png", Path("m.png")),
    "fit": ("pad", "pad"),
    "edit": ("e.png", [Path("e.png")]),
    "soft_edge": ("4", 4),
    "outpaint": ("8 16", (8, 16)),
    "hires": ("1.25", 1.25),
    "hires_strength": ("0.5", 0.5),
    "levels": ("given", "given"),
    "background": ("opaque", "opaque"),
    "shift": ("2.5", 2.5),
    "spacing": ("beta", "beta"),
    "only_masked": ("false", False),
}
PLAIN = {field.name: EXAMPLES[field.column][1] for field in RECORDED_FIELDS if "prompt" not in field.name}
FOR_FLOWS = {"sampler": "unipc", "size_cond": (1024, 1024), "cache_interval": 1}
EXPECTED = Request(
    "a red star",
    **PLAIN,
    control=Control(Path("c.png"), "depth", weight=(1.0, 0.5), edges="given", model=Path("c.pt")),
    reference=Reference(Path("r.png"), 0.5, model=Path("ip")),
    image=Path("i.png"),
    strength=0.3,
    mask=Path("m.png"),
    fit="pad",
    edit=[Path("e.png")],
    soft_edge=4,
    levels="given",
    outpaint=(8, 16, 8, 16),
)


def from_flags(*words):
    return make_request(make_parser().parse_args(["sample", *words]), "a red star")


def test_the_examples_cover_the_table():
    assert {"prompt", *EXAMPLES} == BY_COLUMN.keys()
    assert [field.name for field in FIELDS if not field.flags] == ["original_prompt"]


def test_flags():
    words = [word for column, (text, _) in EXAMPLES.items() for word in (BY_COLUMN[column].flags[0], *text.split())]
    assert from_flags(*words[:-2]) == EXPECTED
    assert from_flags("--image", "i.png", "--mask", "m.png", "--only-masked").only_masked
    assert from_flags() == Request("a red star")


def test_flags_have_the_names_of_columns_too():
    request = from_flags("--steps", "3", "--width", "272", "--height", "256", "--negative-prompt", "blue")
    assert request == Request("a red star", steps=3, size=(256, 272), negative="blue")


@pytest.mark.parametrize("flags", ["--width 512", "--height 512 --width 512 --image-size 512"])
def test_a_size_in_part_or_twice_is_refused(flags, capsys):
    assert hydit("sample", "--demo", *flags.split()) == 2
    assert "give both height and width" in capsys.readouterr().err


def test_columns():
    cells = {column: text for column, (text, _) in EXAMPLES.items()}
    Path("p.jsonl").write_text(json.dumps({"prompt": "a red star", **cells}))
    (row,) = PromptRows(Path("p.jsonl"), {}, lambda request: None, None)
    assert json.dumps(asdict(row.request), default=str) == json.dumps(asdict(EXPECTED), default=str)


@pytest.mark.parametrize("is_flow", [False, True])
def test_both_apis_and_the_pictures_record(is_flow, start_site, z_root):
    site = start_site(device="cpu", root=z_root if is_flow else None)
    plain = PLAIN | (FOR_FLOWS if is_flow else {"shift": None, "spacing": "auto"})
    ours = {name: value for name, value in plain.items() if name not in ("size", "images")}
    body = {"prompt": "a red star", "size": "272x256", "n": 2, **ours}
    assert httpx.post(f"{site.url}/v1/images/generations", json=body, timeout=60).status_code == 200
    client = Client(site.url, analytics_enabled=False, verbose=False, download_files=False)
    client.predict(prompt="a red star", height=256, width=272, images=2, **ours, api_name="/generate")
    client.close()
    expected = json.loads(json.dumps(plain | {"images": 1, "loras": [["one", 0.5]]}))
    for name in ("0.png", "2.png"):
        assert read_settings(site.results / name)["request"] == {
            "prompt": "a red star",
            "original_prompt": None,
            **expected,
        }


@pytest.mark.parametrize("name", ["size", "size_cond", "guidance_interval"])
@pytest.mark.parametrize("value", [[512], [512, 512, 512], 512, "512x512"])
def test_a_pair_has_two_numbers(name, value):
    with pytest.raises(InputError, match=r"two whole numbers|a height and a width"):
        Request("", **{name: value})
