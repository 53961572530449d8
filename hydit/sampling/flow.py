"""The samplers of flow-matching models, whose DiT predicts the velocity. All of them take the same sigmas."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydit.request.request import Job
from hydit.request.settings import NOISY_SAMPLERS, OF_THE_PIPELINE, FlowSchedule
from hydit.request.sizes import token_count
from hydit.sampling.noise import RunNoise

TRAIN_TIMESTEPS = 1000
BETA = 0.6
"""Both parameters of the distribution, as in "Beta Sampling is All You Need" (Lee et al., arXiv 2407.12173)."""
UNIPC_MAX_SIGMA = 1 - 1e-6  # At 1 its corrector would divide infinities.


def beta_quantiles(shares: np.ndarray) -> np.ndarray:
    """The distribution is symmetric, and in powers of BETA its density has no pole below a half."""
    powers = np.linspace(0, 0.5**BETA, 4097)
    middles = (powers[1:] + powers[:-1]) / 2
    masses = np.append(0, np.cumsum((1 - middles ** (1 / BETA)) ** (BETA - 1)))
    lower = np.interp(np.minimum(shares, 1 - shares), masses / masses[-1] / 2, powers) ** (1 / BETA)
    return np.where(shares < 0.5, lower, 1 - lower)


def _unshifted_sigmas(schedule: FlowSchedule, steps: int, spacing: str) -> list[float]:
    """At another number of steps or spacing, a distilled model's sigmas are read off the line through its own."""
    own = schedule.sample_sigmas
    sigmas = np.linspace(1, 1 / steps, steps) if own else torch.linspace(1, 1 / steps, steps).double().numpy()
    if spacing == "beta":
        sigmas = beta_quantiles(sigmas)
    if own:
        sigmas = np.interp(sigmas, np.linspace(0, 1, len(own) + 1), [0, *reversed(own)])
    return sigmas.tolist()


def _euler_scheduler(job: Job, schedule: FlowSchedule) -> Any:
    from diffusers import FlowMatchEulerDiscreteScheduler

    schedule = schedule.with_shift(job.shift)
    # One sigma is the first, which cannot be stretched to be the last too.
    if job.steps == 1 or (schedule.terminal_is_dynamic and not schedule.use_dynamic_shifting):
        schedule = replace(schedule, shift_terminal=None)
    config = {name: value for name, value in asdict(schedule).items() if name not in OF_THE_PIPELINE}
    scheduler = FlowMatchEulerDiscreteScheduler(**config)
    sigmas = _unshifted_sigmas(schedule, job.steps, job.spacing)
    scheduler.set_timesteps(sigmas=sigmas, mu=schedule.mu(token_count(job.size), job.steps))
    return scheduler


def _other_scheduler(name: str, sigmas: Tensor) -> Any:
    """Return diffusers' scheduler for this sampler, set to exactly these sigmas, of which the last is 0."""
    import diffusers

    if name == "euler_a":
        scheduler = diffusers.LTXEulerAncestralRFScheduler()
        scheduler.set_timesteps(sigmas=sigmas)
        return scheduler
    kind = diffusers.UniPCMultistepScheduler if name == "unipc" else diffusers.DPMSolverMultistepScheduler
    scheduler = kind(use_flow_sigmas=True, prediction_type="flow_prediction", final_sigmas_type="zero")
    scheduler.set_timesteps(len(sigmas) - 1)
    scheduler.sigmas = sigmas.clamp(max=UNIPC_MAX_SIGMA) if name == "unipc" else sigmas
    return scheduler


class FlowSampler:
    """One run along a flow, with the methods of `Sampler`."""

    samples_image = True

    def __init__(self, job: Job, schedule: FlowSchedule) -> None:
        """Only the last `strength` of the job's steps run, rounded up as diffusers does."""
        self.name = job.sampler
        self.stochastic = job.sampler in NOISY_SAMPLERS
        self.is_whole = job.strength == 1
        euler = _euler_scheduler(job, schedule)
        first = int(job.steps - job.steps * job.strength)
        self.timesteps: Tensor = euler.timesteps[first:]
        self._sigmas: list[float] = euler.sigmas[first:].tolist()
        is_eulers = job.sampler in ("euler", "res_multistep")
        self.scheduler = euler if is_eulers else _other_scheduler(job.sampler, euler.sigmas[first:])
        self.scheduler.set_begin_index(first if is_eulers else 0)
        self._index = 0
        self._last_clean: Tensor | None = None

    def start(self, noise: Tensor) -> Tensor:
        return noise

    def noised(self, clean: Tensor, noise: Tensor, index: int) -> Tensor:
        return torch.lerp(clean, noise, self._sigmas[index])

    def prediction_for(self, clean: Tensor, latents: Tensor, index: int) -> Tensor:
        return (latents - clean) / self._sigmas[index]

    def model_input(self, latents: Tensor, timestep: Tensor) -> Tensor:
        return latents

    def step(self, prediction: Tensor, timestep: Tensor, latents: Tensor, noise: RunNoise) -> tuple[Tensor, Tensor]:
        clean = latents - float(timestep) / TRAIN_TIMESTEPS * prediction
        if self.name == "res_multistep":
            following = self._res_multistep(latents, clean)
        elif self.stochastic:
            self.scheduler.sigmas = self.scheduler.sigmas.to(latents.device)
            following = self.scheduler.step(prediction, timestep, latents, noise.generators).prev_sample
        else:
            following = self.scheduler.step(prediction, timestep, latents).prev_sample
        self._index += 1
        self._last_clean = clean
        return following, clean

    def _res_multistep(self, latents: Tensor, clean: Tensor) -> Tensor:
        """This is the multistep method of Zhang et al. (arXiv 2308.02157). Its first and last steps are Euler's."""
        sigma, following = self._sigmas[self._index : self._index + 2]
        euler = torch.lerp(clean, latents, following / sigma)
        if self._last_clean is None or not 0 < following < sigma < self._sigmas[self._index - 1]:
            return euler
        step = math.log(sigma / following)
        last_step = math.log(self._sigmas[self._index - 1] / sigma)
        return euler + (step + math.expm1(-step)) / last_step * (clean - self._last_clean)
