"""A request in, pictures out. The command line and every other front end call this."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hydit import __version__
from hydit.backends.choose import choose_backend, require_runnable
from hydit.backends.denoiser import Denoiser
from hydit.devices import DTYPES, describe, resolve_device, resolve_precision
from hydit.errors import HyditError
from hydit.files import read_json
from hydit.model.architecture import LATENT_CHANNELS
from hydit.model.conditioning import condition
from hydit.model.dit import Conditioning
from hydit.pictures import Picture
from hydit.request import Job, Request
from hydit.sampling.loop import Guide, denoise
from hydit.sampling.noise import seeded_noise
from hydit.sampling.schedule import Sampler, Schedule
from hydit.sampling.watch import Progress
from hydit.settings import Settings
from hydit.text import TextEncoders
from hydit.timing import Stopwatch
from hydit.vae import SCALE, Vae
from hydit.weights.checkpoint import Checkpoint, read_checkpoint
from hydit.weights.layout import SCHEDULER
from hydit.weights.locate import DEFAULT_ROOT, ModelFiles, locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    pictures: list[Picture]
    latents: Tensor
    seconds: dict[str, float]
    """For each phase: text, prepare (one-time work for a shape), sample and decode."""


def model_schedule(files: ModelFiles, checkpoint: Checkpoint) -> dict[str, Any]:
    """What the checkpoint or its folder says, or else what its version was trained with."""
    said = {}
    if files.own_dit and (files.root / SCHEDULER).is_file():
        config = read_json(files.root / SCHEDULER)
        said = {field.name: config[field.name] for field in fields(Schedule) if field.name in config}
    return {"beta_end": checkpoint.beta_end or (0.03 if checkpoint.dit.arch.style else 0.018), **said}


class Pipeline:
    """A loaded model. `settings` are the fields of `Settings`, and `schedule` overrides those of `Schedule`."""

    def __init__(
        self,
        model_root: str | Path = DEFAULT_ROOT,
        *,
        dit_weight: str | Path | None = None,
        load_key: str | None = None,
        schedule: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self.settings = Settings(**settings)
        self.device = resolve_device(self.settings.device)
        self.precision = resolve_precision(self.settings.precision, self.device)
        require_runnable(self.settings.mode, self.device)

        self.files = locate(model_root, dit_weight, load_key)
        self.defaults = self.files.defaults
        checkpoint = read_checkpoint(self.files.dit, load_key)
        self.arch = checkpoint.dit.arch
        self.schedule = Schedule(**{**model_schedule(self.files, checkpoint), **(schedule or {})})

        dtype = DTYPES[self.precision]
        self.backend = choose_backend(self.settings, self.device, self.defaults.sizes[0])
        self.denoiser = Denoiser(checkpoint.dit.to(self.device, dtype), self.backend)
        del checkpoint
        self.encoders = TextEncoders(self.files, self.arch, self.device, dtype)
        self.vae = Vae(self.files.root / self.files.layout.vae, self.device, dtype)
        self._turn = threading.Lock()

    def __str__(self) -> str:
        model = f"{self.files.name} ({self.files.card.description or f'HunyuanDiT {self.arch.version}'})"
        return f"{model} on {describe(self.device)}: {self.backend.name}, {self.backend.library}, {self.precision}"

    def __call__(self, prompt: str, **options: Any) -> Result:
        """Short for `generate(Request(prompt, **options))`."""
        return self.generate(Request(prompt, **options))

    @torch.no_grad()
    def generate(self, request: Request, progress: Progress | None = None) -> Result:
        """Threads may share a pipeline; they take turns."""
        job = request.resolve(self.defaults)
        if self.defaults.is_far(job.size):
            sizes = ", ".join(f"{height}x{width}" for height, width in self.defaults.sizes)
            log.warning("%dx%d is far from the trained sizes and may look poor. Good ones: %s.", *job.size, sizes)
        try:
            with self._turn:
                return self._run(job, progress)
        except torch.OutOfMemoryError:
            pass  # Leaving the handler frees the failed run's tensors.
        torch.cuda.empty_cache()
        raise HyditError(
            f"{describe(self.device)} ran out of memory for {job.images} of {job.size[0]}x{job.size[1]}; "
            "ask for fewer or smaller pictures, or stop other programs that use it"
        )

    def guide(self, job: Job) -> Guide:
        shape = (job.images, LATENT_CHANNELS, job.size[0] // SCALE, job.size[1] // SCALE)
        return Guide(self.denoiser, self._condition(job), job.guidance, shape)

    def _run(self, job: Job, progress: Progress | None) -> Result:
        singles, phase = job.singles(), Stopwatch(self.device)
        with phase("text"):
            guide = self.guide(job)
        with phase("prepare"):
            guide.prepare()
        with phase("sample"):
            noise = seeded_noise([single.seed for single in singles], guide.shape[1:], self.device)
            latents = denoise(guide, Sampler(job.sampler, self.schedule, job.steps), noise, progress)
        with phase("decode"):
            images = self.vae.decode(latents)
        pictures = [Picture(image, self._record(single)) for image, single in zip(images, singles, strict=True)]
        return Result(pictures, latents, phase.seconds)

    def _condition(self, job: Job) -> Conditioning:
        prompts = (job.negative, job.prompt) if job.guided else (job.prompt,)
        # Upstream trained on width before height here.
        sizes = torch.tensor([[*job.size_cond, *job.size[::-1], 0, 0]] * len(prompts), device=self.device)
        rows = torch.arange(len(prompts)).repeat_interleave(job.images).to(self.device)
        return condition(self.denoiser.dit, self.encoders(*prompts), sizes).rows(rows)

    def _record(self, job: Job) -> dict[str, Any]:
        return {
            "request": asdict(job),
            "schedule": asdict(self.schedule),
            "model": self.files.name,
            "version": self.arch.version,
            "backend": self.backend.name,
            "library": self.backend.library,
            "precision": self.precision,
            "device": describe(self.device),
            "hydit": __version__,
            "machine_generated": True,
        }
