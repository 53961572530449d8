"""The samplers of flow models, their spacing and their shift, and Qwen-Image 2.1 Turbo's listed sigmas."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from comfyui_files import make_comfyui
from PIL import Image
from stream_models import QWEN, stock_picture, stock_pipeline
from support import CPU, QUICK, QUICK_FLAGS, hydit, pixels
from z_models import levels

from hydit import InputError, Pipeline, Request
from hydit.catalog import family_named
from hydit.families.qwen_image import TURBO_SIGMAS
from hydit.models.locate import locate
from hydit.pictures import read_settings
from hydit.request.settings import FlowSchedule
from hydit.request.table import FLOW_SAMPLERS
from hydit.sampling.flow import FlowSampler
from hydit.sampling.noise import RunNoise

DEVIATION = 0.5


def sampler_for(schedule=None, **options):
    job = Request("", **options).resolve(family_named("Z-Image").defaults)
    return FlowSampler(job, schedule or FlowSchedule(shift=3.0))


def sampled(name, steps):
    """Return the noise, and what a perfect model of normal data makes of it. Exactly, that is noise * DEVIATION."""
    sampler = sampler_for(sampler=name, steps=steps)
    noise = RunNoise([0], (4, 64, 64), CPU)
    latents = noise.initial
    for timestep in sampler.timesteps:
        sigma = float(timestep) / 1000
        clean = latents * (1 - sigma) * DEVIATION**2 / ((1 - sigma) ** 2 * DEVIATION**2 + sigma**2)
        latents, _ = sampler.step((latents - clean) / sigma, timestep, latents, noise)
    return noise.initial, latents


@pytest.mark.parametrize("name", FLOW_SAMPLERS)
def test_each_sampler_solves_the_flow_and_those_of_second_order_do_better_than_euler(name):
    def error(name, steps):
        noise, latents = sampled(name, steps)
        return abs(latents.std() / noise.std() / DEVIATION - 1)

    assert error(name, 200) < 0.05 and error(name, 200) < error(name, 10) / 3
    if name in ("res_multistep", "dpmms", "unipc"):
        assert error(name, 40) < error("euler", 40) / 2
    noise, latents = sampled(name, 20)
    is_along_the_noise = torch.cosine_similarity(noise.flatten(), latents.flatten(), 0) > 0.999
    assert is_along_the_noise == (name != "euler_a")


@pytest.mark.parametrize("name", FLOW_SAMPLERS)
def test_each_takes_the_models_own_sigmas_and_draws_from_a_picture_too(name, z_pipeline):
    assert torch.equal(sampler_for(sampler=name).timesteps, sampler_for().timesteps)
    options = {"sampler": name, "size": (256, 256), "steps": 4, "image": Image.new("RGB", (256, 256)), "strength": 0.7}
    first, again = (z_pipeline("a fox", **options).latents for _ in range(2))
    assert torch.equal(first, again)


def test_beta_spacing_has_the_distributions_quantiles():
    """The values are those of scipy.stats.beta.ppf(1 - arange(8) / 8, 0.6, 0.6)."""
    quantiles = np.array([1.0, 0.942844, 0.82432, 0.670619, 0.5, 0.329381, 0.17568, 0.057156])
    timesteps = sampler_for(steps=8, spacing="beta").timesteps
    np.testing.assert_allclose(timesteps, 1000 * 3 * quantiles / (1 + 2 * quantiles), atol=0.05)


def test_the_shift_is_a_field_that_is_swept_recorded_and_restored(z_root, z_pipeline):
    assert hydit("sample", "--model-root", z_root, "--prompt", "a fox", *QUICK_FLAGS, "--sweep", "shift=3,7") == 0
    own, shifted = (Image.open(f"results/{index}.png") for index in (0, 1))
    assert own.tobytes() == z_pipeline("a fox", **QUICK).pictures[0].image.tobytes() != shifted.tobytes()
    overridden = Pipeline(z_root, device="cpu", schedule={"shift": 7.0})
    assert shifted.tobytes() == overridden("a fox", **QUICK).pictures[0].image.tobytes()
    assert "Shift: 7," in shifted.text["parameters"]
    assert hydit("sample", "--from", "results/1.png", "--device", "cpu") == 0
    assert Image.open("results/2.png").tobytes() == shifted.tobytes()
    assert hydit("sample", "--demo", "--shift", 3, *QUICK_FLAGS) == 2


def test_qwen_turbo_takes_its_listed_sigmas_from_its_folder_and_alone(small_model):
    base = small_model(QWEN).root
    root = Path(shutil.copytree(base, "turbo"))
    for name, change in (
        ("model_index.json", {"sample_sigmas": TURBO_SIGMAS}),
        ("scheduler/scheduler_config.json", {"use_dynamic_shifting": False, "shift_terminal": None}),
    ):
        (root / name).write_text(json.dumps(json.loads((root / name).read_text()) | change))
    ours = Pipeline(root, device="cpu")("a fox").pictures[0].image
    assert levels(pixels(ours), stock_picture(stock_pipeline(QWEN, root), "a fox", steps=8)) <= 2

    dit = make_comfyui("ComfyUI", base) / "diffusion_models/qwen_image_2.1_bf16.safetensors"
    dit = dit.rename(dit.with_stem("qwen_image_2.1_turbo_int8_convrot"))
    assert hydit("sample", "--model-root", dit, "--prompt", "a fox", "--image-size", 256, "--device", "cpu") == 0
    assert (read_settings("results/0.png")["request"]["steps"], Image.open("results/0.png").tobytes()) == (
        8,
        ours.tobytes(),
    )
    with pytest.raises(InputError, match=r"give --model-root qwen-image-2\.1-turbo"):
        locate(base, dit)


@pytest.mark.parametrize("size", [(2048, 2048), (1792, 2400), (1696, 2528), (1536, 2752)])
def test_qwens_recommended_sizes_are_taken_and_the_engines_reach_them(size):
    from hydit.backends.tensorrt.profiles import Profiles

    for sides in (size, size[::-1]):
        family_named(QWEN).features.require_request(Request("", size=sides))
    assert size[0] * size[1] // 256 <= Profiles().max_tokens
    with pytest.raises(InputError, match="the limit is the area of 2400x1792"):
        Request("", size=(2048, 2400))
