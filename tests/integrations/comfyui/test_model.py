"""The node's own logic, which needs no ComfyUI."""

import sys

import pytest
import torch
from adapter_files import random_tensors
from support import TINY, run

from hydit import InputError
from hydit.backends.checks import relative_error
from hydit.families.hunyuandit.checkpoint import HunyuanCheckpoint
from hydit.families.hunyuandit.comfyui import DiffusionModel
from hydit.families.hunyuandit.hosted import HostedHunyuanDiT
from hydit.request.settings import Settings


@pytest.fixture
def model():
    model = DiffusionModel(torch.nn.Linear(2, 3))
    model.hosted = HostedHunyuanDiT(
        HunyuanCheckpoint(TINY.arch, random_tensors(TINY.arch.shapes(), 0)), Settings(mode="torch")
    )
    return model


def call(batch=1, size=(6, 8), bert=77, t5=256):
    torch.manual_seed(0)
    return {
        "x": torch.randn(batch, 4, *size),
        "t": torch.rand(batch) * 999,
        "context": torch.randn(batch, bert, 32),
        "text_embedding_mask": torch.ones(batch, bert),
        "encoder_hidden_states_t5": torch.randn(batch, t5, 32),
        "text_embedding_mask_t5": torch.ones(batch, t5),
    }


def test_it_has_the_stock_models_names_and_none_of_its_parameters(model):
    assert list(torch.nn.ModuleDict({"diffusion_model": model}).state_dict()) == [
        "diffusion_model.weight",
        "diffusion_model.bias",
    ]
    assert model.out_features == 3
    assert not list(model.parameters())


def test_a_batch_past_the_engines_limit_gives_each_rows_own_result(model):
    arguments = call(batch=10)
    samples = list(torch.randn(TINY.arch.skips, 10, 12, TINY.arch.dim))
    together = model(**arguments, control={"output": samples, "input": []})
    last = {name: tensor[9:] for name, tensor in arguments.items()}
    assert relative_error(model(**last, control={"output": [sample[9:] for sample in samples]}), together[9:]) < 1e-5
    assert relative_error(model(**last), together[9:]) > 1e-2


def test_an_odd_size_wraps_round(model):
    arguments = call(size=(5, 7))
    wrapped = arguments["x"][:, :, [0, 1, 2, 3, 4, 0]][..., [0, 1, 2, 3, 4, 5, 6, 0]]
    assert torch.equal(model(**arguments), model(**arguments | {"x": wrapped})[:, :, :5, :7])


@pytest.mark.parametrize(("name", "row"), [("context", 3), ("context", 150), ("encoder_hidden_states_t5", 290)])
def test_every_chunk_of_a_long_prompt_counts(model, name, row):
    arguments = call(bert=154, t5=300)
    before = model(**arguments)
    arguments[name][:, row] *= 50
    assert relative_error(model(**arguments), before) > 1e-5


def test_changed_weights_leave_no_trace_and_survive_unloading(model):
    plain = model(**call())
    name = "blocks.1.attn1.Wqkv.weight"
    model.hosted.change({name: 2 * model.hosted.checkpoint.weights[name]}, {})
    changed = model(**call())
    model.unload()
    assert torch.equal(model(**call()), changed)
    assert not torch.equal(changed, plain)
    model.hosted.change({}, {})
    assert torch.equal(model(**call()), plain)


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"transformer_options": {"patches": {"attn1_patch": [print]}}}, "the patch attn1_patch"),
        ({"transformer_options": {"patches_replace": {"dit": {("double_block", 2): print}}}}, "double_block', 2"),
        ({"transformer_options": {"wrappers": {"diffusion_model": {"easycache": [print]}}}}, "wrapper easycache"),
        ({"control": {"middle": [torch.ones(1)]}}, "ControlNet's middle samples"),
        ({"control": {"output": [torch.ones(1)]}}, "1 ControlNet samples"),
        ({"y": torch.ones(1)}, "the condition y"),
        (call(bert=20), "pad it to 77"),
    ],
)
def test_what_cannot_run_is_named(model, more, name):
    with pytest.raises(InputError, match=name):
        model(**call() | more)


def test_it_needs_neither_diffusers_nor_accelerate():
    script = """
import sys
sys.modules.update(diffusers=None, accelerate=None)
import hydit.families.hunyuandit.comfyui
"""
    reply = run(sys.executable, "-c", script)
    assert reply.returncode == 0, reply.stderr
