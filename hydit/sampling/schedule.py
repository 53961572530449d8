"""The samplers of diffusion models, which are diffusers' schedulers, and the choice of a job's sampler."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hydit.errors import InputError
from hydit.request.request import Job, running_steps
from hydit.request.settings import NOISY_SAMPLERS, FlowSchedule, Schedule
from hydit.sampling.flow import FlowSampler
from hydit.sampling.noise import RunNoise


def _scheduler(solver: str, schedule: Schedule, is_karras: bool) -> Any:
    import diffusers

    config = {name: value for name, value in vars(schedule).items() if value is not None}
    set_alpha_to_one = config.pop("set_alpha_to_one")
    if solver == "dpmms":
        config.setdefault("final_sigmas_type", "sigma_min")
        return diffusers.DPMSolverMultistepScheduler(**config, use_karras_sigmas=is_karras)
    if solver == "unipc":
        return diffusers.UniPCMultistepScheduler(**config, use_karras_sigmas=is_karras)
    if solver == "euler":
        return diffusers.EulerDiscreteScheduler(**config, use_karras_sigmas=is_karras)
    config.pop("final_sigmas_type", None)
    if solver == "euler_a" and schedule.prediction_type == "sample":
        raise InputError("the sampler euler_a cannot take --predict-type sample; use ddpm or euler")
    if solver == "euler_a":
        return diffusers.EulerAncestralDiscreteScheduler(**config)
    if solver == "ddim":
        return diffusers.DDIMScheduler(**config, set_alpha_to_one=set_alpha_to_one, clip_sample=False)
    if schedule.timestep_spacing in (None, "leading"):
        # On these timesteps DDIM with eta 1 is DDPM, and unlike DDPMScheduler it takes its noise as an argument.
        return diffusers.DDIMScheduler(**config, clip_sample=False)
    return diffusers.DDPMScheduler(**config, clip_sample=False)


class Sampler:
    """One run of a diffusion scheduler. Its tables stay on the host, so a step never waits for the GPU."""

    samples_image = False
    """Whether an input picture's latents are a sample of the VAE's distribution, and not its mean."""

    def __init__(self, name: str, schedule: Schedule, steps: int, strength: float = 1.0) -> None:
        """Only the last `strength` of the steps run."""
        self.name = name
        self._solver = name.removesuffix("_karras")
        self._is_karras = name != self._solver
        self.scheduler = _scheduler(self._solver, schedule, self._is_karras)
        self.scheduler.set_timesteps(steps)
        self.timesteps: Tensor = self.scheduler.timesteps[-running_steps(steps, strength) :]
        self._first = len(self.scheduler.timesteps) - len(self.timesteps)
        if self._is_karras:  # Its timesteps can repeat, so the scheduler cannot tell its place from one.
            self.scheduler.set_begin_index(self._first)
        self.is_whole = strength == 1  # Just under 1 every step runs too, but from the noised picture.

    @property
    def stochastic(self) -> bool:
        return self.name in NOISY_SAMPLERS

    def start(self, noise: Tensor) -> Tensor:
        return noise * self.scheduler.init_noise_sigma

    @cached_property
    def _levels(self) -> list[tuple[float, float]]:
        if self._is_karras:
            sigmas = self.scheduler.sigmas[self._first : -1].tolist()
            scales = [1.0 if self._solver == "euler" else 1 / math.hypot(1, sigma) for sigma in sigmas]
            return [*((scale, scale * sigma) for scale, sigma in zip(scales, sigmas, strict=True)), (1.0, 0.0)]
        ones = torch.ones(len(self.timesteps))
        zeros = torch.zeros(len(self.timesteps))
        signal = self.scheduler.add_noise(ones, zeros, self.timesteps).tolist()
        noise = self.scheduler.add_noise(zeros, ones, self.timesteps).tolist()
        return [*zip(signal, noise, strict=True), (1.0, 0.0)]

    def noised(self, clean: Tensor, noise: Tensor, index: int) -> Tensor:
        """`clean` as step `index` would be given it. After the last step, that is `clean` itself."""
        signal_level, noise_level = self._levels[index]
        return signal_level * clean + noise_level * noise

    def prediction_for(self, clean: Tensor, latents: Tensor, index: int) -> Tensor:
        """Return what the DiT would say at step `index` if it took `latents` for a noised `clean`."""
        kind = self.scheduler.config.prediction_type
        if kind == "sample":
            return clean
        signal_level, noise_level = self._levels[index]
        epsilon = (latents - signal_level * clean) / noise_level
        if kind == "epsilon":
            return epsilon
        return (signal_level * epsilon - noise_level * clean) / math.hypot(signal_level, noise_level)

    def model_input(self, latents: Tensor, timestep: Tensor) -> Tensor:
        return self.scheduler.scale_model_input(latents, timestep)

    def step(self, prediction: Tensor, timestep: Tensor, latents: Tensor, noise: RunNoise) -> tuple[Tensor, Tensor]:
        """Return the next latents, and the present guess at the final ones."""
        extra: dict[str, Any] = {}
        if self.name == "ddpm" and self.scheduler.config.timestep_spacing == "leading":
            extra = {"eta": 1.0, "variance_noise": noise.draw()}
        elif self.stochastic:
            extra = {"generator": noise.generators}
        output = self.scheduler.step(prediction, timestep, latents, **extra)
        is_multistep = self._solver in ("dpmms", "unipc")
        return output.prev_sample, self.scheduler.model_outputs[-1] if is_multistep else output.pred_original_sample


def sampler_for(job: Job, schedule: Schedule | FlowSchedule) -> Sampler | FlowSampler:
    if isinstance(schedule, FlowSchedule):
        return FlowSampler(job, schedule)
    return Sampler(job.sampler, schedule, job.steps, job.strength)
