"""The commands as users type them."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import QUICK_FLAGS, ROOT, hydit, run

from hydit.cli import COMMANDS
from hydit.pictures import read_settings
from hydit.pipeline.generation import guided_denoiser


@pytest.mark.parametrize("layout", ["tiny_root", "upstream_root"])
def test_a_picture_from_each_layout(layout, request, capsys):
    root = request.getfixturevalue(layout)
    flags = ("--image-size", 256, 304, "--batch-size", 2, "--count", 2, "--seed", 0, "--negative", "")
    assert hydit("sample", "--model-root", root, *QUICK_FLAGS, *flags) == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == [f"results{os.sep}{n}.png (seed {n})" for n in range(4)]
    assert re.search(
        r"Backend: torch.*2/2.*Seconds: start .* import .* load .* sample .* decode .* save", err, re.DOTALL
    )
    assert Image.open("results/3.png").size == (304, 256)
    assert (
        read_settings("results/3.png")["request"].items() >= {"prompt": "一只小猫", "negative": "", "seed": 3}.items()
    )


def test_upstreams_flags_keep_their_meaning(upstream_root, capsys):
    flags = """--no-enhance --load-4bit --load-key ema --use-fp16 --learn-sigma --model-root {} --qk-norm --norm layer
        --text-states-dim 32 --text-len 77 --text-states-dim-t5 32 --text-len-t5 256 --size-cond 512 768 --extra-fp16
        --beta-start 0.001 --beta-end 0.02 --noise-schedule linear --predict-type epsilon --sampler dpmms --cfg-scale 3
        --infer-mode torch --results-dir elsewhere"""
    assert hydit("sample", *flags.format(upstream_root).split(), *QUICK_FLAGS) == 0
    settings = read_settings("elsewhere/0.png")
    assert list(settings["schedule"].values())[:4] == [0.02, 0.001, "linear", "epsilon"]
    assert settings["request"].items() >= {"size_cond": [512, 768], "sampler": "dpmms", "guidance": 3}.items()
    assert "--load-4bit has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image-size 1000", "use 992 or 1008"),
        ("--image-size 256 4096", "width is 4096; give a whole number from 256 to 2752"),
        ("--image-size 256 256 256", "has 3 numbers"),
        ("--batch-size 5", "from 1 to 4"),
        ("--infer-steps 0", "from 1 to 500"),
        ("--seed -2", "seed is -2"),
        ("--cfg-scale nan", "guidance is nan"),
        ("--count 0", "--count is 0"),
        ("--prompt " + "x" * 20_001, "the limit is 20000"),
        ("--prompt \udcff", "UTF-8"),
        ("--beta-end 0.0001", "the limit is 0.0001"),
        ("--cache-interval 0", "from 1 to 20"),
        ("--guidance-interval 600 500", "from 600 to 1000"),
        ("--device tpu", "give cpu, cuda or cuda:N"),
        ("--device cuda:99", "PyTorch sees"),
        ("--infer-mode trt", "needs an NVIDIA GPU"),
        ("--infer-mode fa", "needs an NVIDIA GPU"),
        ("--model-root nowhere", "does not exist"),
        ("--dit-weight nothing.pt", "no DiT at nothing.pt"),
        ("--load-key module", "has one DiT"),
        ("--results-dir file/below", "choose another --results-dir"),
        ("--precision int8 --scales file", "not a calibration file"),
        ("--enhance --enhance-model .", "cannot load . as a chat model"),
        ("--lora-ckpt jade", "hydit download jade"),
        ("--lora file:11", "the strength of file is 11.0"),
        ("--lora file", "cannot read"),
        ("--image file", "not a picture"),
        ("--mask file", "give the image too"),
        ("--control-type pose", "give --condition-image-path too"),
        ("--condition-image-path file --control-weight [i*2]", "give one number, or 19"),
        ("--i-scale 2", "give --ref-image-path too"),
        ("--norm rms", "cannot be honoured"),
        ("--no-fp16 --precision bf16", "contradicts"),
        ("--use-style-cond", "v1.2 weights say False"),
        ("--no-learn-sigma", "weights say True"),
        ("--text-len 64", "weights say 77"),
        ("--model DiT-g/2", "6 blocks of width 48"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_bad_input(flags, message, tiny_root, capsys):
    Path("file").touch()
    assert hydit("sample", "--model-root", tiny_root, *QUICK_FLAGS, *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().rglob("*.png"))


@pytest.mark.parametrize(
    "command", [["-m", "hydit"], [ROOT / "sample_t2i.py"], *(["-m", "hydit", c] for c in COMMANDS)]
)
def test_help_imports_no_library_and_no_family(command):
    reply = run(sys.executable, "-X", "importtime", *command, "--help", cwd=ROOT)
    assert reply.stdout.startswith("usage: hydit")
    assert not re.search(r"\| +(torch|numpy|hydit.families.hunyuandit)$", reply.stderr, re.MULTILINE)


@pytest.mark.slow
def test_bench_compares_with_a_peer_from_the_same_run(capsys):
    flags = ("bench", "--demo", "--device", "cpu", "--repeats", 1, "--infer-steps", 2, "--rows", "torch", "diffusers")
    assert hydit(*flags, "--cases", "256x256", "2x256x272@3", "--json") == 0
    results = json.loads(capsys.readouterr().out)
    assert results["peer"] == "diffusers, eager"
    _, ours, _, theirs = results["rows"]
    assert ours["case"] == theirs["case"] == "2 x 256x272, 3 steps"
    assert ours["step_speedup"] == pytest.approx(theirs["step_ms"] / ours["step_ms"])
    assert ours["images_per_second"] == pytest.approx(2 / ours["warm_seconds"])
    assert hydit(*flags, "--cpu") == 0
    assert re.search(r"^- Hardware: the CPU.*\| TFLOP/s \|.*\n\| cpu \|", capsys.readouterr().out, re.DOTALL)


def test_bench_gives_each_eight_bit_row_its_distance_from_sixteen_bits(z_root, capsys):
    flags = ("--model-root", z_root, "--device", "cpu", "--repeats", 1, "--cases", "256x256@2")
    assert hydit("bench", *flags, "--rows", "torch+int8", "torch", "--json") == 0
    narrow, wide = json.loads(capsys.readouterr().out)["rows"]
    assert 25 < narrow["psnr"] < 70
    assert wide["psnr"] is None


@pytest.mark.slow
def test_bench_times_whole_commands(tiny_root, capsys):
    flags = ("--model-root", tiny_root, "--device", "cpu", "--repeats", 1, "--cases", "256x256@2", "--json")
    assert hydit("bench", "--whole-command", *flags) == 0
    ours, theirs = json.loads(capsys.readouterr().out)["rows"]
    assert (ours["row"], theirs["row"]) == ("torch", "diffusers, eager")
    assert ours["command_speedup"] == pytest.approx(theirs["command_seconds"] / ours["command_seconds"])


def test_cache_dit_skips_blocks_in_its_row(demo, monkeypatch):
    pytest.importorskip("cache_dit")
    from hydit import Request
    from hydit.tools.bench.contenders import DiffusersContender

    monkeypatch.setattr(torch.nn.Module, "compile", lambda self, **_: None)
    contender = DiffusersContender(demo.config.files, demo.device, "cache-dit")
    calls = []
    contender.pipe.transformer.blocks[-1].ff.register_forward_hook(lambda *_: calls.append(1))
    assert not contender(Request("a red star", steps=50)).whole_steps
    assert 0 < len(calls) < 50


def test_phases_are_shown_and_add_up(tiny_root):
    reply = run(sys.executable, ROOT / "sample_t2i.py", "--model-root", tiny_root, *QUICK_FLAGS)
    assert re.search("Importing.*Loading.*Preparing.*Encoding.*Sampling.*Decoding", reply.stderr, re.DOTALL)
    *phases, total = map(float, re.findall(r"\d+\.\d+", reply.stderr.split("Seconds:")[1]))
    assert sum(phases) == pytest.approx(total, abs=0.05)


@pytest.mark.parametrize(
    "flags",
    [
        "--whole-command --rows compiled",
        "--rows onnx",
        "--rows torchao --device cpu",
        "--rows fa+fp4",
        "--rows compiled+fp8",
        "--cases 1024",
        "--cases 256x256@1",
    ],
)
def test_bad_benchmarks(flags, capsys):
    assert hydit("bench", "--demo", *flags.split()) == 2
    assert capsys.readouterr().err.startswith("error: ")


def test_counted_operations_are_those_that_run(pipeline):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from hydit import Request
    from hydit.sampling.step_kinds import StepKind

    guide = guided_denoiser(pipeline.model, pipeline.resolve(Request("", size=(256, 512))))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        guide(torch.zeros(guide.shape), 1.0, StepKind(guided=True, cached=False))
    assert pipeline.config.checkpoint.arch.step_flops(2, 512) == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.tensorrt
@pytest.mark.slow
def test_doctor_gives_a_remedy_for_a_fault(tiny_copy, capsys):
    (tiny_copy / "vae/config.json").unlink()
    assert hydit("doctor", "--model-root", tiny_copy) == 1
    out = capsys.readouterr().out
    assert re.search(r"ok +TensorRT .* built", out)
    assert re.search(r"FAULT +Weights.*vae/config.json.*hydit download", out, re.DOTALL)


def test_the_scripts_can_start_with_the_standard_library_alone():
    """They then enter the installed environment."""
    reply = run(sys.executable, "-S", "-c", "import hydit.cli, hydit.install.activation", cwd=ROOT)
    assert reply.returncode == 0, reply.stderr
