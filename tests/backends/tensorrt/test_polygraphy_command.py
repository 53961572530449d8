"""Polygraphy's own command on hydit's graphs and plans, as docs/engines.md gives it."""

import sys

import pytest
import torch
from support import built_plan, hydit, run

from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.profiles import Ranges
from hydit.backends.tensorrt.signature import signatures
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.dit import HunyuanDiT

pytestmark = pytest.mark.tensorrt


def polygraphy(*arguments):
    reply = run(sys.executable, "-c", "from polygraphy.tools import main; raise SystemExit(main())", *arguments)
    assert reply.returncode == 0, reply.stdout + reply.stderr
    return reply.stdout


@pytest.mark.slow
def test_it_lists_the_layers_of_an_exported_graph():
    assert hydit("export", "onnx", "--demo", "--precision", "fp16", "--trt-attention", "engine") == 0
    listing = polygraphy("inspect", "model", "onnx/block.onnx", "--show", "layers")
    assert "attn1.Wqkv.weight [dtype=float16" in listing
    assert "[Op: Softmax]" in listing


@pytest.mark.gpu
def test_it_runs_a_fixed_plan_and_lists_its_tensors(tmp_path):
    builder = Builder(tmp_path, torch.device("cuda", 0))
    block = signatures(HunyuanDiT.meta(Architecture(), torch.float16), "engine")[1]
    (tmp_path / "block.plan").write_bytes(built_plan(builder, block, Ranges.exactly((2, 256))))
    listing = polygraphy("run", "block.plan", "--model-type", "engine", "--trt", "--allocation-strategy", "runtime")
    assert "attn1.Wqkv.weight [dtype=float16, shape=(4224, 1408)]" in listing
    assert "y [dtype=float16, shape=(2, 256, 1408)]" in listing
