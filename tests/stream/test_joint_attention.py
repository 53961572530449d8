"""What a GPU asks of the families whose references join their attention, as far as the CPU can show it."""

import shutil
from functools import partial
from pathlib import Path

import httpx
import pytest
import torch
from adapter_files import photo
from stream_models import FLUX_3, KLEIN, QWEN_1, SIZES, hard_checkpoint, step_arguments
from support import CPU, QUICK

from hydit import Pipeline
from hydit.backends.checks import relative_error
from hydit.backends.loaded_dit import LoadedDiT
from hydit.backends.tensorrt.choices import StepProfile
from hydit.backends.tensorrt.signature import Signature, engine_calls
from hydit.host.private_torch import flatten_tensors
from hydit.pictures import read_settings
from hydit.stages.stage import run_eagerly

pytestmark = pytest.mark.parametrize("name", [KLEIN, QWEN_1, FLUX_3])


def load(name):
    return LoadedDiT(hard_checkpoint(name, SIZES[name].arch, CPU), CPU, torch.float32).dit


@pytest.mark.parametrize("chunk", [0, 300])
def test_a_step_calls_just_the_engines_that_are_built_for_it_with_the_shapes_of_its_ports(name, chunk):
    dit = load(name)
    latents, timesteps, conditioning = step_arguments(name, dit, 272, [40])
    shape = dit.step_shape(latents.shape, conditioning)
    assert shape in dit.step_shapes(1, dit.token_count(latents.shape), reference=35)
    called = set()

    def matmul(stage, weights, x):
        called.add((Signature.of(stage, dit.sizes, weights), x.shape[1]))
        return stage(weights, x)

    def run(block, weights, *inputs):
        assert [tuple(tensor.shape) for tensor in inputs] == [port.at(dit.sizes | shape.sizes) for port in block.inputs]
        return block(weights, *inputs, run=matmul, chunk=chunk)

    dit.step(run, latents, timesteps, conditioning)
    bindings = StepProfile.fixed(shape._replace(chunk=chunk)).bindings(engine_calls(dit, "fused"))
    assert called == {(signature, length) for (signature, _), (_, length) in bindings}


def test_the_conditioning_of_a_longer_graph_gives_the_same_step(name):
    dit = load(name)
    latents, timesteps, conditioning = step_arguments(name, dit, 64, [40])
    step = partial(dit.step, run_eagerly, latents, timesteps)
    tensors, rebuild = flatten_tensors(dit.graph_conditionings(conditioning)[-2:][0])
    assert (
        relative_error(step(rebuild([tensor.clone() for tensor in tensors])).output, step(conditioning).output) < 1e-4
    )


def test_an_edit_in_bf16_stays_near(name, small_model):
    model = small_model(name)
    options = {"edit": [photo(100, 100)], **QUICK, "steps": 1, "guidance": 1}
    latents = Pipeline(model.root, device="cpu", precision="bf16")("a fox", **options).latents
    assert 0 < relative_error(latents, model.pipeline("a fox", **options).latents) < 0.1


def test_the_api_edits_by_instruction(name, small_model, start_site):
    shutil.copytree(small_model(name).root, "ckpts/editor")
    site = start_site(None)
    photo(256, 272).save("photo.png")
    form = {"model": "editor", "prompt": "make it red", "steps": 1, "guidance": 1}
    reply = httpx.post(
        f"{site.url}/v1/images/edits", data=form, files={"image": Path("photo.png").read_bytes()}, timeout=60
    )
    assert reply.status_code == 200, reply.text
    assert read_settings(site.results / "0.png")["pictures_used"]["edit"]["count"] == 1
