"""Which steps do less work, under the step cache, the guidance interval and a limit on evaluations.

A skipped step keeps the sampler's own update and noise, and forecasts the clean latents that the DiT would have
predicted. `python -m demo.skipping` is the sweep behind POWER.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hydit.request.request import Job
from hydit.request.settings import ShortCuts
from hydit.sampling.flow import FlowSampler
from hydit.sampling.schedule import Sampler

# Skip-Cache's window (Chen et al., arXiv 2411.17616). Above it the layout is decided, and below it the last detail.
CACHE_BELOW = 700
CACHE_DOWN_TO = 50


class StepKind(NamedTuple):
    guided: bool
    """Whether the negative branch runs beside the prompt's."""
    cached: bool
    """Whether the deep blocks' result is taken from the last full step."""

    skipped: bool = False
    """Whether the DiT does not run at all, and its prediction is forecast."""

    @property
    def branches(self) -> int:
        return 2 if self.guided else 1


SKIPPED = StepKind(guided=False, cached=False, skipped=True)


def evaluated_kinds(short_cuts: ShortCuts, is_guided: bool, timesteps: Sequence[float]) -> list[StepKind]:
    """Return the kind of each step at which the DiT runs."""
    low, high = short_cuts.guidance_interval
    kinds: list[StepKind] = []
    age = 0  # Cached steps since the last full one.
    for timestep in timesteps:
        guided = is_guided and low <= timestep <= high
        # A step with one branch leaves nothing for the negative branch of the next.
        at_hand = bool(kinds) and (kinds[-1].guided or not guided)
        cached = at_hand and CACHE_DOWN_TO <= timestep < CACHE_BELOW and age + 1 < short_cuts.cache_interval
        age = age + 1 if cached else 0
        kinds.append(StepKind(guided, cached))
    return kinds


def step_kinds(job: Job, sampler: Sampler | FlowSampler) -> list[StepKind]:
    """Return the kind of each of the sampler's steps."""
    timesteps = sampler.timesteps.tolist()
    evaluated = sorted(evaluated_steps(len(timesteps), job.evaluations or len(timesteps), POWER))
    short_cuts = ShortCuts(job.cache_interval, job.guidance_interval, job.evaluations)
    kinds = evaluated_kinds(short_cuts, job.guided, [timesteps[index] for index in evaluated])
    by_index = dict(zip(evaluated, kinds, strict=True))
    return [by_index.get(index, SKIPPED) for index in range(len(timesteps))]


POWER = 1.4
"""Evaluation u, from 0 to 1, lies at u ** POWER of the way through the steps, so more of them come early."""


def evaluated_steps(steps: int, evaluations: int, power: float) -> set[int]:
    """Return their indexes, which include the first, and the last if there are two."""
    if evaluations >= steps:
        return set(range(steps))
    indexes = [0]
    for number in range(1, evaluations):
        wanted = round((steps - 1) * (number / (evaluations - 1)) ** power)
        latest = steps - (evaluations - number)  # Leaves a step for each of the rest.
        indexes.append(min(max(wanted, indexes[-1] + 1), latest))
    return set(indexes)


class _Evaluation(NamedTuple):
    step: int
    clean: Tensor


class Forecaster:
    def __init__(self, extrapolate: bool) -> None:
        """A line through the last two evaluations suits a sampler that adds no noise. For one that does, hold."""
        self._seen: deque[_Evaluation] = deque(maxlen=2 if extrapolate else 1)

    def observe(self, step: int, clean: Tensor) -> None:
        self._seen.append(_Evaluation(step, clean))

    def forecast(self, step: int) -> Tensor:
        first = self._seen[0]
        last = self._seen[-1]
        if first is last:
            return last.clean
        return torch.lerp(first.clean, last.clean, (step - first.step) / (last.step - first.step))
