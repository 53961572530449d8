"""Ranking several ways to do the same work by their times on this GPU: backends, attention kernels and decoders."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from hydit.backends.base import ruling_out
from hydit.backends.checks import random_arguments
from hydit.backends.findings import Timings, alone_on_gpu, store_timings, stored_timings, timing_name
from hydit.components.graphs import time_ms
from hydit.stages.stage import DiT, Runner, StepShape

Work = Callable[[], object]
Entrant = Callable[[], Work]
"""It does any one-time work, such as loading engines, and returns what is timed."""


def contest(
    folder: Path, key: Sequence[object], entrants: Mapping[str, Entrant], timer: Callable[[Work], float] = time_ms
) -> Timings:
    """Return the milliseconds of the entrants, fastest first. They are kept in `folder`, under all they depend on.

    One that fails is left out with a warning. The times are not kept then, so that it gets another chance.
    A lone entrant is not timed, and has 0.
    """
    times = stored_timings(folder).get(timing_name(key), {})
    if len(entrants) == 1:
        times = dict.fromkeys(entrants, 0.0) | times
    elif not times.keys() >= entrants.keys():
        times = {}
        for name, prepare in entrants.items():
            with ruling_out(name):
                work = prepare()
                with alone_on_gpu(folder):
                    times[name] = timer(work)
        if times.keys() == entrants.keys():
            times = store_timings(folder, key, times)
    return {name: times[name] for name in sorted(times, key=times.__getitem__) if name in entrants}


def blocks_on_noise(run: Runner, dit: DiT, shape: StepShape, device: torch.device) -> Work:
    """Return the work of one block of each kind, on random weights and inputs."""
    calls = [
        (stage, *random_arguments(stage, dit.sizes, like, shape, device, dit.dtype))
        for stage, like in dit.block_calls()
        if not stage.is_idle(shape)
    ]
    return lambda: [run(stage, weights, *inputs) for stage, weights, inputs in calls]
