"""A request in, pictures out. The command line and every other front end call this."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hydit import __version__
from hydit.backends.choose import choose_backend, require_runnable
from hydit.backends.denoiser import Denoiser
from hydit.devices import describe, enough_memory, resolve_device, resolve_precision, working_dtype
from hydit.model.architecture import LATENT_CHANNELS
from hydit.model.conditioning import condition
from hydit.model.dit import DiT
from hydit.model.eight_bit import BY_NAME, Format
from hydit.pictures import Picture
from hydit.presets import PRESETS
from hydit.quantization.calibrate import calibrate
from hydit.quantization.convert import convert
from hydit.quantization.scales import Scales, default_path, fingerprint
from hydit.request import Job, Request
from hydit.sampling.loop import Guide, denoise
from hydit.sampling.noise import seeded_noise
from hydit.sampling.plan import StepKind, plan_steps
from hydit.sampling.schedule import Sampler, model_schedule
from hydit.sampling.watch import Progress
from hydit.settings import Settings
from hydit.text import TextEncoders
from hydit.timing import Stopwatch
from hydit.vae import SCALE, Vae
from hydit.weights.checkpoint import read_checkpoint
from hydit.weights.locate import DEFAULT_ROOT, DEMO_ROOT, locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    pictures: list[Picture]
    latents: Tensor
    seconds: dict[str, float]
    """For each phase: text, prepare (one-time work for a shape), sample and decode."""


class Pipeline:
    """A loaded model. `settings` are the fields of `Settings`, and `schedule` overrides those of `Schedule`."""

    def __init__(
        self,
        model_root: str | Path = DEFAULT_ROOT,
        *,
        demo: bool = False,
        dit_weight: str | Path | None = None,
        load_key: str | None = None,
        schedule: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self.settings = Settings(**settings)
        self.device = resolve_device(self.settings.device)
        self.precision = resolve_precision(self.settings, self.device)
        require_runnable(self.settings.mode, self.device)

        self.files = locate(DEMO_ROOT if demo else model_root, dit_weight, load_key)
        self.defaults = self.files.defaults
        checkpoint = read_checkpoint(self.files.dit, load_key)
        self.arch = checkpoint.arch
        self.schedule = model_schedule(self.files, checkpoint, schedule or {})
        dtype = working_dtype(self.precision, self.device)
        with enough_memory(self.device, f"the model in {self.precision}"):
            dit = checkpoint.load(self.device, dtype)
            del checkpoint
            self.encoders = TextEncoders(self.files, self.arch, self.device, dtype)
            self.vae = Vae.load(self.files.root / self.files.layout.vae, self.device, dtype)

            if form := BY_NAME.get(self.precision):
                scales = self._scales(dit, form)
                dit = convert(dit, scales.peaks, scales.sensitive, form)
                torch.cuda.empty_cache()
            self.backend = choose_backend(self.settings, dit, self.defaults.sizes[0])
        self.denoiser = Denoiser(dit, self.backend)
        self._turn = threading.Lock()

    def __str__(self) -> str:
        model = f"{self.files.name} ({self.files.card.description or f'HunyuanDiT {self.arch.version}'})"
        return f"{model} on {describe(self.device)}: {self.backend.name}, {self.backend.library}, {self.precision}"

    def __call__(self, prompt: str, **options: Any) -> Result:
        """Short for `generate(Request(prompt, **options))`."""
        return self.generate(Request(prompt, **options))

    def resolve(self, request: Request) -> Job:
        return request.resolve(self.defaults, PRESETS[self.settings.preset])

    @torch.no_grad()
    def generate(self, request: Request, progress: Progress | None = None) -> Result:
        """Threads may share a pipeline; they take turns."""
        job = self.resolve(request)
        if self.defaults.is_far(job.size):
            sizes = ", ".join(f"{height}x{width}" for height, width in self.defaults.sizes)
            log.warning("%dx%d is far from the trained sizes and may look poor. Good ones: %s.", *job.size, sizes)
        if note := self.files.card.vocabulary_note(f"{job.prompt} {job.negative}"):
            log.warning("%s", note)
        with self._turn, enough_memory(self.device, f"{job.images} of {job.size[0]}x{job.size[1]}"):
            return self._run(job, progress)

    def guide(self, job: Job, denoiser: Denoiser | None = None) -> Guide:
        """Encode and project the job's prompts."""
        denoiser = denoiser or self.denoiser
        prompts = (job.negative, job.prompt) if job.guided else (job.prompt,)
        # Upstream trained on width before height here.
        sizes = torch.tensor([[*job.size_cond, *job.size[::-1], 0, 0]] * len(prompts), device=self.device)
        conditioning = condition(denoiser.dit, self.encoders(*prompts), sizes)
        if job.images > 1:
            conditioning = conditioning.rows(torch.arange(len(prompts)).repeat_interleave(job.images).to(self.device))
        shape = (job.images, LATENT_CHANNELS, job.size[0] // SCALE, job.size[1] // SCALE)
        return Guide(denoiser, conditioning, job.guidance, shape)

    def sample(self, job: Job, guide: Guide, progress: Progress | None = None) -> Tensor:
        """The job's final latents."""
        noise = seeded_noise([single.seed for single in job.singles()], guide.shape[1:], self.device)
        return denoise(guide, *self._steps(job), noise, progress)

    def _steps(self, job: Job) -> tuple[Sampler, list[StepKind]]:
        sampler = Sampler(job.sampler, self.schedule, job.steps)
        return sampler, plan_steps(job, sampler.timesteps.tolist())

    def _run(self, job: Job, progress: Progress | None) -> Result:
        phase, (_, plan) = Stopwatch(self.device), self._steps(job)
        with phase("prepare"):  # Before the DiT's graphs take their memory, since checking a decoder needs the most.
            decoder = self.backend.decoder(self.vae, job.size)
        with phase("text"):
            guide = self.guide(job)
        with phase("prepare"):
            guide.prepare(plan)
            for batch in set(map(guide.batch, plan)):
                self.backend.record_use(batch, job.size)
        with phase("sample"):
            latents = self.sample(job, guide, progress)
        with phase("decode"):
            images = self.vae.images(latents, decoder)
        pictures = [Picture(image, self._record(one)) for image, one in zip(images, job.singles(), strict=True)]
        return Result(pictures, latents, phase.seconds)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(read_checkpoint(self.files.dit, self.files.load_key))

    def _scales(self, dit: DiT, form: Format) -> Scales:
        path = Path(self.settings.scales or default_path(self.settings.engine_dir, self.fingerprint, form.name))
        if not (self.settings.scales or path.exists()):
            log.info("Calibrating %s for these weights, once. The scales go to %s", form.name, path)
            calibrate(self, dit, form, self.defaults.prompts).write(path)
        return Scales.read(path, self.fingerprint, form.name)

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
