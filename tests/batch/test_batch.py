"""Making a batch: order, record, resuming, failures and memory; in one process and on Ray."""

import gc
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
import pytest
import torch
from adapter_files import photo, save_lora
from PIL import Image
from safetensors.torch import load_file, save_file
from support import QUICK_FLAGS, TINY, hydit, pixels, run, until

from hydit import Pipeline
from hydit.batch.results import open_results
from hydit.batch.rows import PromptRows
from hydit.batch.run import run_batch
from hydit.pictures import read_settings
from hydit.pictures.png import Picture


def record(folder="results"):
    return [json.loads(line) for line in Path(folder, "batch.jsonl").read_text().splitlines()]


def pictures(folder="results"):
    return sorted(Path(folder).glob("*.png"))


@pytest.fixture
def flags(tiny_root):
    return ["batch", "p.csv", "--model-root", tiny_root, *QUICK_FLAGS]


@contextmanager
def started(*arguments):
    with Path("log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", "hydit", *map(str, arguments)], stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def test_rows_are_grouped_and_each_is_the_picture_of_a_single_run(flags, pipeline):
    save_lora(Path("style"), TINY.arch)
    rows = ["a,256x272,,5,x", "b,,style,,", "c,,,,", "d,256x272,,,", "e,,style,,", "c,,,,"]
    Path("p.csv").write_text("\n".join(["prompt,size,lora,seed,#id", *rows]))
    assert hydit(*flags) == 0
    entries = record()
    assert [entry["row"] for entry in entries] == [3, 6, 1, 4, 2, 5]
    assert [read_settings(path)["request"]["seed"] for path in pictures()] == [5, 42, 42, 42, 42, 43]
    for entry in entries:
        alone = pipeline(**entry["settings"]["request"]).pictures[0].image
        assert (pixels(Image.open(Path("results", entry["file"]))) == pixels(alone)).all()
        assert (entry["format"], entry["line"]) == (1, entry["row"] + 1)
        assert entry["notes"] == ({"id": "x"} if entry["row"] == 1 else {})


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [pytest.param("trt", marks=pytest.mark.tensorrt), "fa"])
def test_on_the_gpu_too_each_row_is_the_picture_of_a_single_run(mode, engine_dir):
    alone = Pipeline(demo=True, mode=mode, engine_dir=engine_dir)
    save_lora(Path("style"), alone.config.checkpoint.arch)
    Path("p.csv").write_text("prompt,size,lora\na red star,,\na blue circle,256x288,style\na green square,,style")
    assert hydit("batch", "p.csv", "--demo", "--infer-mode", mode, "--engine-dir", engine_dir) == 0
    assert [entry["settings"]["backend"] for entry in record()] == [mode] * 3
    for entry in record():
        single = alone(**entry["settings"]["request"]).pictures[0].image
        assert (pixels(Image.open(Path("results", entry["file"]))) == pixels(single)).all()


def test_keys_never_change():
    """Or every stored batch would be made again."""
    Path("p.csv").write_text("prompt,seed\n一只猫,3\n")
    (row,) = PromptRows(
        Path("p.csv"), {"image_size": (256, 256), "infer_steps": 2}, lambda _: {}, ["model", "exact", None, {}]
    )
    assert row.key == "3f30aebdf1a43039"


@pytest.mark.slow
def test_killed_and_run_again(flags):
    Path("p.csv").write_text("prompt,images\n" + "".join(f"cat {i},2\n" for i in range(20)))
    with started(*flags, "--seed", -1):
        until(lambda: len(pictures()) >= 5)
        assert hydit(*flags) == 2  # The folder is taken.
    before = {path: path.stat().st_mtime_ns for path in pictures()}
    assert len(before) < 40
    assert hydit(*flags, "--seed", -1) == 0
    assert before.items() <= {path: path.stat().st_mtime_ns for path in pictures()}.items()
    assert sorted(entry["file"] for entry in record()) == [path.name for path in pictures()]
    assert len(pictures()) == 40


def test_every_state_that_a_kill_can_leave(flags):
    Path("p.csv").write_text("prompt,images,seed\na,2,-1\nb,1,3\n")
    assert hydit(*flags) == 0
    Path("results").rename("whole")
    lines = Path("whole/batch.jsonl").read_bytes().splitlines(True)
    names = [e["file"] for e in record("whole")]
    for saved in (1, 2, 3):
        for cut in (0, 30, -1):  # Of the last picture's line: none, some, and all but its end.
            parts = Path("results/.batch.parts")
            parts.mkdir(parents=True)
            (parts / ".half.part").touch()
            for name in names[:saved]:
                shutil.copy(Path("whole", name), "results")
            Path("results/batch.jsonl").write_bytes(b"".join(lines[: saved - 1]) + lines[saved - 1][:cut])
            assert hydit(*flags) == 0
            assert [entry["file"] for entry in record()] == names and not parts.exists()
            seeds = [read_settings(path)["request"]["seed"] for path in pictures()]
            assert seeds[1] == seeds[0] + 1
            shutil.rmtree("results")


