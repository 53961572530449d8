"""Skipping the DiT at some steps, by forecasting the clean latents that it would have predicted.

A skipped step keeps the sampler's own update and noise. `python -m demo.skipping` is the sweep behind POWER.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

POWER = 1.4
"""Evaluation u, from 0 to 1, lies at u ** POWER of the way through the steps, so more of them come early."""


def evaluated_steps(steps: int, evaluations: int, power: float) -> set[int]:
    """Their indexes, which include the first, and the last if there are two."""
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
