"""The denoising loop. It does not know which backend it calls."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hydit.sampling.forecast import Forecaster
from hydit.sampling.guidance import GuidedDenoiser
from hydit.sampling.monitor import Progress, StepMonitor
from hydit.sampling.noise import RunNoise
from hydit.sampling.plan import StepKind
from hydit.sampling.schedule import Sampler


class InitImage(NamedTuple):
    """A picture to start from."""

    latents: Tensor
    keep: Tensor | None
    """True at each latent with no masked pixel."""


def denoise(
    guided: GuidedDenoiser,
    sampler: Sampler,
    plan: Sequence[StepKind],
    noise: RunNoise,
    progress: Progress | None = None,
    init: InitImage | None = None,
    preview: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """The final latents, which stay in float32 throughout. `preview` is shown each step's guess at them."""
    if init is None or sampler.is_whole:
        latents = sampler.start(noise.initial)
    else:
        latents = sampler.noised(init.latents, noise.initial, 0)
    forecaster = Forecaster(extrapolate=not sampler.stochastic)
    monitor = StepMonitor(sampler.timesteps, latents.device, progress)
    for index, (timestep, kind) in enumerate(zip(sampler.timesteps, plan, strict=True)):
        if kind.skipped:
            prediction = sampler.prediction_for(forecaster.forecast(index), latents, index)
        else:
            prediction = guided(sampler.model_input(latents, timestep), float(timestep), kind)
        latents, clean = sampler.step(prediction, timestep, latents, noise)
        if not kind.skipped:
            forecaster.observe(index, clean)
        if init and init.keep is not None:
            kept = sampler.noised(init.latents, noise.initial, index + 1)
            latents = torch.where(init.keep, kept, latents)
        monitor.submit(index, latents)
        if preview:
            preview(clean)
    monitor.finish()
    return latents
