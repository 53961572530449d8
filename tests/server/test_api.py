"""The HTTP side of the server, through the real clients."""

import io
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import torch
from gradio_client import Client
from gradio_client.exceptions import AppError
from PIL import Image
from support import PROMPT, ROOT, decoded, hold, hydit, pixels, post, until

from hydit import Lora
from hydit.cli import make_parser
from hydit.server.customers import Credentials


def gradio(url, **options):
    return Client(url, analytics_enabled=False, verbose=False, download_files=Path("downloads").absolute(), **options)


def test_both_clients_get_the_pipelines_picture_behind_a_password(start_site, demo):
    url = start_site(credentials=Credentials("me", "pass:word"), device="cpu").url
    expected = [pixels(picture.image) for picture in demo(PROMPT, size=(256, 384), seed=7, steps=3, images=2).pictures]

    images = openai.OpenAI(base_url=f"{url}/v1", api_key="pass:word").images
    asked = {"prompt": PROMPT, "model": "dall-e-3", "size": "384x256", "n": 2, "extra_body": {"seed": 7, "steps": 3}}
    assert (decoded(images.generate(**asked).data[1].b64_json) == expected[1]).all()
    link = images.generate(**asked, response_format="url").data[0].url
    assert (pixels(Image.open(io.BytesIO(httpx.get(link, auth=("me", "pass:word")).content))) == expected[0]).all()

    client = gradio(url, auth=("me", "pass:word"))
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/generate"]
    files, settings = client.predict(prompt=PROMPT, width=384, seed=7, steps=3, images=2, api_name="/generate")
    assert Path(files[1]).is_relative_to(Path("downloads").absolute())
    assert (pixels(Image.open(files[1])) == expected[1]).all()
    assert [one["request"]["seed"] for one in settings] == [7, 8]
    with pytest.raises(AppError, match="height is 100"):
        client.predict(prompt=PROMPT, height=100, api_name="/generate")
    client.close()

    for path in (
        "",
        "health",
        "metrics",
        "openapi.json",
        "config",
        "results/0.png",
        "gradio_api/info",
        "v1/images/generations",
    ):
        for wrong in ({}, {"auth": ("me", "guess")}, {"cookies": {"hydit": ""}}):
            assert httpx.get(f"{url}/{path}", **wrong).status_code == 401
    assert httpx.post(f"{url}/login", data={"username": "me", "password": "密码"}).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{url}/v1", api_key="guess").images.generate(prompt=PROMPT)


def test_bad_requests_get_their_cause_and_files_stay_private(start_site, tmp_path):
    site = start_site()
    for body, cause in (
        ({"size": "1000x1000"}, "use 992 or 1008"),
        ({"size": "big"}, "WIDTHxHEIGHT"),
        ({"n": 11}, "from 1 to 10"),
        ({"steps": "many"}, "steps: Input should be a valid integer"),
        ({"prompt": None}, "prompt: "),
        ({"prompt": "x" * 30_000}, "the limit is 20000"),
        ({"image": "photo.png"}, "opens no URL or path"),
        ({"control_image": "http://127.0.0.1:9/a.png"}, "opens no URL or path"),
        ({"image": "AAAA"}, "not a picture that hydit reads"),
        ({"control_type": "pose"}, "give control_image too"),
        ({"colour": "red"}, "has no field colour"),
        ({"enhance": True}, "start it with --enhance"),
        ({"backend": "onnx"}, "choose one of auto, torch"),
        ({"preset": "warp"}, "exact, fast, turbo"),
        ({"loras": [str(tmp_path / "ckpts/t2i/lora/one")]}, "this server has one, two"),
        ({"checkpoint": str(site.service.files.dit)}, "choose one of demo_model"),
    ):
        reply = post(site.url, **body)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text
    route = f"{site.url}/v1/images/generations"
    assert httpx.post(route, content="{", headers={"content-type": "application/json"}).status_code == 400
    assert httpx.post(route, content='{"prompt": "x"}').status_code == 415
    assert post(site.url, loras=[[]] * 200_000).status_code == 413
    assert not list(site.results.glob("*.png"))

    assert post(site.url).status_code == 200
    private = tmp_path / "private.txt"
    private.write_text("mine")
    assert httpx.get(f"{site.url}/gradio_api/file={site.results}/0.png").status_code == 200
    assert httpx.get(f"{site.url}/gradio_api/file={private}").status_code == 403
    assert httpx.get(f"{site.url}/results/..%2Fprivate.txt").status_code == 404
    assert httpx.get(f"{site.url}/config").json()["analytics_enabled"] is False


def test_one_queue_fills_for_every_client_and_a_hang_up_frees_its_place(start_site):
    site = start_site(queue_size=1)
    release = hold(site.service)
    client = gradio(site.url)
    with pytest.raises(httpx.ReadTimeout):
        post(site.url, timeout=0.5)
    until(lambda: httpx.get(f"{site.url}/health").json()["queue"]["open"] == 1)
    waiting = client.submit(prompt=PROMPT, steps=1, api_name="/generate")
    until(lambda: httpx.get(f"{site.url}/health").json()["queue"]["open"] == 2)
    assert post(site.url).status_code == 429
    with pytest.raises(AppError, match="the queue is full"):
        client.predict(prompt=PROMPT, api_name="/generate")
    release.set()
    assert len(waiting.result(60)[0]) == len(list(site.results.glob("*.png"))) == 1
    client.close()