def test_an_edited_file_and_changed_settings(flags, capsys):
    Path("p.csv").write_text("prompt\na\nb\n")
    assert hydit(*flags) == 0
    Path("p.csv").write_text("Prompt;#note\r\nnew;\r\nb;moved\r\na;\r\n")
    assert (hydit(*flags), hydit(*flags), hydit(*flags, "--preset", "fast")) == (0, 0, 0)
    assert re.findall(r"(\d) made, (\d) done", capsys.readouterr().out) == [
        ("2", "0"),
        ("1", "2"),
        ("0", "3"),
        ("3", "0"),
    ]
    with Path("results/batch.jsonl").open("a") as file:
        file.write('{"format": 2}\n')
    assert hydit(*flags) == 2
    assert "has format 2" in capsys.readouterr().err


def test_a_failed_row_is_recorded_and_tried_again(flags):
    file = save_lora(Path("style"), TINY.arch) / "adapter_model.safetensors"
    save_file({name: tensor * torch.inf for name, tensor in load_file(file).items()}, file)
    Path("p.csv").write_text("prompt,lora\na,\nb,style\nc,\n")
    assert hydit(*flags) == 1
    (failure,) = (entry for entry in record() if entry["status"] == "failed")
    assert (failure["line"], "NaN" in failure["error"], len(pictures())) == (3, True, 2)
    save_lora(Path("style"), TINY.arch)
    assert (hydit(*flags), len(pictures())) == (0, 3)


@pytest.mark.slow
def test_memory_is_flat_in_the_number_of_rows():
    """All but the model, for which a one-pixel picture stands. The server's test covers the model's share."""

    def objects_at_the_last_row(count):
        with Path("p.txt").open("w") as file:
            file.writelines(f"a long prompt, number {i}\n" for i in range(count))
        folder = Path(str(count))
        folder.mkdir()
        plan = PromptRows(Path("p.txt"), {}, lambda _: {}, None)
        made = [Picture(photo(1, 1), {})]
        live = []

        def make(rows):
            yield from ((row, made) for row in rows)
            gc.collect()
            live.append(sys.getallocatedblocks())

        with open_results(folder) as ledger:
            assert run_batch(plan, ledger, lambda: nullcontext(make)).made == count
        return live[0]

    few = objects_at_the_last_row(1_000)
    assert objects_at_the_last_row(10_000) - few < 3000  # Keeping even one object a row would add 9000.


@pytest.mark.slow
def test_on_ray_with_a_worker_killed(flags):
    save_lora(Path("style"), TINY.arch)
    photo().save("photo.png")
    rows = (f"cat {i},{i},{'style' * (i % 2)},{'photo.png' * (i % 5 == 0)}\n" for i in range(30))
    Path("p.csv").write_text("prompt,seed,lora,image\n" + "".join(rows))
    with started(*flags, "--workers", 2) as driver:
        until(lambda: len(pictures()) >= 3 or driver.poll() is not None, 180)
        family = psutil.Process(driver.pid).children(recursive=True)
        addresses = {link.laddr.ip for member in family for link in member.net_connections() if link.laddr}
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        psutil.Process(int(re.search(r"Process (\d+)", Path("log").read_text())[1])).kill()
        assert driver.wait(180) == 0, Path("log").read_text()
    assert "A worker died" in Path("log").read_text()
    assert sorted(entry["row"] for entry in record()) == list(range(1, 31))
    alone = run(
        sys.executable, "-m", "hydit", *flags, "--results-dir", "alone", env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert alone.returncode == 0, alone.stderr
    assert [path.read_bytes() for path in pictures()] == [path.read_bytes() for path in pictures("alone")]


@pytest.mark.slow
def test_joining_a_cluster(flags):
    """One process starts a cluster, and the command joins it by its address: with too many workers, then with one."""
    Path("p.csv").write_text("prompt\na\nb\n")
    script = """import subprocess, sys
from hydit.workers.cluster import cluster
import pytest
with cluster(None, 1):
    import ray
    command = [sys.executable, "-m", "hydit", *sys.argv[1:], "--ray-address", ray.get_runtime_context().gcs_address]
    print([subprocess.call([*command, "--workers", count]) for count in ("4000", "1")])"""
    reply = run(sys.executable, "-c", script, *flags, timeout=180)
    assert reply.stdout.endswith("[2, 0]\n"), reply.stderr
    assert re.search(r"--workers is 4000, and the limit is \d+; the cluster has no more", reply.stderr)
    assert len(pictures()) == 2
