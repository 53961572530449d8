"""What an operator sees and does: logs, metrics, readiness, signals, workers and limits."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from support import PROMPT, decoded, hold, pixels, post, run, until

from hydit.pictures import png, read_settings
from hydit.server import limits
from hydit.server.customers import Credentials

WITHOUT_GRADIO = "import sys; sys.modules['gradio'] = None; from hydit.cli import run_program; run_program()"


@contextmanager
def started(*flags, program=("-m", "hydit")):
    command = [sys.executable, *program, "app", "--demo", "--device", "cpu", "--port", "0", *map(str, flags)]
    with (
        Path("log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            line = server.stdout.readline()
            assert line.startswith("Serving on"), Path("log").read_text()
            yield SimpleNamespace(url=line.split()[-1], process=server)
        finally:
            server.terminate()
    assert "Traceback" not in Path("log").read_text()


def open_requests(url):
    return httpx.get(f"{url}/health").json()["queue"]["open"]


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=20)


def test_each_request_has_an_id_a_log_line_and_a_count(start_site, caplog):
    url = start_site(None).url
    with caplog.at_level("INFO", "hydit"):
        replies = [post(url), post(url, steps=0)]
        until(lambda: caplog.text.count("route=") == 2)
    good, bad = (reply.headers["x-request-id"] for reply in replies)
    assert re.search(rf"id={good} route=/v1/images/generations status=200 total=\S+ wait=\S+ run=\S+", caplog.text)
    assert f"id={bad} route=/v1/images/generations status=400" in caplog.text
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    values = {(sample.name, sample.labels.get("status")): sample.value for one in families for sample in one.samples}
    for name in (("hydit_requests_total", "200"), ("hydit_requests_total", "400"), ("hydit_run_seconds_count", None)):
        assert values[name] == 1
    assert (values["hydit_pictures_total", None], values["hydit_queue_open", None]) == (1, 0)


def test_live_at_once_and_ready_after_warming_up_with_no_password(start_site):
    warm = threading.Event()
    url = start_site(None, Credentials("me", "secret"), warm_up=lambda *_: warm.wait(60)).url
    assert httpx.get(f"{url}/livez").json() == {"status": "ok"}
    assert httpx.get(f"{url}/readyz").status_code == 503
    warm.set()
    assert until(lambda: httpx.get(f"{url}/readyz").is_success)


@pytest.mark.slow
@pytest.mark.linux("signals")
def test_with_no_gradio_and_no_disk_the_command_line_is_a_client_and_sigterm_drains(demo):
    with started("--no-page", "--no-save", "--warm-up", "256x272", program=("-c", WITHOUT_GRADIO)) as site:
        assert "Warming up 256x272" in Path("log").read_text()
        assert "saves no pictures" in post(site.url, response_format="url").text

        command = ("-X", "importtime", "-m", "hydit", "sample", "--server", site.url, "--results-dir", "mine")
        reply = run(sys.executable, *command, "--steps", 2)
        assert reply.stdout == "mine/0.png (seed 42)\n", reply.stderr
        assert not re.search(r"\| +torch$", reply.stderr, re.MULTILINE)
        expected = demo(demo.config.defaults.prompts[0], steps=2).pictures[0].image
        assert abs(pixels(Image.open("mine/0.png")) - pixels(expected)).max() <= 1

        with ThreadPoolExecutor(2) as clients:
            running = clients.submit(post, site.url, steps=60)
            until(lambda: open_requests(site.url) == 1)
            waiting = clients.submit(post, site.url)
            until(lambda: open_requests(site.url) == 2)
            site.process.send_signal(signal.SIGTERM)
            refused = waiting.result()
            assert (refused.status_code, refused.headers.get("x-should-retry")) == (503, None)
            assert httpx.get(f"{site.url}/readyz").status_code == post(site.url).status_code == 503
            assert running.result().status_code == 200
        assert site.process.wait(30) == 0
    assert {path.name for path in Path().iterdir()} == {"log", "mine", "ckpts"}
    assert [path.suffix for path in Path("ckpts").iterdir()] == [".sqlite"]


@pytest.mark.slow
@pytest.mark.linux("Ray")
def test_two_workers_and_one_killed_in_mid_request(demo):
    with started("--no-page", "--workers", 2, "--warm-up", "256x256") as site, ThreadPoolExecutor(2) as clients:
        until(lambda: Path("log").read_text().count("Process ") == 2)
        processes = re.findall(r"Process (\d+)", Path("log").read_text())
        replies = [clients.submit(post, site.url, 300, steps=40, seed=seed) for seed in (1, 2)]
        until(lambda: open_requests(site.url) == 2)
        time.sleep(1)
        os.kill(int(processes[0]), signal.SIGKILL)
        for seed, reply in enumerate(replies, 1):
            expected = pixels(demo(PROMPT, steps=40, seed=seed).pictures[0].image)
            assert abs(decoded(reply.result().json()["data"][0]["b64_json"]) - expected).max() <= 2
        assert "A worker died" in Path("log").read_text()
        with pytest.raises(httpx.ReadTimeout):
            post(site.url, timeout=1, steps=500)
        until(lambda: open_requests(site.url) == 0, 10)
        assert "It does not know cat" in post(site.url, prompt="a cat").json()["warnings"][0]
    assert site.process.returncode == 0


def test_every_route_limits_its_body_whether_or_not_it_says_its_length(start_site):
    url = start_site().url
    for path, megabytes in (("gradio_api/call/generate", 11), ("v1/images/generations", 101)):
        chunks = [b" " * 1_000_000] * megabytes
        for content in (b"".join(chunks), iter(chunks)):
            reply = httpx.post(f"{url}/{path}", content=content, headers={"content-type": "application/json"})
            assert reply.status_code == 413, path
    assert "past the limit" in reply.json()["error"]["message"]
    assert httpx.post(f"{url}/login", content=b" " * 2_000_000).status_code == 413


def test_what_waits_stays_encoded_and_is_bounded(start_site, monkeypatch):
    monkeypatch.setattr(limits, "IN_MEMORY", 5_000_000)
    site = start_site(None)
    release = hold(site.service)
    buffer = io.BytesIO()
    Image.new("RGB", (8000, 6000)).save(buffer, "PNG")
    large = buffer.getvalue().ljust(2_000_000)  # 192 MB once decoded.

    def edit():
        form = {"prompt": PROMPT, "steps": "1"}
        return httpx.post(f"{site.url}/v1/images/edits", data=form, files={"image": large}, timeout=120)

    before = psutil.Process().memory_info().rss
    with ThreadPoolExecutor(2) as clients:
        waiting = [clients.submit(edit) for _ in range(2)]
        until(lambda: open_requests(site.url) == 3)
        assert psutil.Process().memory_info().rss - before < 100e6
        assert edit().status_code == 429
        release.set()
        assert [reply.result().status_code for reply in waiting] == [200, 200]
    assert edit().status_code == 200


def test_half_sent_requests_are_closed_and_leave_no_traceback(start_site, monkeypatch, caplog, capfd):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
    url = start_site().url
    head = "POST /{} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 100\r\n\r\n{{"
    with caplog.at_level("INFO", "hydit"):
        for path in ("v1/images/generations", "gradio_api/call/generate"):
            with connect(url) as leaving:
                leaving.sendall(head.format(path).encode())
            with connect(url) as stalling:
                stalling.sendall(head.format(path).encode())
                assert stalling.makefile("rb").read().startswith(b"HTTP/1.1 408")
        for sent in (b"", b"GET /health HTTP/1.1\r\nHo"):
            with connect(url) as silent:
                silent.sendall(sent)
                assert silent.recv(1) == b""
    assert caplog.text.count("status=499") == 2
    assert "Traceback" not in caplog.text + capfd.readouterr().err


def test_the_results_folder_is_listed_once(start_site, monkeypatch):
    site = start_site(None)
    site.results.mkdir()
    (site.results / "41.png").touch()
    listings = []
    numbered = png.numbered
    monkeypatch.setattr(png, "numbered", lambda folder: listings.append(folder) or numbered(folder))
    post(site.url)
    (site.results / "43.png").touch()
    post(site.url)
    assert (len(listings), read_settings(site.results / "44.png")["request"]["steps"]) == (1, 1)
