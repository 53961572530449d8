"""The public object: it holds one loaded model, changes it safely, and lets threads take turns on it."""

import logging
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hydit.backends.base import Backend
from hydit.backends.choose import require_runnable
from hydit.errors import InputError
from hydit.host.devices import describe, device_guard, enough_memory, resolve_device, synchronize
from hydit.host.file_index import remember_places
from hydit.host.hashing import hashing
from hydit.host.imports import collect_garbage, exempt_from_collection
from hydit.messages import Message, listed, warn
from hydit.models.identity import changed_loras, remember_model
from hydit.models.locate import DEFAULT_ROOT, ModelFiles, demo_root, locate
from hydit.pipeline.early_builds import check_and_start_building
from hydit.pipeline.generation import OnPhase, Result, run_job
from hydit.pipeline.loaded_model import LoadedModel, ModelConfig, Reusable
from hydit.prompts import bare, has_weights
from hydit.request.recipe import Difference, Recipe, format_of
from hydit.request.request import Job, Request
from hydit.request.settings import Settings
from hydit.sampling.loop import Preview, Progress

log = logging.getLogger(__name__)


class Pipeline:
    """A loaded model. Threads may share one, and take turns on it."""

    def __init__(
        self,
        model_root: str | Path = DEFAULT_ROOT,
        *,
        demo: bool | str = False,
        dit_weight: str | Path | None = None,
        text_encoder_weight: str | Path | None = None,
        vae_weight: str | Path | None = None,
        dit_only: bool = False,
        load_key: str | None = None,
        models_dirs: str | Path | Iterable[str | Path] = (),
        release: str | None = None,
        schedule: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """Load a model, downloading it first if it is on the hub and not yet on disk.

        Args:
            model_root: A model's folder, ComfyUI's single file, a hub id, or a release's name such as "z-image-turbo".
            demo: Load a small model in the package instead: HunyuanDiT's, or with "klein" FLUX.2 klein's.
            dit_weight: A DiT's file. The text encoders and the VAE that it lacks are those of `model_root`.
            text_encoder_weight: A file to take the text encoder's weights from, as ComfyUI keeps them.
            vae_weight: A file to take the VAE's weights from.
            dit_only: Leave unread any text encoders and VAE that `dit_weight` holds.
            load_key: Which of a training checkpoint's DiTs to take.
            models_dirs: ComfyUI's or Forge's `models`, whose files then go by name. $HYDIT_MODELS_DIR adds more.
            release: Which of its family's releases a lone DiT is, such as "z-image-turbo". It is remembered.
            schedule: Fields of `Schedule` or `FlowSchedule` that override those of the model's own.
            **settings: Fields of `Settings`, such as `mode`, `precision` and `preset`.

        Raises:
            InputError: The files are not a whole model, or the settings cannot run here.
        """
        chosen = Settings(**settings)
        self.device = resolve_device(chosen.device)
        require_runnable(chosen.mode, self.device)
        start = partial(check_and_start_building, chosen, self.device)
        files = locate(
            demo_root(demo) if demo else model_root,
            dit_weight,
            load_key,
            before_download=start,
            text_encoder_weight=text_encoder_weight,
            vae_weight=vae_weight,
            dit_only=dit_only,
            models_dirs=models_dirs,
            release=release,
        )
        self.config = ModelConfig.resolve(files, chosen, self.device, schedule or {})
        start(files.family, files)
        self._lock = threading.RLock()
        self.has_one_job = False
        """A caller that will draw once sets it, so that no graph is recorded that would not repay its cost."""
        self._kept = Reusable()
        self._model: LoadedModel | None = None
        self._load(self.config)

    def __str__(self) -> str:
        config = self.config
        model = f"{config.files.name} ({config.files.card.description or config.checkpoint.title})"
        return f"{model} on {describe(self.device)}: {self.backend.name}, {self.backend.library}, {config.precision}"

    def __call__(self, prompt: str, **options: Any) -> Result:
        """Make pictures of `prompt`. `options` are the other fields of `Request`, and the result is `generate`'s."""
        return self.generate(Request(prompt, **options))

    @torch.no_grad()
    def generate(
        self,
        request: Request,
        progress: Progress | None = None,
        preview: Preview | None = None,
        on_phase: OnPhase | None = None,
    ) -> Result:
        """Make a request's pictures. An exception in a callback stops the run, and leaves the pipeline usable.

        If one of the model's files has changed, it is loaded again first.

        Args:
            request: What to draw.
            progress: Is called with the steps done and their total.
            preview: Is called with a small picture every few steps.
            on_phase: Is called with the name of each phase as it begins.

        Returns:
            The pictures with their settings, the final latents, and the seconds that each phase took.
        """
        with self._lock:
            if self.config.is_outdated:
                self.switch(self.config.files.located_again())
            job = self.resolve(request)
            self._warn_about(job)
            with (
                self._on_device(f"{job.images} of {job.size[0]}x{job.size[1]}"),
                self.model.room_for(job, self.has_one_job) as plan,
            ):
                result = run_job(self.model, job, plan, progress, preview, on_phase)
        remember_places(result.pictures[0].settings["contents"], request.input_pictures())
        return result

    def resolve(self, request: Request) -> Job:
        """Return the request with every choice made that it leaves to the model or to the preset."""
        self.config.files.features.require_request(request)
        return request.resolve(self.config.defaults, self.config.preset)

    def differences(self, recipe: Recipe, request: Request | None = None) -> list[Difference]:
        """Return what this pipeline does otherwise than the run that made a picture.

        Args:
            recipe: What `read_recipe` gives for the picture.
            request: The one that will run, if that is not the recipe's own. Its input pictures take memory too.
        """
        version = format_of(recipe.setup.identity)
        with self._lock:
            plan = self.model.plan_for((request or recipe.request).resolve(self.config.defaults, self.config.preset))
        found = recipe.differences(self.config.setup(self.backend.name, version, plan))
        return found + changed_loras(recipe, self.config.files)

    def load(
        self, model_root: str | Path | None = None, *, dit_weight: str | Path | None = None, load_key: str | None = None
    ) -> None:
        """Change to another checkpoint, keeping the engines.

        The arguments are those of the constructor. With no `model_root`, the text encoders and the VAE stay too,
        unless the new file holds its own.
        """
        files = self.config.files
        root = model_root or files.root
        self.switch(locate(root, dit_weight, load_key, dit_only=files.dit_only, models_dirs=files.models_dirs))

    def switch(self, files: ModelFiles | None = None, **settings: Any) -> None:
        """Change any of the constructor's `settings`, or the model's `files`, loading only what differs.

        If that fails, the pipeline is as it was.
        """
        fixed = settings.keys() & {"device", "low_vram"}
        if fixed:
            raise InputError("{fixed} cannot change in a running pipeline; make another Pipeline", fixed=min(fixed))
        with self._lock:
            old = self.config
            chosen = replace(old.settings, **settings)
            config = ModelConfig.resolve(files or old.files, chosen, self.device, old.schedule_overrides)
            self._unload_for(config)
            self._load(config)

    @property
    def model(self) -> LoadedModel:
        """All that is on the device. After a failed switch, this loads again whatever had been freed for it."""
        with self._lock:
            return self._model or self._load(self.config)

    @property
    def backend(self) -> Backend:
        """The one that ran the last step. In auto mode it changes when a backend is ruled out."""
        return self.model.denoiser.last_backend

    def _unload_for(self, config: ModelConfig) -> None:
        """Free what `config` cannot use, so that old and new are never both in memory."""
        if self._model:
            self._kept = self._model.components()
        self._kept = self._kept.shared_by(self.config, config)
        with device_guard(self.device):
            synchronize(self.device)
            self._model = None
            if self._kept.adapters is None:
                collect_garbage()

    def _load(self, config: ModelConfig) -> LoadedModel:
        purpose = Message("the model in {precision}", precision=config.precision)
        try:
            with hashing(file.path for file in config.stamps.all), self._on_device(purpose):
                model = LoadedModel(config, self._kept)
            remember_model(config.files, config.identity, config.settings.scales)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Frees what was half loaded.
            raise
        if self._kept.adapters is None:
            exempt_from_collection()
        self.config = config
        self._model = model
        self._kept = Reusable()
        return model

    @contextmanager
    def _on_device(self, purpose: str) -> Iterator[None]:
        """This goes around all loading and generating."""
        with device_guard(self.device), enough_memory(self.device, purpose):
            yield

    def _warn_about(self, job: Job) -> None:
        good = self.config.files.offered(self.config.defaults)
        if good.is_far(job.size):
            sizes = listed(f"{height}x{width}" for height, width in good.sizes)
            size = "{}x{}".format(*job.size)
            warn("{size} is far from the trained sizes and may look poor. Good ones: {sizes}.", size=size, sizes=sizes)
        if self.config.is_tuned_for_other_weights:
            warn(
                "The preset {preset} was tuned on other weights; check it with `hydit verify`.",
                preset=self.config.settings.preset,
            )
        family = self.config.files.family
        if not family.features.weights_words and (has_weights(job.prompt) or has_weights(job.negative)):
            warn("{family} cannot weight words, so it reads the prompt without its weights.", family=family.name)
        note = self.config.files.card.vocabulary_note(f"{bare(job.prompt)} {bare(job.negative)}")
        if note:
            log.warning(note)