def test_running_out_of_memory_fails_one_request(start_site, monkeypatch):
    site = start_site()

    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr("hydit.families.hunyuandit.dit.HunyuanDiT.step", exhausted)
        reply = post(site.url)
    assert (reply.status_code, "fewer or smaller pictures" in reply.json()["error"]["message"]) == (500, True)
    assert post(site.url).status_code == 200


@pytest.mark.slow
def test_the_script_serves_200_requests_in_flat_memory_and_stops_cleanly(tiny_root):
    flags = ["--model-root", tiny_root, "--device", "cpu", "--server_name", "127.0.0.1", "--server_port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": Path("log").open("w"), "text": True}  # noqa: SIM115
    # Left to move this threshold, glibc keeps freed buffers, and the total wanders by 20 MB.
    steady = os.environ | {"GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**17}"}
    with subprocess.Popen([sys.executable, ROOT / "app.py", *flags], env=steady, **pipes) as server, pipes["stderr"]:
        try:
            url = server.stdout.readline().split()[-1]
            client = gradio(url)

            def resident_after(numbers):
                for number in numbers:
                    if number % 10:
                        assert post(url, prompt=f"a cat {number}", size="256x256").status_code == 200
                    else:
                        client.predict(prompt=f"a cat {number}", height=256, width=256, steps=1, api_name="/generate")
                return psutil.Process(server.pid).memory_info().rss

            warm = resident_after(range(50))
            assert resident_after(range(50, 250)) - warm < 20e6  # Keeping each picture would take 50 MB.
            client.close()
        finally:
            server.terminate()
        assert server.wait(30) == 0
    assert "Traceback" not in Path("log").read_text()


def test_bad_flags_are_refused_before_any_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in (
            (("--port", taken.getsockname()[1]), "cannot listen"),
            (("--port", 70000), "0 to 65535"),
            (("--auth", "me"), "USER:PASSWORD"),
            (("--queue-size", 0), "1 to 256"),
            (("--warm-up", "big"), "HEIGHTxWIDTH"),
            (("--warm-up", "1000x1024"), "use 992 or 1008"),
            (("--ray-address", "auto"), "needs --workers"),
            (("--norm", "rms"), "cannot be honoured"),
        ):
            assert hydit("app", "--model-root", "nowhere", *flags) == 2
            assert cause in capsys.readouterr().err


def test_a_cancel_from_gradio_client_makes_no_picture(start_site):
    site = start_site()
    client = gradio(site.url)
    job = client.submit(prompt=PROMPT, steps=500, api_name="/generate")
    until(lambda: [ticket for ticket in site.service.queue.open_tickets() if ticket.state.steps])
    assert job.cancel()
    until(lambda: not site.service.queue.open_tickets(), 10)
    assert not list(site.results.glob("*.png"))
    client.close()


def test_a_chinese_password_in_each_form_that_clients_can_send(start_site):
    url = start_site(None, Credentials("me", "密码")).url
    for header in ("Bearer 密码".encode(), b"Bearer %E5%AF%86%E7%A0%81"):
        assert httpx.get(f"{url}/v1/models", headers={"Authorization": header}).status_code == 200
    assert httpx.get(f"{url}/v1/models", auth=("me", "密码")).status_code == 200
    assert httpx.get(f"{url}/v1/models", headers={"Authorization": "Bearer 密马".encode()}).status_code == 401


def test_asking_for_the_backend_that_auto_chose_pins_it(start_site):
    site = start_site(None)
    for backend, mode in (("torch", "torch"), (None, "auto")):
        assert post(site.url, backend=backend).status_code == 200
        assert site.service.workers.pipeline.config.settings.mode == mode


def test_upstreams_lora_and_rewriting_flags(start_site, demo, monkeypatch):
    monkeypatch.setattr("hydit.components.rewriting._answer", lambda prompt, *_: f"{prompt} on a black background")
    site = start_site(None, options={"standing_loras": [Lora("one", 0.5)], "rewriter": "any"})
    (entry,) = post(site.url, prompt="a star", enhance=True, loras=["two"], seed=1).json()["data"]
    assert entry["revised_prompt"] == "a star on a black background"
    expected = demo(entry["revised_prompt"], steps=1, seed=1, loras=["one:0.5", "two"]).pictures[0]
    assert (decoded(entry["b64_json"]) == pixels(expected.image)).all()
    options = make_parser().parse_args(
        ["app", "--model-root", "folder", "--lora-ckpt", "x", "--enhance", "--load-4bit"]
    )
    assert (options.model_root, options.model, options.enhance) == ("folder", None, True)
