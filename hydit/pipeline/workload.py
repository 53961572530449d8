"""What a job will ask of the GPU's memory, in the terms of the plan."""

import math

import torch

from hydit.backends.memory_plan import Workload
from hydit.catalog.family import Family
from hydit.pipeline.image_input import Refinement
from hydit.request.features import Defaults
from hydit.request.request import Job
from hydit.request.settings import ALL_TIMESTEPS
from hydit.request.sizes import TILE, Size, token_count
from hydit.stages.stage import StepShape

VAE_ENCODER = 0.3e9  # Bytes of its weights, which are loaded at first use.
IMAGE_ENCODER = 1.5e9  # Bytes of an IP-Adapter's, at work. A job with tiles runs it on the host.


def workload_of(job: Job, family: Family, defaults: Defaults, vae_dtype: torch.dtype, tiled: bool) -> Workload:
    passes = [] if job.only_enlarges else [job]
    decoded = [_area(own.size, tiled) for own in passes]
    encoded = [_area(job.size, tiled)] if passes and (job.image is not None or job.control) else []
    if job.edit:
        encoded += [_area(size, tiled) for size in (defaults.sizes[0], *job.edited_sizes(defaults))]
    if job.hires:
        refinement = Refinement.of(job, defaults, tiled)
        passes.append(refinement.job)
        decoded.append(_area(refinement.size, tiled or refinement.is_tiled))
        encoded.append(decoded[-1])
    vae = max(
        family.vae.decode_values * vae_dtype.itemsize * max(decoded),
        family.vae.encode_values * torch.float32.itemsize * max(encoded, default=0) + VAE_ENCODER * bool(encoded),
        IMAGE_ENCODER if job.reference and not tiled else 0,
    )
    batches = {job.batch, *([] if job.guidance_interval == ALL_TIMESTEPS else [job.images])}
    steps = {
        StepShape(batch, token_count(own.size), 0, family.reference_tokens(own, defaults))
        for own in passes
        for batch in batches
    }
    return Workload(
        tuple(sorted(steps)), job.images, family.prefix_tokens(job), vae, has_cached_steps=job.cache_interval > 1
    )


def _area(size: Size, tiled: bool) -> int:
    return min(math.prod(size), TILE**2) if tiled else math.prod(size)
