"""Whole commands, in a folder whose name has a space and Chinese. They run on both systems."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from adapter_files import save_lora
from PIL import Image
from support import PROMPT, QUICK_FLAGS, ROOT, decoded, hydit, is_gone, pixels, post, until

from hydit.backends.tensorrt.store import Store
from hydit.host.system import IS_WINDOWS, python_command
from hydit.pictures.png import read_settings

pytestmark = pytest.mark.wine
CHINESE = "黑色背景上的黄色圆形"
HYDIT = python_command("from hydit.cli import run_program; run_program()", [str(ROOT)])


@pytest.fixture(autouse=True)
def in_a_users_folder(in_empty_folder, monkeypatch):
    Path("my 图片").mkdir()
    monkeypatch.chdir("my 图片")


def test_a_picture_with_a_lora_on_a_drive_is_drawn_again_from_its_settings(demo):
    lora = save_lora(Path("水墨 ink").absolute(), demo.config.checkpoint.arch, 0)
    assert hydit("sample", "--demo", *QUICK_FLAGS, "--prompt", CHINESE, "--lora", f"{lora}:0.8") == 0
    assert hydit("sample", "--from", "results/0.png", "--device", "cpu") == 0
    plain = demo(CHINESE, size=(256, 256), steps=2).pictures[0].image
    assert Image.open("results/0.png").tobytes() == Image.open("results/1.png").tobytes() != plain.tobytes()
    settings = read_settings("results/0.png")
    assert settings["request"]["loras"][0][1] == 0.8
    assert "图片" not in json.dumps(settings, ensure_ascii=False)

    printed = subprocess.run([*HYDIT, "info", "results/0.png"], capture_output=True, check=True).stdout
    assert CHINESE in printed.decode("utf-8")


def test_a_batch_from_notepad_goes_on_where_it_stopped():
    Path("p.txt").write_bytes(f"{PROMPT}\r\n{CHINESE}\r\n".encode("utf-8-sig"))
    command = ("batch", "p.txt", "--demo", *QUICK_FLAGS)
    assert hydit(*command) == 0
    first, second = sorted(Path("results").glob("*.png"))
    kept, lost = first.stat().st_mtime_ns, Image.open(second).tobytes()
    second.unlink()
    assert hydit(*command) == 0
    assert (first.stat().st_mtime_ns, Image.open(second).tobytes()) == (kept, lost)
    record = Path("results/batch.jsonl").read_bytes()
    assert (record.count(b"\n"), b"\r" in record, CHINESE.encode() in record) == (2, False, True)


@pytest.mark.slow
@pytest.mark.tensorrt
def test_doctor_builds_an_engine(capsys):
    assert hydit("doctor", "--demo") == 0
    assert re.search(r"TensorRT.* built (a|and ran) tiny engine", capsys.readouterr().out)


def test_a_busy_builder_ends_with_its_parent():
    code = """
import time
from hydit.backends.tensorrt.pool import Task, pool_for

pool_for(None).submit(Task("engines", "graph", {}))
time.sleep(600)
"""
    Path("parent.py").write_text(code)
    command = python_command("import parent", [str(ROOT), str(Path.cwd())])
    with Store(Path("engines")).lock("graph.onnx"), subprocess.Popen(command) as started:  # It waits for that lock.

        def builders():
            found = []
            for child in psutil.Process(started.pid).children(recursive=True):
                with suppress(psutil.Error, OSError):  # One that is starting or ending has no command line to read.
                    if parent := re.search(r"serve_tasks\((\d+)\)", " ".join(child.cmdline())):
                        found.append((child, psutil.Process(int(parent[1]))))
            return found

        try:
            builder, parent = until(builders)[-1]
            parent.kill()
            started.wait(60)
        finally:
            started.kill()
        until(lambda: is_gone(builder.pid))


@pytest.mark.slow
def test_the_server_takes_over_its_socket_and_serves_the_page_and_pictures(demo):
    Path("browser.py").write_text("import sys, pathlib; pathlib.Path('opened').write_text(sys.argv[1])")
    environment = os.environ | {"BROWSER": f'"{Path(sys.executable).as_posix()}" browser.py %s'}
    command = [*HYDIT, "app", "--demo", "--device", "cpu", "--port", "0", "--open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert until(lambda: Path("opened").is_file() and Path("opened").read_text()) == url
            assert "gradio" in httpx.get(url).text
            picture = decoded(post(url, seed=1).json()["data"][0]["b64_json"])
            assert abs(picture - pixels(demo(PROMPT, steps=1, seed=1).pictures[0].image)).max() <= 1
            refusal = post(url, loras=[{"name": "absent"}])
            assert (refusal.status_code, "图片" in refusal.text) == (400, False)
        finally:
            server.kill() if IS_WINDOWS else server.send_signal(signal.SIGTERM)
