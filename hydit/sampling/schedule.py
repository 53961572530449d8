"""The noise schedule, and diffusers' schedulers set up to step as upstream's do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hydit.errors import InputError, require_choice, require_range
from hydit.host.records import read_json
from hydit.request.job import running_steps
from hydit.request.presets import NOISY_SAMPLERS
from hydit.request.settings import NOISE_SCHEDULES, PREDICTIONS
from hydit.sampling.noise import RunNoise
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.layout import SCHEDULER
from hydit.weights.locate import ModelFiles


@dataclass(frozen=True)
class Schedule:
    """The fields have the names of diffusers' `scheduler_config.json`."""

    beta_end: float
    beta_start: float = 0.00085
    beta_schedule: str = "scaled_linear"
    prediction_type: str = "v_prediction"

    def __post_init__(self) -> None:
        require_range("--beta-start", self.beta_start, 1e-6, 0.1)
        require_range("--beta-end", self.beta_end, 1e-6, 0.1)
        if self.beta_start > self.beta_end:
            raise InputError(f"--beta-start is {self.beta_start}; it must not exceed --beta-end, {self.beta_end}")
        require_choice("--noise-schedule", self.beta_schedule, NOISE_SCHEDULES)
        require_choice("--predict-type", self.prediction_type, PREDICTIONS)


def model_schedule(files: ModelFiles, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Schedule:
    """What the user, the folder or the checkpoint says, in that order, or else what the version was trained with."""
    said = {"beta_end": checkpoint.beta_end or checkpoint.arch.beta_end}
    if files.own_dit and (files.root / SCHEDULER).is_file():
        config = read_json(files.root / SCHEDULER)
        said |= {field.name: config[field.name] for field in fields(Schedule) if field.name in config}
    return Schedule(**{**said, **overrides})


def _scheduler(family: str, schedule: Schedule, is_karras: bool) -> Any:
    import diffusers

    config = vars(schedule)
    if family == "dpmms":
        return diffusers.DPMSolverMultistepScheduler(
            **config, final_sigmas_type="sigma_min", use_karras_sigmas=is_karras
        )
    if family == "unipc":
        return diffusers.UniPCMultistepScheduler(**config, use_karras_sigmas=is_karras)
    if family == "euler":
        return diffusers.EulerDiscreteScheduler(**config, use_karras_sigmas=is_karras)
    if family == "euler_a" and schedule.prediction_type == "sample":
        raise InputError("the sampler euler_a cannot take --predict-type sample; use ddpm or euler")
    if family == "euler_a":
        return diffusers.EulerAncestralDiscreteScheduler(**config)
    return diffusers.DDIMScheduler(**config, steps_offset=1, clip_sample=False)


class Sampler:
    """One run of a scheduler. Its tables stay on the host, so a step never waits for the GPU."""

    def __init__(self, name: str, schedule: Schedule, steps: int, strength: float = 1.0) -> None:
        """Only the last `strength` of the steps run."""
        self.name = name
        self._family = name.removesuffix("_karras")
        self._is_karras = name != self._family
        self.scheduler = _scheduler(self._family, schedule, self._is_karras)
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
            scales = [1.0 if self._family == "euler" else 1 / math.hypot(1, sigma) for sigma in sigmas]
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
        """What the DiT would say at step `index` if it took `latents` for a noised `clean`."""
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
        """The next latents, and the present guess at the final ones."""
        extra: dict[str, Any] = {}
        if self.name == "ddpm":  # DDIM with eta 1 is DDPM, and unlike DDPMScheduler it takes its noise as an argument.
            extra = {"eta": 1.0, "variance_noise": noise.draw()}
        elif self.name == "euler_a":
            extra = {"generator": noise.generators}
        output = self.scheduler.step(prediction, timestep, latents, **extra)
        is_multistep = self._family in ("dpmms", "unipc")
        return output.prev_sample, self.scheduler.model_outputs[-1] if is_multistep else output.pred_original_sample
