"""Stages describe themselves, so that no backend has to."""

import ast

import pytest
import torch
import torch.nn.functional as F
from hard_model import normed_attention
from support import CPU, ROOT, TINY

from hydit.backends import float32
from hydit.backends.checks import random_arguments, relative_error
from hydit.families.hunyuandit import stages
from hydit.families.hunyuandit.calibration import quantize_block, quantize_meta_dit
from hydit.families.hunyuandit.dit import HunyuanDiT
from hydit.families.hunyuandit.random_model import random_dit
from hydit.families.hunyuandit.stages import BLOCK, BLOCK_IP_ADAPTER
from hydit.stages.layers import attend
from hydit.stages.quantization import FP8, INT8
from hydit.stages.stage import Stage, StepShape, run_eagerly

DIT = random_dit(TINY.arch, CPU, torch.float32)
STAGES = {stage.name: stage for stage in vars(stages).values() if isinstance(stage, Stage)}
for whole in (BLOCK, BLOCK_IP_ADAPTER):
    STAGES |= {part.name: part for form in whole.forms.values() for part in form.stages}


def arguments(stage):
    like = DIT.weights if stage.is_light else DIT.blocks[-1]
    return random_arguments(stage, DIT.sizes, like, StepShape(2, 6), CPU)


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_a_stage_returns_what_its_ports_say(stage):
    weights, inputs = arguments(stage)
    shapes = [tuple(output.shape) for output in run_eagerly(stage, weights, *inputs)]
    assert shapes == [port.at({"batch": 2, "seq_len": 6, **DIT.sizes}) for port in stage.outputs]


@pytest.mark.parametrize("stage", [BLOCK, BLOCK_IP_ADAPTER], ids=lambda stage: stage.name)
def test_the_halves_around_attention_make_the_whole(stage):
    def run_selected(half, weights, *inputs):
        return half(half.select(weights), *inputs)

    weights, inputs = arguments(stage)
    (whole,) = run_eagerly(stage, weights, *inputs)
    (joined,) = stage.forms["split"].function(run_selected, attend, weights, *inputs)
    assert torch.equal(joined, whole)


@pytest.mark.parametrize("stage", [BLOCK, BLOCK_IP_ADAPTER], ids=lambda stage: stage.name)
@pytest.mark.parametrize("form", [None, FP8, INT8], ids=["float32", "fp8", "int8"])
def test_the_projections_and_normed_attention_make_the_whole(stage, form):
    def run_selected(part, weights, *inputs):
        assert part in stage.forms["hopper"].stages
        assert [tensor.dtype for tensor in inputs] == [port.settled(DIT.sizes, weights).dtype for port in part.inputs]
        return part(part.select(weights), *inputs)

    like = quantize_meta_dit(HunyuanDiT.meta(DIT.arch, torch.float32), [], form) if form else DIT
    weights, inputs = random_arguments(stage, DIT.sizes, like.blocks[-1], StepShape(2, 6), CPU)
    (whole,) = run_eagerly(stage, weights, *inputs)
    (joined,) = stage.forms["hopper"].function(run_selected, normed_attention, weights, *inputs)
    assert relative_error(joined, whole) < 1e-6


@pytest.mark.parametrize("form", [FP8, INT8], ids=["fp8", "int8"])
def test_a_converted_meta_dit_has_the_tensors_of_a_real_one(form):
    def outline(block):
        return [(name, tensor.shape, tensor.dtype) for name, tensor in block.items()]

    sensitive = ["blocks.0.mlp", "blocks.1.attention"]
    peaks = {name.removesuffix(".weight"): tensor[0].abs() for name, tensor in DIT.weights.items()}
    meta = quantize_meta_dit(HunyuanDiT.meta(DIT.arch, torch.float32), sensitive, form)
    for index, block in enumerate(DIT.blocks):
        assert outline(meta.blocks[index]) == outline(quantize_block(block, index, peaks, sensitive, form))


@pytest.mark.parametrize("stage", [BLOCK, BLOCK_IP_ADAPTER], ids=lambda stage: stage.name)
def test_the_float32_reference_holds_the_mlps_activations_for_one_chunk_at_a_time(stage, monkeypatch):
    weights, inputs = arguments(stage)
    (whole,) = run_eagerly(stage, weights, *inputs)
    rows = []
    gelu = F.gelu
    monkeypatch.setattr(F, "gelu", lambda x, **options: rows.append(len(x)) or gelu(x, **options))
    monkeypatch.setattr(float32, "CHUNK_TOKENS", 4)
    (chunked,) = float32.float32_outputs(stage, weights, inputs)
    assert relative_error(chunked, whole) < 1e-6
    assert rows == [2 * 4, 2 * 2]


def test_the_tensorrt_code_names_no_tensor_or_stage_of_the_dit():
    names = {port.name for stage in STAGES.values() for port in (stage, *stage.inputs, *stage.outputs)}
    names |= {layer for stage in STAGES.values() for layer in stage.layers}
    for path in ROOT.glob("hydit/backends/tensorrt/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        imported = {node.name.lower() for node in nodes if isinstance(node, ast.alias) and node.name.isupper()}
        assert (strings | imported) & names <= {"x"}, path  # As in 2x4096.
        assert not any(text.endswith((".bias", ".weight")) for text in strings), path
