"""Agreement with outputs of Tencent's implementation, in float32."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import CPU, shared

from hydit.backends.base import Backend
from hydit.backends.checks import relative_error
from hydit.backends.denoiser import Denoiser
from hydit.backends.loaded_dit import LoadedDiT
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.checkpoint import from_state
from hydit.families.hunyuandit.conditioning import TextEmbeddings, condition
from hydit.families.hunyuandit.dit import rope_tables
from hydit.request.settings import Schedule
from hydit.sampling.loop import GuidedDenoiser, denoise
from hydit.sampling.schedule import Sampler
from hydit.sampling.step_kinds import StepKind
from hydit.stages.stage import run_eagerly
from hydit.weights.checkpoint import read_checkpoint

TEXT = ("encoder_hidden_states", "text_embedding_mask", "encoder_hidden_states_t5", "text_embedding_mask_t5")


def load(model, case):
    dit = LoadedDiT(read_checkpoint(shared(f"golden/{model}.weights.safetensors")), CPU, torch.float32).dit
    io = load_file(shared(f"golden/{model}.io.safetensors"))
    text = TextEmbeddings(*(io[f"{case}.{name}"] for name in TEXT))
    return dit, io, condition(dit, text, io.get(f"{case}.image_meta_size"))


@pytest.mark.parametrize(
    ("model", "case"),
    [
        ("v1.2", "square"),
        ("v1.2", "nonsquare"),
        ("v1.1", "square"),
        ("v1.1", "nonsquare"),
        ("v1.2_head88", "nonsquare"),
    ],
)
def test_forward(model, case):
    dit, io, conditioning = load(model, case)
    x = io[f"{case}.x"]
    output = dit.step(run_eagerly, x, io[f"{case}.t"], conditioning.for_latents(x.shape)).output
    assert relative_error(output, io[f"{case}.output"]) < 1e-5


def test_rotary_tables_of_the_standard_sizes():
    golden = load_file(shared("golden/rope_head88.safetensors"))
    sizes = {name.split(".")[0] for name in golden}
    assert len(sizes) == 10
    for size in sizes:
        height, width = map(int, size.split("x"))
        for name, table in zip(("cos", "sin"), rope_tables(height // 16, width // 16, 88), strict=True):
            rows = table[golden[f"{size}.rows"]].repeat_interleave(2, dim=1)
            assert relative_error(rows, golden[f"{size}.{name}"]) < 1e-5


@pytest.mark.parametrize("model", ["v1.2", "v1.1"])
@pytest.mark.parametrize(("run", "steps"), [("ddpm", 20), ("ddim", 20), ("dpmms", 20), ("dpmms_8step", 8)])
def test_sampling(model, run, steps):
    dit, io, conditioning = load(model, "nonsquare")
    sampler = Sampler(run.split("_")[0], Schedule(beta_end=0.03 if dit.arch.style else 0.018), steps)
    start = io["sampling.initial_noise"]
    guide = GuidedDenoiser(Denoiser(dit, Backend()), conditioning.for_latents(start.shape), 6.0, start.shape)
    noise = SimpleNamespace(initial=start, draw=iter(io["sampling.ddpm_step_noise"]).__next__)
    latents = denoise(guide, sampler, [StepKind(guided=True, cached=False)] * steps, noise)
    assert sampler.timesteps.tolist() == io[f"sampling.{run}.timesteps"].tolist()
    assert relative_error(latents, io[f"sampling.{run}.latents"]) < 1e-5


@pytest.mark.parametrize("layout", ["original", "diffusers"])
@pytest.mark.parametrize(("version", "parameters"), [("v1.1", 1_516_534_048), ("v1.2", 1_499_952_032)])
def test_full_size_manifests_load(layout, version, parameters):
    shapes = json.loads(shared(f"keys/{layout}_{version}.json").read_text())
    dit = from_state({name: torch.empty(shape, device="meta") for name, shape in shapes.items()}, "manifest")
    assert dit.arch == Architecture(style=version == "v1.1")
    assert sum(tensor.numel() for tensor in dit.weights.values()) == parameters
