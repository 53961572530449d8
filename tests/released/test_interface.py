"""A program that was written against the released hydit keeps working."""

import json
import sys

import httpx
import pytest
from gradio_client import Client
from interface import describe_flags, describe_name
from record import BATCH_FLAGS, FILES, batch_keys, write_batch_inputs
from support import run


def released(name):
    return json.loads((FILES / name).read_text(encoding="utf-8"))


def test_every_flag_takes_what_it_took():
    now = describe_flags()
    for flag, description in released("flags.json").items():
        kind, count, *choices = description.replace("|", " ").split()
        kind_now, count_now, *choices_now = now[flag].replace("|", " ").split()
        if (count, count_now) == ("0", "?"):  # A switch may gain an optional value.
            continue
        assert (kind_now, count_now) == (kind, count), flag
        assert not choices_now or (choices and set(choices) <= set(choices_now)), flag


@pytest.mark.parametrize(("name", "parameters"), released("names.json").items(), ids=released("names.json"))
def test_every_public_name_takes_the_arguments_that_it_took(name, parameters):
    now = describe_name(name)
    if parameters is None:
        return
    # A parameter that was required may have gained a default.
    now = [parameter.split("=")[0] if parameter.split("=")[0] in parameters else parameter for parameter in now]
    positional = [parameter for parameter in parameters if not parameter.startswith("*")]
    assert now[: len(positional)] == positional
    assert set(parameters) <= set(now)
    assert all("=" in parameter for parameter in set(now) - set(parameters))


def test_a_bare_import_reaches_the_pictures_module():
    reply = run(sys.executable, "-c", "import hydit; print(hydit.pictures.read_settings.__name__, hydit.__version__)")
    assert reply.stdout.startswith("read_settings 0."), reply.stderr


def test_batch_keys_are_unchanged(demo):
    write_batch_inputs(demo.config.checkpoint.arch)
    assert {" ".join(flags): batch_keys(flags) for flags in BATCH_FLAGS} == released("batch-keys.json")


def test_every_route_takes_what_it_took(start_site):
    url = start_site(device="cpu").url
    ours = {"negative": "", "steps": 1, "guidance": 2, "sampler": "ddim", "seed": 3, "loras": ["one:0.5"]}
    choices = {"backend": "torch", "preset": "fast", "checkpoint": "demo_model"}
    openai = {"n": 1, "size": "272x256", "response_format": "url", "output_format": "png", "background": "auto"}
    ignored = {"stream": False, "model": "dall-e-3", "quality": "q", "style": "s", "moderation": "m", "user": "u"}
    body = {"prompt": "a red star"} | ours | choices | openai | ignored
    reply = httpx.post(f"{url}/v1/images/generations", json=body, timeout=60).json()
    assert reply.keys() >= {"created", "data", "output_format", "warnings"}
    assert reply["data"][0].keys() >= {"url", "seed", "seconds"}
    assert httpx.get(f"{url}/results/0.png").headers["content-type"] == "image/png"
    assert httpx.get(f"{url}/health").json().keys() >= {"status", "hydit", "model", "backend", "queue"}

    client = Client(url, analytics_enabled=False, verbose=False, download_files=False)
    by_position = ("a red star", "", 256, 272, 1, 2, "ddim", 3, 2)
    _, (first, _) = client.predict(*by_position, loras=["one:0.5"], **choices, api_name="/generate")
    parameters = client.view_api(return_format="dict")["named_endpoints"]["/generate"]["parameters"]
    client.close()
    assert first["request"].items() >= (ours | {"size": [256, 272], "loras": [["one", 0.5]]}).items()
    assert first["preset"] == "fast"
    names = ["prompt", "negative", "height", "width", "steps", "guidance", "sampler", "seed", "images"]
    assert [parameter["parameter_name"] for parameter in parameters[:9]] == names
