"""A server that many use: turns, caps, links, other servers' names, other sites, and flags from a file."""

import re
import socket
import time
from pathlib import Path

import httpx
import pytest
from adapter_files import photo
from support import PROMPT, hold, hydit, post

from hydit import Request
from hydit.cli import make_parser
from hydit.cli.app import with_file
from hydit.pictures import read_settings
from hydit.server.access import address
from hydit.server.caps import Caps
from hydit.server.customers import Credentials
from hydit.server.runner import answering_meanwhile
from hydit.server.service import GenerationRequest


def test_a_short_request_waits_for_one_batch_of_a_long_one(make_service):
    service = make_service()
    release = hold(service)
    seeds = []
    generate = service.workers.pipeline.generate
    service.workers.pipeline.generate = lambda request, *rest: seeds.append(request.seed) or generate(request, *rest)
    long, short = (
        service.submit(*(GenerationRequest(Request(f"{PROMPT} word{seed}", steps=1, seed=seed)) for seed in own))
        for own in ((1, 2, 3), (9,))
    )
    release.set()
    assert [made.settings["request"]["seed"] for made in long.result() + short.result()] == [1, 2, 3, 9]
    assert seeds == [1, 9, 2, 3]


def test_caps(start_site):
    site = start_site(language=None, options={"caps": Caps(steps=2, side=384, images=2)})
    for body, limit in (({"steps": 3}, 2), ({"n": 3}, 2), ({"size": "256x400"}, 384), ({"hires": 2}, 384)):
        reply = post(site.url, **body)
        assert (reply.status_code, f"the limit is {limit}; ask this server" in reply.text) == (400, True)
    photo(256, 400).save("wide.png")
    files = {"image": Path("wide.png").read_bytes()}
    assert httpx.post(f"{site.url}/v1/images/edits", data={"prompt": PROMPT}, files=files).status_code == 400
    assert post(site.url, steps=None, n=2, size="384x384").status_code == 200
    assert read_settings(site.results / "0.png")["request"]["steps"] == 2


def test_a_link_needs_no_password_for_one_picture_and_one_hour(start_site, monkeypatch):
    site = start_site(language=None, credentials=Credentials("me", "secret"))

    def link():
        body = {"prompt": PROMPT, "model": "dall-e-3", "steps": 1}
        reply = httpx.post(f"{site.url}/v1/images/generations", json=body, auth=("me", "secret"), timeout=60)
        assert reply.json()["data"][0]["b64_json"]
        return reply.json()["data"][0]["url"]

    first, second = link(), link()
    assert httpx.get(first).content == (site.results / "0.png").read_bytes()
    others = (first.partition("?")[0], first.replace("0.png", "1.png"), first.replace("expires=", "expires=1"))
    assert {httpx.get(url).status_code for url in (*others, first.replace("results/0.png", "health"))} == {401}
    (site.results / "1.png").unlink()
    assert (httpx.get(link()).status_code, httpx.get(second).status_code) == (200, 401)
    later = time.time() + 3601
    monkeypatch.setattr("hydit.server.access.time.time", lambda: later)
    assert httpx.get(first).status_code == 401


def test_a_dall_e_client_gets_a_url_from_a_server_that_saves_nothing(start_site):
    (entry,) = post(start_site(language=None, results=None).url, model="dall-e-2").json()["data"]
    assert entry["url"] == f"data:image/png;base64,{entry['b64_json']}"


def test_other_servers_names_the_callers_id_and_the_log(start_site, caplog):
    site = start_site(language=None)
    theirs = {"negative_prompt": "7", "num_inference_steps": 2, "guidance_scale": 1, "true_cfg_scale": 3}
    body = {"prompt": PROMPT, "width": 272, "height": 256, **theirs}
    with caplog.at_level("INFO", "hydit"):
        url = f"{site.url}/v1/images/generations"
        assert httpx.post(url, json=body, headers={"X-Request-ID": "job-7"}).headers["x-request-id"] == "job-7"
        reply = httpx.post(url, data=body, files={"user": (None, "u")}, headers={"X-Request-ID": "a status=200"})
    assert reply.headers["x-request-id"].startswith("req_")
    assert re.search(r"id=job-7 .* model=demo_model size=272x256 steps=2 pictures=1 ", caplog.text)
    for name in ("0.png", "1.png"):
        expected = {"negative": "7", "steps": 2, "guidance": 3, "size": [256, 272]}
        assert read_settings(site.results / name)["request"].items() >= expected.items()
    assert "one field, and they differ" in post(site.url, num_inference_steps=2).text
    assert "did you mean guidance?" in post(site.url, guidanse=2).text


def test_a_named_origin_may_call_and_its_preflight_needs_no_password(start_site):
    site = start_site(
        language=None, credentials=Credentials("me", "secret"), doors={"origins": ["https://app.example.com"]}
    )
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, preflight, call in (("https://app.example.com", 200, 200), ("https://other.example.com", 400, 403)):
        replies = (
            httpx.options(f"{site.url}/v1/images/generations", headers={"Origin": origin, **asking}),
            httpx.get(f"{site.url}/v1/models", headers={"Origin": origin, "Authorization": "Bearer secret"}),
        )
        assert [reply.status_code for reply in replies] == [preflight, call]
        assert {reply.headers.get("access-control-allow-origin") for reply in replies} == {
            origin if call == 200 else None
        }
    assert httpx.get(f"{site.url}/v1/models", headers={"Origin": "https://app.example.com"}).status_code == 401


def test_livez_answers_while_the_model_loads(monkeypatch):
    statuses = []

    def load(options, loras):
        statuses.extend(
            httpx.get(f"http://127.0.0.1:{options.port}/{route}").status_code for route in ("livez", "readyz")
        )
        raise KeyboardInterrupt

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with answering_meanwhile(listener):
            assert httpx.get(f"{address(listener)}/health").headers["retry-after"]
        assert listener.fileno() >= 0
    monkeypatch.setattr("hydit.cli.app._check_model", load)
    assert hydit("app", "--demo", "--no-page", "--port", port) == 130
    assert statuses == [200, 503]


def test_flags_from_a_file():
    text = 'port = 1\r\nMax_Steps = 9\r\nno-page = true\r\nlow-vram = false\r\ndemo = false\r\nauth = "-a:b"\r\n'
    Path("server.toml").write_text(text + 'warm-up = ["256x256", "512x512"]\nallow-host = ["a", "b"]', "utf-8-sig")
    options = with_file(make_parser().parse_args(["app"]).parser, Path("server.toml"), ["--port", "2"])
    expected = {"port": 2, "max_steps": 9, "no_page": True, "low_vram": False, "demo": False, "auth": ["-a:b"]}
    assert vars(options).items() >= (expected | {"warm_up": ["256x256", "512x512"], "allow_host": ["a", "b"]}).items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "which is no flag of `hydit app`"),
        ("--port 1", "give UTF-8 TOML"),
        ('no-auth = "false"', "give true or false"),
        ("max-steps = 0", "--max-steps is 0"),
        ('allow-origin = "*"', "name one site"),
    ],
)
def test_a_bad_file_is_refused(text, message, capsys):
    Path("server.toml").write_text(text)
    assert hydit("app", "--config", "server.toml") == 2
    assert message in capsys.readouterr().err
