"""One job's way through a loaded model: prepare, encode the text, sample, decode."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hydit.backends.base import backend_failures
from hydit.backends.checks import Finding, compare_stages
from hydit.backends.memory_plan import MemoryPlan
from hydit.components.graphs import side_stream
from hydit.components.tiled_decoder import decode_in_tiles
from hydit.components.vae import Decoder
from hydit.errors import WeightsOverflowError
from hydit.host.devices import describe, device_guard, synchronize
from hydit.host.files import writing_behind
from hydit.host.installation import __version__
from hydit.pictures.colour import flattened
from hydit.pictures.png import Picture
from hydit.pipeline.image_input import (
    Refinement,
    cropped,
    encode_init_image,
    finished,
    laid_back,
    paste_back,
    settled_alpha,
    trimmed,
)
from hydit.pipeline.loaded_model import LoadedModel
from hydit.request.recipe import CONVROT
from hydit.request.request import Job
from hydit.request.settings import FlowSchedule
from hydit.request.sizes import exceeds_tile, token_count
from hydit.sampling.loop import GuidedDenoiser, InitImage, LatentPreviewer, Preview, Progress, TiledDenoiser, denoise
from hydit.sampling.noise import RunNoise
from hydit.sampling.schedule import sampler_for
from hydit.sampling.step_kinds import step_kinds
from hydit.stages.stage import Conditioning, DiT, Runner

OnPhase = Callable[[str], object]
"""Is told the name of each phase as it begins."""


@dataclass(frozen=True)
class Result:
    pictures: list[Picture]
    latents: Tensor
    seconds: dict[str, float]
    """For each phase: text, prepare (adapters, and one-time work for a shape), sample and decode."""


def run_job(
    model: LoadedModel,
    job: Job,
    plan: MemoryPlan,
    progress: Progress | None,
    preview: Preview | None,
    on_phase: OnPhase | None,
) -> Result:
    """The model must have made room for the job, which gave the `plan`."""
    config = model.config
    seconds: dict[str, float] = {}
    phase = partial(_phase, model, seconds, on_phase)
    refinement = Refinement.of(job, config.defaults, plan.tiled) if job.hires else None
    later_steps = len(sampler_for(refinement.job, config.schedule).timesteps) if refinement else 0
    first_steps = 0 if job.only_enlarges else len(sampler_for(job, config.schedule).timesteps)

    def counting_from(before: int) -> Progress | None:
        return progress and (lambda done, _: progress(before + done, first_steps + later_steps))

    if job.only_enlarges:
        assert job.image
        images = [job.image] * job.images
    else:
        drawn = cropped(job)
        sample = partial(sample_latents, model, drawn, progress=counting_from(0), preview=preview)
        latents, images = _run_pass(model, drawn, sample, phase, plan.tiled and exceeds_tile(job.size))
        with phase("decode"):
            images = [trimmed(job, laid_back(job, paste_back(drawn, image))) for image in images]
    adapters = {} if job.only_enlarges else model.adapters.identity  # The second pass has no ControlNet.
    if refinement:
        drafts = [refinement.enlarged(image, job.fit if job.only_enlarges else "resize") for image in images]
        sample = partial(_refine, model, refinement, drafts, counting_from(first_steps), preview)
        in_tiles = refinement.is_tiled or (plan.tiled and exceeds_tile(refinement.size))
        latents, refined = _run_pass(model, refinement.job, sample, phase, in_tiles)
        images = [finished(job, *stages) for stages in zip(refined, drafts, images, strict=True)]

    contents = {**config.identity, **adapters, **model.adapters.identity, **job.picture_digests()}
    if job.background == "opaque":
        images = [flattened(image) if image.mode == "RGBA" else image for image in images]
    pictures = []
    for image, single in zip(images, job.singles(), strict=True):
        pictures.append(Picture(image, _record(model, single, contents, plan)))
    return Result(pictures, latents, seconds)


def _run_pass(
    model: LoadedModel,
    job: Job,
    sample: Callable[[GuidedDenoiser], Tensor],
    phase: Callable[[str], AbstractContextManager[None]],
    tiled: bool,
) -> tuple[Tensor, list[Image.Image]]:
    """Return the latents that `sample` makes with the job's denoiser, and their pictures."""
    kinds = step_kinds(job, sampler_for(job, model.config.schedule))
    shapes = list(dict.fromkeys(_batch_shape(model, job, kind.branches) for kind in kinds if not kind.skipped))
    with phase("prepare"):  # Checks need the most memory, so they come before the prompt and the graphs take any.
        decoder = _prepare(model, job, shapes, tiled)
    with phase("text"):
        guided = guided_denoiser(model, job)
    with phase("prepare"):
        guided.prepare(kinds)
    with phase("sample"), writing_behind() as write:
        write(model.backend.record_use, [model.denoiser.part_of(shape)[0] for shape in shapes], job.size)
        latents = sample(guided)
        del guided  # The decoder can use its memory.
    with phase("decode"), backend_failures(model.backend.name):
        return latents, [settled_alpha(image, job.background, tiled) for image in model.vae.images(latents, decoder)]


