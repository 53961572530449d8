"""Seeded noise that is the same on every device and in every batch, and diffusers' schedulers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hydit.errors import InputError
from hydit.request.request import Job, running_steps
from hydit.request.settings import NOISY_SAMPLERS, FlowSchedule, Schedule
from hydit.request.sizes import token_count


class RunNoise:
    """All the noise of one run, in the order that the model's reference draws it.

    That is a sample of the input picture's latents, the initial latents, a ControlNet's hint, and then each step's.
    """

    def __init__(
        self,
        seeds: Sequence[int],
        shape: Sequence[int],
        device: torch.device,
        has_hint: bool = False,
        samples_image: bool = False,
    ) -> None:
        """Each draw is [len(seeds), *shape], and each row has a CPU generator of its own."""
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._shape = (len(seeds), *shape)
        self._device = device
        self.image = self.draw() if samples_image else None
        self.initial = self.draw()
        self.hint = self.draw() if has_hint else None

    @classmethod
    def of(cls, job: Job, shape: Sequence[int], device: torch.device, samples_image: bool = False) -> "RunNoise":
        """`shape` is that of the job's latents."""
        return cls(job.seeds, shape[1:], device, job.control is not None, samples_image and job.image is not None)

    def draw(self) -> Tensor:
        noise = torch.empty(self._shape, pin_memory=self._device.type == "cuda")
        for row, generator in zip(noise, self.generators, strict=True):
            row.normal_(generator=generator)
        return noise.to(self._device, non_blocking=True)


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


class FlowSampler:
    """One run of Euler's method along a flow, with the methods of `Sampler`. The DiT predicts the velocity."""

    samples_image = True
    stochastic = False

    def __init__(self, schedule: FlowSchedule, steps: int, tokens: int, strength: float = 1.0) -> None:
        """`tokens` are the picture's. Only the last `strength` of the steps run, rounded up as diffusers does."""
        from diffusers import FlowMatchEulerDiscreteScheduler

        slope = (schedule.max_shift - schedule.base_shift) / (schedule.max_image_seq_len - schedule.base_image_seq_len)
        mu = schedule.base_shift + slope * (tokens - schedule.base_image_seq_len)
        if steps == 1:  # The one sigma is the first, which cannot be stretched to be the last too.
            schedule = replace(schedule, shift_terminal=None)
        self.scheduler = FlowMatchEulerDiscreteScheduler(**vars(schedule))
        self.scheduler.set_timesteps(sigmas=torch.linspace(1, 1 / steps, steps).tolist(), mu=mu)
        first = int(steps - steps * strength)
        self.scheduler.set_begin_index(first)
        self.timesteps: Tensor = self.scheduler.timesteps[first:]
        self._sigmas: list[float] = self.scheduler.sigmas[first:].tolist()
        self.is_whole = strength == 1

    def start(self, noise: Tensor) -> Tensor:
        return noise

    def noised(self, clean: Tensor, noise: Tensor, index: int) -> Tensor:
        return torch.lerp(clean, noise, self._sigmas[index])

    def prediction_for(self, clean: Tensor, latents: Tensor, index: int) -> Tensor:
        return (latents - clean) / self._sigmas[index]

    def model_input(self, latents: Tensor, timestep: Tensor) -> Tensor:
        return latents

    def step(self, prediction: Tensor, timestep: Tensor, latents: Tensor, noise: RunNoise) -> tuple[Tensor, Tensor]:
        clean = latents - float(timestep) / self.scheduler.config.num_train_timesteps * prediction
        return self.scheduler.step(prediction, timestep, latents).prev_sample, clean


def sampler_for(job: Job, schedule: Schedule | FlowSchedule) -> Sampler | FlowSampler:
    if isinstance(schedule, FlowSchedule):
        return FlowSampler(schedule, job.steps, token_count(job.size), job.strength)
    return Sampler(job.sampler, schedule, job.steps, job.strength)
