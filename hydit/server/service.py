"""What visitors may ask of the pipeline. They choose by name among what the server offers, and never give a path."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hydit.backends.choose import runnable_modes
from hydit.backends.tensorrt.recipes import summary
from hydit.backends.tensorrt.store import Store
from hydit.errors import InputError, require_choice
from hydit.pictures.png import Picture
from hydit.pipeline import Pipeline
from hydit.request.lora import Lora
from hydit.request.presets import PRESETS
from hydit.request.request import Request
from hydit.server.queue import Queue, Ticket
from hydit.tools.doctor import Finding, examine
from hydit.weights.adapter_index import AdapterIndex
from hydit.weights.locate import ModelFiles, locate

API_DEFAULTS: dict[str, Any] = {"seed": -1}
"""Where the APIs differ from `Request`."""


@dataclass(frozen=True)
class GenerationRequest:
    """None is what the server was started with."""

    request: Request
    backend: str | None = None
    preset: str | None = None
    checkpoint: str | None = None


class SavedPicture(NamedTuple):
    path: Path
    settings: dict[str, Any]


class _Run(NamedTuple):
    files: ModelFiles
    mode: str
    preset: str
    request: Request


class GenerationService:
    def __init__(self, pipeline: Pipeline, results: Path, queue_size: int) -> None:
        self.pipeline = pipeline
        self.results = results.resolve()
        self.queue = Queue(queue_size)
        # These stay as they were at the start. The pipeline's own follow the last request.
        self.files = pipeline.files
        self.settings = pipeline.settings
        self.backend = pipeline.backend.name
        self.description = str(pipeline)
        self.backends = runnable_modes(pipeline.device)
        self._index = AdapterIndex(self.files.root)

    def loras(self) -> list[str]:
        return list(self._index.loras())

    def checkpoints(self) -> list[str]:
        """The first is the one that the server was started with."""
        own = [self.files.dit.resolve()]
        if self.files.own_dit:
            own.append(self.files.root.resolve())
        others = [name for name, path in self._index.checkpoints().items() if path.resolve() not in own]
        return [self.files.name, *others]

    def model(self, checkpoint: str | None) -> ModelFiles:
        if checkpoint in (None, self.files.name):
            return self.files
        require_choice("the checkpoint", checkpoint, self.checkpoints())
        path = self._index.checkpoints()[str(checkpoint)]
        return locate(path, fetch=False) if path.is_dir() else locate(self.files.root, path, fetch=False)

    def checkpoint_of(self, model: str) -> str | None:
        """The checkpoint whose pictures record this `ModelFiles.name`."""
        for name in self.checkpoints():
            with suppress(InputError):
                if self.model(name).name == model:
                    return name
        return None

    def submit(self, *orders: GenerationRequest, preview: bool = False) -> Ticket[list[SavedPicture]]:
        """The orders run back to back. A fault that shows without the model is raised here, before any waiting."""
        runs = [self._admit(order) for order in orders]
        return self.queue.submit(partial(self._make, runs, preview))

    def _admit(self, order: GenerationRequest) -> _Run:
        backend = order.backend or self.backend
        preset = order.preset or self.settings.preset
        require_choice("the backend", backend, self.backends)
        require_choice("the preset", preset, PRESETS)
        mode = self.settings.mode if backend == self.backend else backend
        loras = [Lora(str(self._lora(name)), strength) for name, strength in map(Lora.of, order.request.loras)]
        files = self.model(order.checkpoint)
        return _Run(files, mode, preset, replace(order.request, loras=loras).opened())

    def _lora(self, name: str) -> Path:
        """A PEFT LoRA goes by its folder, whose name is the one that a picture records."""
        known = self._index.loras()
        if name not in known:
            raise InputError(f"there is no LoRA named {name[:80]!r}; this server has {', '.join(known) or 'none'}")
        return known[name] if known[name].stem == name else known[name].parent

    def _make(self, runs: list[_Run], preview: bool, ticket: Ticket) -> list[SavedPicture]:
        made = []
        for files, mode, preset, request in runs:
            ticket.steps = None
            now = self.pipeline.settings
            if (files, mode, preset) != (self.pipeline.files, now.mode, now.preset):
                self.pipeline.switch(files, mode=mode, preset=preset)
            ticket.check()
            result = self.pipeline.generate(request, ticket.advance, ticket.show if preview else None)
            seconds = round((result.seconds["sample"] + result.seconds["decode"]) / request.images, 3)
            for picture in result.pictures:
                timed = Picture(picture.image, {**picture.settings, "seconds": seconds})
                made.append(SavedPicture(timed.save(self.results), timed.settings))
        return made

    def examine(self) -> Ticket[list[Finding]]:
        """In the queue, because the checks run engines."""
        return self.queue.submit(lambda _: list(examine(lambda: self.files, Path(self.settings.engine_dir))))

    def engines(self) -> list[str]:
        store = Store(Path(self.settings.engine_dir))
        return [summary(store, name) for name in store.names()]