def _refine(
    model: LoadedModel,
    refinement: Refinement,
    drafts: list[Image.Image],
    progress: Progress | None,
    preview: Preview | None,
    guided: GuidedDenoiser,
) -> Tensor:
    job = refinement.job
    sampler = sampler_for(job, model.config.schedule)
    start = torch.cat([model.full_vae.encode(draft, tiled=refinement.is_tiled) for draft in drafts])
    noise = RunNoise(job.seeds, start.shape[1:], model.config.device)
    previewer = LatentPreviewer(model.vae, preview) if preview else None
    predict = TiledDenoiser(guided) if refinement.is_tiled else guided
    init = InitImage(start, keep=None, outline=refinement.outline)
    with model.adapters.loaded.sampling():
        return denoise(predict, sampler, step_kinds(job, sampler), noise, progress, init, previewer)


@contextmanager
def bound_stages(model: LoadedModel, job: Job) -> Iterator[tuple[DiT, Runner, tuple[int, ...], Conditioning]]:
    """Yield the job's DiT, its backend's runner, the shape of latents that this is bound to, and the conditioning."""
    device = model.config.device
    with (
        device_guard(device),
        model.room_for(job, is_only_job=True),
        side_stream() if device.type == "cuda" else nullcontext(),
    ):
        model.use_adapters(job)
        dit = model.adapters.dit
        shape = model.denoiser.part_of(_batch_shape(model, job, 2 if job.guided else 1))
        conditioning = guided_denoiser(model, job).conditioning
        run = model.denoiser.last_backend.runner(dit, model.denoiser.step_shape(shape, conditioning))
        yield dit, run, shape, conditioning


@torch.no_grad()
def check_stages(model: LoadedModel, job: Job) -> Finding:
    """Make the check that precedes a first picture, whatever verdict is stored, and say how near it came to failing."""
    with bound_stages(model, job) as bound:
        try:
            return compare_stages(*bound)
        except WeightsOverflowError as error:
            return Finding(False, str(error))


def _batch_shape(model: LoadedModel, job: Job, branches: int) -> tuple[int, ...]:
    return job.images * branches, *model.vae.kind.latent_shape(job.size)


def guided_denoiser(model: LoadedModel, job: Job) -> GuidedDenoiser:
    """Encode the job's prompts, and its pictures for the adapters in use."""
    conditioning = model.conditioner.condition(job, model.denoiser.dit, model.adapters.attached, model.full_vae)
    schedule = sampler_for(job, model.config.schedule).timesteps.tolist()
    return GuidedDenoiser(model.denoiser, conditioning, job.guidance, _batch_shape(model, job, 1), schedule)


def sample_latents(
    model: LoadedModel,
    job: Job,
    guided: GuidedDenoiser,
    progress: Progress | None = None,
    preview: Preview | None = None,
) -> Tensor:
    sampler = sampler_for(job, model.config.schedule)
    noise = RunNoise.of(job, guided.shape, model.config.device, sampler.samples_image and model.vae.kind.is_sampled)
    init = encode_init_image(job, model.full_vae, noise.image)
    previewer = LatentPreviewer(model.vae, preview) if preview else None
    with model.adapters.loaded.sampling():
        return denoise(guided, sampler, step_kinds(job, sampler), noise, progress, init, previewer)


def _prepare(model: LoadedModel, job: Job, shapes: list[tuple[int, ...]], tiled: bool) -> Decoder:
    """Every build starts before any is waited for."""
    model.use_adapters(job)
    backend = model.backend
    if model.denoiser.graphs:
        model.conditioner.record_graphs()
    reference = model.config.files.family.reference_tokens(job, model.config.defaults)
    with backend_failures(backend.name):
        is_the_backends = model.vae.kind.has_engine and not tiled
        if is_the_backends:
            backend.prefetch_decoder(model.vae, job.size)
        for shape in shapes:
            model.denoiser.prefetch(shape, reference)
        for shape in shapes:
            model.denoiser.admit(shape, reference)
        if is_the_backends:
            return backend.decoder(model.vae, job.size)
    return partial(decode_in_tiles, model.vae) if tiled else model.vae


@contextmanager
def _phase(model: LoadedModel, seconds: dict[str, float], on_phase: OnPhase | None, name: str) -> Iterator[None]:
    """Add the time of this work to the `seconds` of its phase."""
    if on_phase:
        on_phase(name)
    start = time.perf_counter()
    yield
    model.residency.trim()
    synchronize(model.config.device)
    seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start


def _record(model: LoadedModel, job: Job, contents: dict[str, Any], plan: MemoryPlan) -> dict[str, Any]:
    config = model.config
    schedule = config.schedule
    is_rotated = config.precision == "int8" and not config.files.family.features.calibrates
    shifted = isinstance(schedule, FlowSchedule) and schedule.with_shift(job.shift)
    where_taken = {
        "int8": is_rotated and CONVROT,
        "attention": model.denoiser.has_int8_attention and "int8",
        "pieces": any(plan.pieces) and plan.pieces._asdict(),
        "shift": shifted and shifted.shift_for(token_count(job.size), job.steps),
    }
    return {
        **job.record(),
        "schedule": asdict(schedule),
        "model": config.files.name,
        "contents": contents,
        "family": config.files.family.name,
        "version": config.checkpoint.arch.version,
        "backend": model.denoiser.last_backend.name,
        "library": model.denoiser.last_backend.library,
        "preset": config.settings.preset,
        "precision": config.precision,
        "tiled_vae": plan.tiled and job.depends_on_tiling(job.size),
        **{name: value for name, value in where_taken.items() if value},
        "device": describe(config.device),
        "hydit": __version__,
        "machine_generated": True,
    }
