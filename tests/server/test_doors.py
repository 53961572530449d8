"""Who can reach a server, and how much a request can make it hold."""

import base64
import gc
import io
import json
import os
import socket
import sys
import time
import tracemalloc
from pathlib import Path

import httpx
import pytest
from PIL import Image
from support import hydit, post, run, until

from hydit.host.system import IS_WINDOWS
from hydit.server import limits
from hydit.server.caps import Caps
from hydit.server.customers import Credentials
from hydit.server.replies import HttpError


def test_only_the_servers_own_names_are_answered(start_site):
    def status(site, host):
        return httpx.get(f"{site.url}/v1/models", headers={"Host": host}, auth=("me", "secret")).status_code

    site = start_site(None, doors={"host_names": ["pictures.example"]})
    names = ("localhost:7860", "127.0.0.1", "[::1]:7860", "Pictures.example", "rebound.example:7860")
    assert [status(site, name) for name in names] == [200, 200, 200, 200, 400]
    assert status(start_site(None, Credentials("me", "secret")), "any.example") == 200


def test_another_sites_page_can_neither_upload_nor_read(start_site):
    site = start_site(doors={"host_names": ["pictures.example"]})

    def upload(origin):
        files = {"files": ("a.png", b"data")}
        return httpx.post(f"{site.url}/gradio_api/upload", files=files, headers={"Origin": origin}).status_code

    origins = (site.url, "https://pictures.example", "https://other.example", "http://localhost:1", "null")
    assert list(map(upload, origins)) == [200, 200, 403, 403, 403]
    assert httpx.get(f"{site.url}/config", headers={"Origin": "https://other.example"}).status_code == 403


def test_a_page_on_another_port_is_another_site(start_site):
    site = start_site(None, doors={"host_names": ["127.0.0.1", "pictures.example"]})

    def status(origin, **headers):
        return httpx.get(f"{site.url}/v1/models", headers={"Origin": origin, **headers}).status_code

    assert [status(site.url), status("http://pictures.example:8080")] == [200, 200]
    assert [status("http://127.0.0.1:1"), status("http://127.0.0.1")] == [403, 403]
    assert status("http://pictures.example:8080", Host="pictures.example:7860") == 403
    assert status("https://pictures.example:8443", **{"Sec-Fetch-Site": "same-site"}) == 403


def test_gradios_other_routes_are_closed_and_it_fetches_nothing(start_site, monkeypatch):
    fetched = []
    for name in ("routes.secure_url_stream_response", "processing_utils.async_ssrf_protected_download"):
        monkeypatch.setattr(f"gradio.{name}", lambda url, *_, **__: fetched.append(url))
    site = start_site()
    url = f"{site.url}/livez"
    api = f"{site.url}/gradio_api"
    for route in (f"file={url}", f"proxy={url}", f"file/{url}", "deep_link?session_hash=a", "vibe-code", "runs"):
        assert httpx.get(f"{api}/{route}").json()["error"]["message"].endswith("Not Found"), route
    for route in ("process_recording", "component_server", "vibe-edit", "stream/a", "run-history/connect"):
        assert httpx.post(f"{api}/{route}", json={}).status_code == 404, route
    file = {"path": url, "meta": {"_type": "gradio.FileData"}}
    assert httpx.post(f"{api}/call/generate", json={"data": [file]}).status_code == 400
    assert not fetched


@pytest.mark.parametrize("use", [{"outpaint": [0, 200]}, {"mask": True}], ids=["outpainting", "inpainting"])
def test_the_cap_on_size_holds_for_what_comes_back(use, start_site):
    file = io.BytesIO()
    Image.new("RGB", (256, 256) if "outpaint" in use else (600, 600), "white").save(file, "png")
    picture = base64.b64encode(file.getvalue()).decode()
    fields = {"image": picture, **use} | ({"mask": picture} if "mask" in use else {})
    reply = post(start_site(None, options={"caps": Caps(side=512)}).url, **fields)
    assert (reply.status_code, "and the limit is 512" in reply.text) == (400, True)


