"""On a real GPU: the demo's pictures on each backend, and the machinery that makes them fast."""

import json
import os
import re
import statistics
import sys

import pytest
import torch
from support import ROOT, hydit, plant_outliers, run
from torch.profiler import ProfilerActivity, profile

from demo.evaluate import LANGUAGES, draw_held_out, percent_right
from hydit import Pipeline
from hydit.backends.checks import random_arguments
from hydit.backends.findings import stored_timings
from hydit.backends.tensorrt.engine import EngineDecoder
from hydit.components.graphs import side_stream
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.calibration import quantize_meta_dit
from hydit.families.hunyuandit.dit import HunyuanDiT
from hydit.families.hunyuandit.stages import BLOCK
from hydit.pictures.metrics import psnr
from hydit.stages.quantization import BY_NAME
from hydit.stages.stage import StepShape

pytestmark = pytest.mark.gpu
both_modes = pytest.mark.parametrize("mode", [pytest.param("trt", marks=pytest.mark.tensorrt), "fa"])
lacks_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)
eight_bits = pytest.mark.parametrize(
    "precision", [pytest.param("fp8", marks=pytest.mark.skipif(lacks_fp8, reason="this GPU has no FP8")), "int8"]
)


def pictures(rounds=1, **settings):
    """Four of each built-in prompt in each round."""
    pipeline = Pipeline(demo=True, **settings)
    prompts = rounds * pipeline.config.defaults.prompts
    results = (pipeline(prompt, seed=4 * index, images=4) for index, prompt in enumerate(prompts))
    return [picture.image for result in results for picture in result.pictures]


@pytest.fixture(scope="module")
def distance():
    reference = pictures(mode="torch", precision="fp32")
    return lambda **settings: statistics.median(map(psnr, reference, pictures(**settings)))


@both_modes
def test_sixteen_bits(mode, distance, engine_dir):
    decibels = distance(mode=mode, engine_dir=engine_dir)
    print(f"{mode} fp16: {decibels:.1f} dB")
    assert decibels >= 40


@both_modes
@eight_bits
def test_eight_bits_with_and_without_outliers(mode, precision, distance, engine_dir, tmp_path):
    settings = {"mode": mode, "precision": precision, "engine_dir": engine_dir, "attention": "split", "vae": "torch"}
    plain = distance(**settings)
    planted = distance(**settings, dit_weight=plant_outliers(tmp_path / "dit.safetensors"))
    print(f"{mode} {precision}: {plain:.1f} dB, and {planted:.1f} dB with outliers")
    assert plain >= 30
    assert planted >= plain - 6.02  # Twice the error.


@both_modes
def test_presets_stay_near_exact(mode, engine_dir):
    """Over 256 pictures, since turbo's range from under 20 dB to over 30."""
    settings = {"mode": mode, "engine_dir": engine_dir, "attention": "split", "vae": "torch"}
    exact, *others = (pictures(8, **settings, preset=preset) for preset in ("exact", "fast", "turbo"))
    fast, turbo = (statistics.median(map(psnr, exact, other)) for other in others)
    print(f"{mode}: fast is {fast:.1f} dB from exact, and turbo {turbo:.2f} dB")
    assert fast >= 30
    assert turbo >= 25


@both_modes
def test_turbo_draws_what_was_asked(mode, engine_dir):
    def marks(preset):
        pipeline = Pipeline(demo=True, mode=mode, preset=preset, engine_dir=engine_dir, attention="split", vae="torch")
        return [percent_right([pair]) for language in LANGUAGES for pair in draw_held_out(pipeline, language, 16)]

    exact = statistics.mean(marks("exact"))
    turbo = statistics.mean(marks("turbo"))
    print(f"{mode}: of 1024, exact has {exact:.1f}% right and turbo {turbo:.1f}%")
    assert exact - turbo <= 2


@both_modes
@eight_bits
def test_eight_bit_kernels_really_run(mode, precision, engine_dir):
    """A silent fall-back would run a block's six products in the kernels that the 16-bit block uses."""
    from hydit.backends.choose import choose_backend
    from hydit.request.settings import Settings

    gpu = torch.device("cuda", 0)
    plain = HunyuanDiT.meta(Architecture(), torch.float16)
    plain.device = gpu
    backend = choose_backend(Settings(mode=mode, engine_dir=engine_dir, attention="split"), plain, (1024, 1024))

    def products(dit):
        with side_stream():
            runner = backend.runner(dit, StepShape(2, 4096))
            weights, inputs = random_arguments(BLOCK, dit.sizes, dit.blocks[0], StepShape(2, 4096), gpu)
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                runner(BLOCK, weights, *inputs)
                torch.cuda.synchronize()
        return [event.name for event in profiler.events() if re.search("matmul|nvjet|gemm(?!_mha)", event.name, re.I)]

    wide = products(plain)
    narrow = products(quantize_meta_dit(plain, [], BY_NAME[precision]))
    print(mode, precision, sorted(set(narrow) - set(wide)))
    assert sum(name not in wide for name in narrow) == 6


@pytest.mark.tensorrt
def test_auto_measures_once_and_every_choice_follows_a_stored_timing(tmp_path, caplog):
    engine_dir = tmp_path / "engines"
    with caplog.at_level("INFO", "hydit"):
        chosen = {Pipeline(demo=True, engine_dir=engine_dir).backend.name for _ in range(2)}
    assert caplog.text.count("Timing fa") == 1
    pipeline = Pipeline(demo=True, mode="trt", engine_dir=engine_dir)
    pipeline("a red star on a white background")

    def winner(is_wanted):
        (times,) = (times for name, times in stored_timings(engine_dir).items() if is_wanted(name, times))
        assert len(times) >= 2
        return min(times, key=times.get)

    assert chosen == {winner(lambda _, times: "fa" in times)}
    engine_won = winner(lambda name, _: name.startswith("decode-")) == "engine"
    assert isinstance(pipeline.backend.decoder(pipeline.model.vae, (256, 256)), EngineDecoder) == engine_won
    assert winner(lambda name, _: name.startswith("block-")) in pipeline.backend.notes[StepShape(2, 256)].split(";")[0]
    assert json.loads((engine_dir / "usage.json").read_text())["2x256x256"] >= 1


@pytest.mark.tensorrt
def test_verify_and_doctor(engine_dir, capsys):
    assert (
        hydit("verify", "--demo", "--infer-mode", "trt", "--trt-vae", "engine", "--layers", "--engine-dir", engine_dir)
        == 0
    )
    assert hydit("doctor", "--demo", "--engine-dir", engine_dir) == 0
    assert "built and ran tiny engines" in capsys.readouterr().out


def test_a_new_size_in_a_second_process_compiles_nothing(tmp_path):
    def compiled_after(*flags):
        variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
        reply = run(sys.executable, ROOT / "sample_t2i.py", "--demo", "--infer-mode", "fa", *flags, env=variables)
        assert reply.returncode == 0, reply.stderr
        return {path: path.stat().st_mtime for path in tmp_path.rglob("*.cubin")}

    first = compiled_after()
    assert first
    assert compiled_after("--image-size", 272, 368, "--batch-size", 3, "--cfg-scale", 1) == first
