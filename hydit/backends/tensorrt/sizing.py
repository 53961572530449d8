"""Whether a shape gets a fixed profile of its own, or runs on the dynamic one."""

import os
from collections.abc import Sequence

import torch

from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.candidates import contenders
from hydit.backends.tensorrt.pool import worker_count
from hydit.backends.tensorrt.profiles import Profiles, Ranges, Shape, use_counts
from hydit.backends.tensorrt.signature import Signature, signatures
from hydit.model.dit import DiT
from hydit.request.settings import Settings

MULTIPROCESSOR_FLOPS = 1e12  # A second: about a GeForce card's peak in fp16, with float32 sums.
SHARE_SAVED = 0.25  # Of sampling time, by a fixed profile.
SHORT_BUILD = 10.0  # Seconds.
FAR_MORE = 50
"""A short build is made unless it costs this many times what it saves at once, since sizes come again."""


def is_worth_building(cost: float, saving: float) -> bool:
    return cost <= saving or cost <= min(SHORT_BUILD, FAR_MORE * saving)


def _build_seconds(builder: Builder, wanted: Sequence[Signature], ranges: Ranges) -> float:
    """By the last builds of these stages. A first build is free, since the dynamic profile would need one too."""
    seconds = [builder.history.seconds(builder.recipe(signature, ranges)) or 0.0 for signature in wanted]
    at_once = worker_count() if builder.library.is_rtx else 1
    return max(*seconds, sum(seconds) / at_once)


def _sampling_seconds(device: torch.device, dit: DiT, shape: Shape, steps: int) -> float:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return steps * dit.arch.step_flops(*shape) / (multiprocessors * MULTIPROCESSOR_FLOPS)


def choose_ranges(
    builder: Builder, settings: Settings, profiles: Profiles, dit: DiT, shape: Shape, steps: int
) -> tuple[Ranges, str | None]:
    """The profile, and the reason if it is the dynamic one."""
    fixed = Ranges.exactly(shape)
    dynamic = Ranges.dynamic(profiles)
    is_listed = any(use.shape == shape for use in profiles.fixed)
    if settings.profiles == "fixed" or is_listed:
        return fixed, None
    if settings.profiles == "dynamic":
        return dynamic, "--trt-profiles is dynamic"
    wanted = signatures(dit, *contenders(builder, settings.attention, dit, fixed))
    lacking = [signature for signature in wanted if builder.is_pending(signature, fixed)]
    if not lacking:
        return fixed, None
    folder = builder.store.folder
    if folder.exists() and not os.access(folder, os.W_OK):
        return dynamic, f"{folder} is read-only"

    earlier_uses = sum(count for use, count in use_counts(folder).items() if use.shape == shape)
    assert builder.device is not None
    saving = SHARE_SAVED * _sampling_seconds(builder.device, dit, shape, steps) * (1 + earlier_uses)
    cost = _build_seconds(builder, lacking, fixed)
    if is_worth_building(cost, saving):
        return fixed, None
    remedy = "--trt-profiles fixed builds it"
    return dynamic, f"a fixed one would take about {cost:.0f} s to build and save {saving:.2f} s ({remedy})"