@pytest.mark.slow
def test_the_page_leaves_the_shared_folder_of_gradio_alone_and_a_config_expands_the_home(tmp_path):
    Path("gradio").write_text("Another user's file stands where the folder would.")
    Path("app.toml").write_text('results-dir = "~/pictures"')
    script = "import hydit.server.runner as runner, hydit.cli as cli; runner.serve = print; cli.run_program()"
    variables = {name: value for name, value in os.environ.items() if name != "GRADIO_TEMP_DIR"}
    variables |= {"TMPDIR": str(tmp_path), "HOME": str(tmp_path / "home")}
    reply = run(sys.executable, "-c", script, "app", "--demo", "--port", 0, "--config", "app.toml", env=variables)
    assert reply.returncode == 0, reply.stderr
    assert (Path("home/pictures").is_dir(), Path("~").exists()) == (True, False)


@pytest.mark.parametrize("flags", [(), ("--no-auth",), ("--auth", "me:secret")])
def test_beyond_loopback_there_is_a_password_unless_the_user_says(flags, monkeypatch, capsys):
    served = []
    monkeypatch.setattr("hydit.server.access.is_loopback", lambda listener: False)
    monkeypatch.setattr("hydit.server.runner.Server", lambda service, make_app, doors: served.extend(doors.accounts))
    monkeypatch.setattr("hydit.server.runner.serve", lambda *_: None)
    assert hydit("app", "--demo", "--device", "cpu", "--no-page", "--port", 0, *flags) == 0
    if flags:
        assert served == [Credentials("me", "secret")] * ("--auth" in flags)
    else:
        assert len(served[0].password) >= 16
        assert f"the user is {served[0].user} and the password {served[0].password}" in capsys.readouterr().out


def test_a_mistyped_model_is_not_found_and_the_reply_names_the_one_that_ran(start_site):
    site = start_site(None)
    reply = post(site.url, model="demo_modle")
    assert (reply.status_code, reply.json()["error"]["param"]) == (404, "model")
    for name in ("demo_model", "dall-e-3", "openai/gpt-image-1", None):
        assert post(site.url, model=name).json()["model"] == "demo_model"


@pytest.mark.parametrize("kind", ["application/json", "multipart/form-data; boundary=a", ""])
def test_gradios_routes_refuse_a_body_of_empty_lists(kind, start_site):
    body = b'{"data": [' + b"[]," * 3_000_000 + b"[]]}"
    reply = httpx.post(f"{start_site().url}/gradio_api/call/generate", content=body, headers={"Content-Type": kind})
    assert reply.status_code == 413


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_an_emoji_does_not_widen_a_large_body(ensure_ascii, start_site):
    with pytest.raises(HttpError, match="bytes of text"):
        limits.require_modest_json(json.dumps({"prompt": "a" * 5_000_000 + "😀"}, ensure_ascii=ensure_ascii).encode())
    site = start_site(None)
    body = json.dumps({"prompt": "😀", "user": "A" * 20_000_000, "n": 0}, ensure_ascii=ensure_ascii).encode()
    tracemalloc.start()
    reply = httpx.post(f"{site.url}/v1/images/generations", content=body, headers={"Content-Type": "application/json"})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "n is 0" in reply.json()["error"]["message"]
    assert peak < 4.5 * len(body)


def test_uploads_keep_within_a_total_and_a_cut_one_leaves_nothing(start_site, monkeypatch):
    def stored():
        return sorted(path.name for path in Path(os.environ["GRADIO_TEMP_DIR"]).rglob("*") if path.is_file())

    monkeypatch.setattr("hydit.web.page.CACHE_BYTES", 2_500_000)
    site = start_site()
    for name in "abcd":
        httpx.post(f"{site.url}/gradio_api/upload", files={"files": (name, name.encode() * 1_000_000)})
    until(lambda: stored() == ["c", "d"])

    with socket.create_connection(("127.0.0.1", int(site.url.rpartition(":")[2]))) as connection:
        headers = "Host: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\nContent-Length: 9000000"
        part = '--b\r\nContent-Disposition: form-data; name="files"; filename="e"\r\n\r\n'
        connection.sendall(f"POST /gradio_api/upload HTTP/1.1\r\n{headers}\r\n\r\n{part}".encode() + bytes(500_000))
        until(lambda: len(stored()) == 3)
    if IS_WINDOWS:  # Gradio leaves the cut file open until it is collected, so it goes with a later upload.
        time.sleep(1)
        gc.collect()
        httpx.post(f"{site.url}/gradio_api/upload", files={"files": ("d", b"d" * 1_000_000)})
    until(lambda: stored() == ["c", "d"])
