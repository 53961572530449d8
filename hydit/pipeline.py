"""A request in, pictures out. The command line and every other front end call this."""

import gc
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hydit import __version__
from hydit.adapters.active import ActiveAdapters
from hydit.adapters.reader import AdapterReader
from hydit.autoencoder import TILE, Autoencoder
from hydit.backends.base import Backend
from hydit.backends.choose import choose_backend, require_runnable, start_building
from hydit.backends.denoiser import Denoiser
from hydit.backends.failures import backend_failures
from hydit.backends.weight_check import WeightCheck
from hydit.devices import (
    describe,
    device_guard,
    enough_memory,
    resolve_device,
    resolve_low_vram,
    resolve_precision,
    synchronize,
    working_dtype,
)
from hydit.errors import HyditError, InputError
from hydit.files import stamp
from hydit.model.conditioning import PROMPT_MATRICES
from hydit.model.eight_bit import BY_NAME
from hydit.pictures import Picture
from hydit.presets import PRESETS
from hydit.quantization.calibrate import stored_scales
from hydit.request import Job, Request
from hydit.resident import Resident
from hydit.sampling.canvas import make_canvas, paste_back
from hydit.sampling.context import latent_shape, make_conditioning
from hydit.sampling.loop import Guide, denoise
from hydit.sampling.noise import seeded_noise
from hydit.sampling.plan import StepKind, plan_steps
from hydit.sampling.preview import Preview, Previewer
from hydit.sampling.schedule import Sampler, model_schedule
from hydit.sampling.watch import Progress
from hydit.settings import Settings
from hydit.text import TextEncoders
from hydit.timing import Stopwatch
from hydit.vae import Decoder, Vae
from hydit.weights.checkpoint import read_checkpoint
from hydit.weights.locate import DEFAULT_ROOT, DEMO_ROOT, ModelFiles, locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    pictures: list[Picture]
    latents: Tensor
    seconds: dict[str, float]
    """For each phase: text, prepare (adapters, and one-time work for a shape), sample and decode."""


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
        chosen = Settings(**settings)
        self.device = resolve_device(chosen.device)
        resolve_precision(chosen, self.device)  # Like the next check, before any download.
        require_runnable(chosen.mode, self.device)
        self.low_vram = resolve_low_vram(chosen, self.device)
        self._overrides, self._turn = schedule or {}, threading.Lock()
        self._loaded: dict[str, object] = {}
        self._backends: dict[object, Backend] = {}
        start = partial(start_building, chosen, self.device)
        self._set_up(locate(DEMO_ROOT if demo else model_root, dit_weight, load_key, before_download=start), chosen)

    def __str__(self) -> str:
        model = f"{self.files.name} ({self.files.card.description or f'HunyuanDiT {self.arch.version}'})"
        return f"{model} on {describe(self.device)}: {self.backend.name}, {self.backend.library}, {self.precision}"

    def __call__(self, prompt: str, **options: Any) -> Result:
        """Short for `generate(Request(prompt, **options))`."""
        return self.generate(Request(prompt, **options))

    def load(
        self, model_root: str | Path | None = None, *, dit_weight: str | Path | None = None, load_key: str | None = None
    ) -> None:
        """Change to another checkpoint, keeping the engines. With no `model_root`, the encoders and VAE stay too."""
        self.switch(locate(model_root or self.files.root, dit_weight, load_key))

    def switch(self, files: ModelFiles | None = None, **settings: Any) -> None:
        """Change the model or any settings, loading only what differs. If that fails, the pipeline is as it was."""
        if fixed := settings.keys() & {"device", "low_vram"}:
            raise InputError(f"{min(fixed)} cannot change in a running pipeline; make another Pipeline")
        with self._turn:
            before = self.files, self.settings
            try:
                self._set_up(files or self.files, replace(self.settings, **settings))
            except HyditError:
                self._set_up(*before)
                raise

    def _set_up(self, files: ModelFiles, settings: Settings) -> None:
        precision, checkpoint = resolve_precision(settings, self.device), read_checkpoint(files.dit, files.load_key)
        require_runnable(settings.mode, self.device)
        self.schedule, self.arch = model_schedule(files, checkpoint, self._overrides), checkpoint.arch
        self.files, self.defaults, self.settings, self.precision = files, files.defaults, settings, precision
        if not self._loaded:
            start_building(settings, self.device, files, checkpoint)
        del checkpoint
        dtype, text = working_dtype(precision, self.device), replace(self.arch, style=False)
        with self._on_device(f"the model in {precision}"):
            if self._is_stale(
                "encoders", key := (files.root, text, dtype), "encoders", "vae", "autoencoder", "adapters"
            ):
                self.encoders = TextEncoders(files, self.arch, self.device, dtype, streamed=self.low_vram)
                self.vae = Vae.load(files.root / files.layout.vae, self.device, dtype)
                self.autoencoder = Autoencoder(files.root / files.layout.vae, self.vae, self.device, self.low_vram)
                self._loaded = {"encoders": key}
            weights = stamp(files.dit), files.load_key, precision, settings.scales
            if self._is_stale("dit", weights, "adapters", "denoiser"):
                self.encoders.change({}, {})
                scales = stored_scales(self, BY_NAME[precision]) if precision in BY_NAME else None
                resident = Resident(files, self.device, dtype, scales, PROMPT_MATRICES if self.low_vram else ())
                self.adapters = ActiveAdapters(AdapterReader(files, self.arch), resident, self.encoders, self.low_vram)
                self._fingerprint = resident.fingerprint
                self._loaded["dit"] = weights
                torch.cuda.empty_cache()
            # Presets differ in precision and in the steps that run, and neither makes another backend.
            way = astuple(replace(settings, preset="exact", precision=precision)), text, self.defaults.sizes[0]
            if way not in self._backends:
                self._backends[way] = choose_backend(settings, self.adapters.dit, self.defaults.sizes[0])
            self.backend = self._backends[way]
            self._bind()

    @contextmanager
    def _on_device(self, purpose: str) -> Iterator[None]:
        """Around all loading and generating."""
        with device_guard(self.device), enough_memory(self.device, purpose):
            yield

    def _is_stale(self, part: str, key: object, *holders: str) -> bool:
        """If so, the attributes that hold its memory are dropped, so that old and new are never both there."""
        if self._loaded.get(part) == key:
            return False
        self._loaded.pop(part, None)
        if held := [name for name in holders if hasattr(self, name)]:
            synchronize(self.device)
            for name in held:
                delattr(self, name)
            gc.collect()
        return True

    def _bind(self) -> None:
        """A denoiser's graphs serve one DiT on one backend."""
        last = getattr(self, "denoiser", None)
        if last is None or (last.dit, last.backend) != (self.adapters.dit, self.backend):
            synchronize(self.device)
            check = WeightCheck(Path(self.settings.engine_dir), self._fingerprint)
            self.denoiser = Denoiser(self.adapters.dit, self.backend, graphs=not self.low_vram, check=check)

    def resolve(self, request: Request) -> Job:
        return request.resolve(self.defaults, PRESETS[self.settings.preset])

    @torch.no_grad()
    def generate(self, request: Request, progress: Progress | None = None, preview: Preview | None = None) -> Result:
        """Threads may share a pipeline; they take turns."""
        with self._turn:
            job = self.resolve(request)
            if self.defaults.is_far(job.size):
                sizes = ", ".join(f"{height}x{width}" for height, width in self.defaults.sizes)
                log.warning("%dx%d is far from the trained sizes and may look poor. Good ones: %s.", *job.size, sizes)
            if note := self.files.card.vocabulary_note(f"{job.prompt} {job.negative}"):
                log.warning("%s", note)
            with self._on_device(f"{job.images} of {job.size[0]}x{job.size[1]}"):
                return self._run(job, progress, preview)

    def guide(self, job: Job, denoiser: Denoiser | None = None) -> Guide:
        """Encode and project the job's prompts, and its pictures for the adapters in use."""
        denoiser = denoiser or self.denoiser
        with device_guard(self.device):
            return Guide(denoiser, make_conditioning(self, denoiser.dit, job), job.guidance, latent_shape(job))

    def sample(
        self, job: Job, guide: Guide, progress: Progress | None = None, preview: Preview | None = None
    ) -> Tensor:
        """The job's final latents."""
        noise = seeded_noise([single.seed for single in job.singles()], guide.shape[1:], self.device)
        peek = Previewer(self.vae, preview) if preview else None
        with device_guard(self.device):
            return denoise(guide, *self._steps(job), noise, progress, make_canvas(job, self.autoencoder), peek)

    def _steps(self, job: Job) -> tuple[Sampler, list[StepKind]]:
        sampler = Sampler(job.sampler, self.schedule, job.steps, job.strength)
        return sampler, plan_steps(job, sampler.timesteps.tolist())

    def _run(self, job: Job, progress: Progress | None, preview: Preview | None) -> Result:
        phase, (_, plan) = partial(self._phase, watch := Stopwatch(self.device)), self._steps(job)
        tiled = self.low_vram and job.size[0] * job.size[1] > TILE**2
        with phase("prepare"):  # Checks need the most memory, so they come before the prompt and the graphs take any.
            decoder = self._prepare(job, plan, tiled)
        with phase("text"):
            guide = self.guide(job)
        with phase("prepare"):
            guide.prepare(plan)
        with phase("sample"):
            latents = self.sample(job, guide, progress, preview)
            del guide  # The decoder can use its memory.
        with phase("decode"), backend_failures(self.backend.name):
            images = [paste_back(job, image) for image in self.vae.images(latents, decoder)]
        pictures = [Picture(image, self._record(one, tiled)) for image, one in zip(images, job.singles(), strict=True)]
        return Result(pictures, latents, watch.seconds)

    def _prepare(self, job: Job, plan: list[StepKind], tiled: bool) -> Decoder:
        """Every build starts before any is waited for."""
        self.adapters.use(job)
        self._bind()
        steps = Counter((job.images * kind.branches, *latent_shape(job)[1:]) for kind in plan)
        with backend_failures(self.backend.name):
            if not tiled:
                self.backend.prefetch_decoder(self.vae, job.size)
            for shape, count in steps.items():
                self.denoiser.prefetch(shape, count)
            for shape in steps:
                self.denoiser.admit(shape)
                self.backend.record_use(shape[0], job.size)
            return self.autoencoder.tiled_decoder() if tiled else self.backend.decoder(self.vae, job.size)

    @contextmanager
    def _phase(self, watch: Stopwatch, name: str) -> Iterator[None]:
        with watch(name):
            yield
            if self.low_vram:  # The DiT runs on a stream of its own, and PyTorch keeps spare memory for each stream.
                torch.cuda.empty_cache()

    def _record(self, job: Job, tiled: bool) -> dict[str, Any]:
        return {
            **job.record(),
            "schedule": asdict(self.schedule),
            "model": self.files.name,
            "version": self.arch.version,
            "backend": self.denoiser.last_backend.name,
            "library": self.denoiser.last_backend.library,
            "preset": self.settings.preset,
            "precision": self.precision,
            "tiled_vae": tiled,
            "device": describe(self.device),
            "hydit": __version__,
            "machine_generated": True,
        }
