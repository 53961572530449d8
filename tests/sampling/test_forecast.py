"""Steps at which the DiT does not run."""

import itertools
from pathlib import Path

import pytest
import torch
from adapter_files import photo, save_controlnet, save_ip_adapter
from PIL import Image
from support import PROMPT

from hydit import Control, InputError, Reference, Request
from hydit.backends.checks import relative_error
from hydit.families.hunyuandit.dit import HunyuanDiT
from hydit.pictures.metrics import psnr
from hydit.request.settings import PREDICTIONS, Schedule
from hydit.request.table import DIFFUSION_SAMPLERS
from hydit.sampling.noise import RunNoise
from hydit.sampling.schedule import Sampler
from hydit.sampling.step_kinds import Forecaster, evaluated_steps


def test_evaluations_are_as_many_as_asked_and_span_the_steps():
    for steps, evaluations, power in itertools.product((2, 3, 25, 50), range(2, 52), (0.5, 1, 1.4, 3)):
        chosen = evaluated_steps(steps, evaluations, power)
        assert len(chosen) == min(steps, evaluations)
        assert (min(chosen), max(chosen)) == (0, steps - 1)


@pytest.mark.parametrize(("extrapolate", "expected"), [(False, 5), (True, 8)])
def test_holding_and_extrapolating(extrapolate, expected):
    forecaster = Forecaster(extrapolate)
    forecaster.observe(0, torch.tensor(9.0))
    assert forecaster.forecast(1) == 9
    forecaster.observe(2, torch.tensor(3.0))
    forecaster.observe(4, torch.tensor(5.0))
    assert forecaster.forecast(7) == expected


@pytest.mark.parametrize("prediction_type", PREDICTIONS)
@pytest.mark.parametrize("name", DIFFUSION_SAMPLERS)
def test_a_sampler_reads_the_forecast_back_from_its_prediction(name, prediction_type):
    schedule = Schedule(0.018, prediction_type=prediction_type)
    if (name, prediction_type) == ("euler_a", "sample"):
        with pytest.raises(InputError, match="use ddpm or euler"):
            Sampler(name, schedule, 10)
        return
    sampler = Sampler(name, schedule, 10, strength=0.7)
    clean, latents = torch.randn(2, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    noise = RunNoise([0], (4, 8, 8), torch.device("cpu"))
    sampler.model_input(latents, sampler.timesteps[0])
    for index, timestep in enumerate(sampler.timesteps):
        latents, read = sampler.step(sampler.prediction_for(clean, latents, index), timestep, latents, noise)
        assert torch.allclose(read, clean, atol=1e-3)


@pytest.mark.parametrize("sampler", DIFFUSION_SAMPLERS)
@pytest.mark.slow
def test_the_dit_runs_that_often_and_the_picture_stays_near(sampler, demo, monkeypatch):
    options = {"steps": 20, "sampler": sampler, "seed": 1}
    exact = demo(PROMPT, **options)
    calls = []
    step = HunyuanDiT.step
    monkeypatch.setattr(HunyuanDiT, "step", lambda *arguments: calls.append(1) or step(*arguments))
    done = []
    skipping = demo.generate(Request(PROMPT, evaluations=10, **options), lambda count, total: done.append(count))
    assert (len(calls), done) == (10, list(range(1, 21)))
    assert 22 < psnr(skipping.pictures[0].image, exact.pictures[0].image) < 70


def test_enough_evaluations_change_nothing(pipeline):
    options = {"size": (256, 256), "steps": 3}
    assert torch.equal(pipeline("a", evaluations=9, **options).latents, pipeline("a", **options).latents)


def test_with_every_adapter_and_the_step_cache(demo):
    picture = photo()
    options = {
        "control": Control(picture, model=save_controlnet(Path("canny.pt"), demo.config.checkpoint.arch)),
        "reference": Reference(picture, model=save_ip_adapter(Path("ip"), demo.config.checkpoint.arch)),
        "image": picture,
        "mask": Image.linear_gradient("L").point(lambda level: 255 * (level > 127)),
        "cache_interval": 2,
        "guidance_interval": (200, 900),
        "sampler": "ddim",
        "steps": 12,
    }
    whole, skipping = (demo(PROMPT, evaluations=count, **options).latents for count in (None, 8))
    assert torch.equal(skipping[..., :16, :], whole[..., :16, :])
    assert 0 < relative_error(skipping, whole) < 0.3


@pytest.mark.parametrize("name", ["dpmms_karras", "euler_karras", "unipc_karras"])
def test_karras_timesteps_that_repeat_still_lead_to_the_clean_latents(name):
    sampler = Sampler(name, Schedule(0.018), 500, strength=0.1)
    clean, start = torch.randn(2, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    latents = sampler.noised(clean, start, 0)
    for index, timestep in enumerate(sampler.timesteps):
        sampler.model_input(latents, timestep)
        latents, _ = sampler.step(sampler.prediction_for(clean, latents, index), timestep, latents, None)
    assert (latents - clean).abs().max() < 0.15
