"""Hosts that lack a compiler, second GPUs, threads, and sizes that nobody built for."""

import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import PROMPT, ROOT, pixels, run

from hydit import Pipeline
from hydit.backends.fused import backend as fused
from hydit.backends.tensorrt.engine import Engine
from hydit.components.graphs import side_stream
from hydit.pictures import read_settings
from hydit.pictures.metrics import psnr
from hydit.stages.stage import StepShape

pytestmark = pytest.mark.gpu
both_modes = pytest.mark.parametrize("mode", [pytest.param("trt", marks=pytest.mark.tensorrt), "fa"])


@pytest.mark.tensorrt
def test_with_no_c_compiler_auto_runs_on_tensorrt_and_the_others_name_the_packages(tmp_path):
    variables = os.environ | {"CC": "no-such-compiler", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    commands = [
        ("sample", "--demo", "--infer-steps", 2),
        ("sample", "--demo", "--infer-mode", "fa", "--engine-dir", "other"),
        ("doctor", "--demo"),
    ]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda words: run(sys.executable, "-m", "hydit", *words, env=variables), commands))
    for reply, status in zip(replies, (0, 1, 1), strict=True):
        said = reply.stdout + reply.stderr
        assert (reply.returncode, "Traceback" in said, "build-essential" in said) == (status, False, True), said
    assert "warning: fa is ruled out" in replies[0].stderr
    assert read_settings(Path("results/0.png"))["backend"] == "trt"


def test_a_backend_that_fails_after_it_was_chosen_gives_way(tmp_path, monkeypatch, caplog):
    def broken(*_, **__):
        raise RuntimeError("ptxas is gone")

    monkeypatch.setattr("hydit.backends.choose.installed_flavors", list)
    assert Pipeline(demo=True, engine_dir=tmp_path)(PROMPT, steps=2).pictures[0].settings["backend"] == "fa"
    monkeypatch.setattr(fused, "run_fused", broken)
    result = Pipeline(demo=True, engine_dir=tmp_path)(PROMPT, steps=2)
    assert "Using torch instead, because fa failed: RuntimeError: ptxas is gone" in caplog.text
    assert result.pictures[0].settings["backend"] == "torch"
    assert torch.equal(result.latents, Pipeline(demo=True, mode="torch")(PROMPT, steps=2).latents)


def test_threads_have_streams_of_their_own():
    barrier = threading.Barrier(2)

    def stream(_):
        with side_stream() as side:
            barrier.wait(60)
            return side.cuda_stream

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(stream, range(2))
    assert first != second


@both_modes
def test_two_pipelines_on_two_threads_draw_what_each_would_alone(mode, engine_dir):
    def draw(seed):
        pipeline = Pipeline(demo=True, mode=mode, engine_dir=engine_dir, profiles="fixed")
        return [pipeline(PROMPT, steps=4, seed=seed, images=images).latents for images in (1, 2)]

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(draw, range(2)))
    for seed, latents in enumerate(together):
        assert all(map(torch.equal, latents, draw(seed)))


@both_modes
def test_a_second_gpu_draws_while_the_first_is_current(mode, engine_dir):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    pipelines = [Pipeline(demo=True, mode=mode, engine_dir=engine_dir, device=f"cuda:{index}") for index in range(2)]
    first, second = (pixels(pipeline(PROMPT, steps=4).pictures[0].image) for pipeline in pipelines)
    assert torch.cuda.current_device() == 0
    assert abs(first - second).mean() < 1


@pytest.mark.tensorrt
def test_new_sizes_get_fixed_profiles_and_old_ones_leave_the_gpu(engine_dir, caplog):
    def loaded_engines():
        gc.collect()
        return sum(type(thing) is Engine for thing in gc.get_objects())

    pipeline = Pipeline(demo=True, mode="trt", engine_dir=engine_dir, profiles="fixed", vae="torch")
    counts = []
    for width in (272, 288, 304):
        pipeline(PROMPT, steps=2, size=(256, width))
        assert pipeline.backend.notes[StepShape(2, width)].startswith("fixed profile")
        counts.append(loaded_engines())
    assert counts[2] - counts[0] <= 5

    pipeline.switch(profiles="dynamic")
    with caplog.at_level("INFO", "hydit"):
        pipeline(PROMPT, steps=2, size=(256, 304))
    assert "runs on the slower, dynamic profile: --trt-profiles is dynamic" in caplog.text
    assert pipeline.backend.notes[StepShape(2, 304)].startswith("dynamic profile")


@both_modes
def test_with_cudas_own_allocator_it_runs_without_graphs(mode, engine_dir):
    flags = ("--demo", "--infer-mode", mode, "--engine-dir", engine_dir, "--prompt", PROMPT, "--output", "picture.png")
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    reply = run(sys.executable, ROOT / "sample_t2i.py", *flags, env=variables)
    assert reply.returncode == 0, reply.stderr
    expected = Pipeline(demo=True, mode="torch")(PROMPT).pictures[0].image
    assert psnr(Image.open("picture.png"), expected) > 40
