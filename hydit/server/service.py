"""What visitors may ask of the pipeline. They choose by name among what the server offers, and never give a path."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from hydit.backends.tensorrt.store import Store, summary
from hydit.catalog.family import Family
from hydit.errors import InputError, require_choice
from hydit.host.files import CUSTOMERS, home, user_path
from hydit.messages import Message, warn
from hydit.models.adapters import AdapterIndex, AdapterReader
from hydit.models.checkpoints import CheckpointIndex
from hydit.models.folders import NamedFiles, name_some
from hydit.models.locate import ModelFiles
from hydit.models.loras import FittingLoras, find_lora, lora_names, recorded_as
from hydit.pictures.png import NumberedFolder, Picture
from hydit.pictures.reading import require_picture
from hydit.request.fields import FIELDS
from hydit.request.kinds import Lora, PictureFile
from hydit.request.request import Request
from hydit.request.settings import preset_names
from hydit.server import work
from hydit.server.caps import Caps
from hydit.server.content_filter import ContentFilter
from hydit.server.metrics import Metrics
from hydit.server.queue import Queue, Ticket
from hydit.tools.doctor import Diagnosis
from hydit.weights.lora import recorded_path
from hydit.workers.local import RunState, Workers


@dataclass(frozen=True)
class GenerationRequest:
    """None is what the server was started with."""

    request: Request
    backend: str | None = None
    preset: str | None = None
    checkpoint: str | None = None
    enhance: bool = False
    read_mask: Callable[[Any], Image.Image] | None = None
    """For a mask that marks what changes in another way than hydit's."""
    warnings: tuple[str, ...] = ()


class MadePicture(NamedTuple):
    picture: Picture
    png: bytes
    path: Path | None
    """None if the server saves nothing."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.picture.settings


@dataclass
class Latest:
    """What last ran, for any customer."""

    files: ModelFiles
    backend: str
    """That of a request that named none. In auto mode it changes when one is ruled out."""
    precision: str


class GenerationService:
    def __init__(
        self,
        workers: Workers,
        results: Path | None,
        queue_size: int,
        standing_loras: Sequence[Lora] = (),
        rewriter: str | None = None,
        caps: Caps | None = None,
        content_filter: ContentFilter | None = None,
        hides_settings: bool = False,
        started_as: str = "",
    ) -> None:
        """`standing_loras` go into every picture. With a `rewriter`, requests may have their prompts rewritten.

        `started_as` is what the command called the model, which requests may call it too.
        """
        self.customer: str | None = None
        self.content_filter = content_filter
        self.hides_settings = hides_settings
        self.workers = workers
        self.info = workers.info
        self.files = self.info.files
        self.results = results and results.resolve()
        self.rewriter = rewriter
        self.caps = caps or Caps()
        self.queue = Queue(queue_size, workers.count)
        self.metrics = Metrics(self.queue, lambda: self.is_ready)
        self.adapters = AdapterIndex(self.files.root)
        self.checkpoints = CheckpointIndex(self.files, started_as)
        self.standing_loras = [
            Lora(str(recorded_path(find_lora(name, self.files))), weight) for name, weight in standing_loras
        ]
        self.backends = ["auto", *self.info.backends] if self.info.settings.mode == "auto" else self.info.backends
        self.latest = Latest(self.files, self.info.backend, self.info.precision)
        self.saved = 0
        """How many pictures this customer has had saved."""
        self._own_loras: Path | None = None
        self._fitting: dict[Path | None, FittingLoras] = {None: FittingLoras(lambda header: True)}
        self._folder = self.results and NumberedFolder(self.results)
        self._unfiltered: set[Family] = set()
        for family in self.checkpoints.families():
            self._warn_if_unfiltered(family)

    def for_customers(self, names: Sequence[str]) -> dict[str | None, "GenerationService"]:
        """Several customers each get a service with its own pictures and LoRAs, and share all else."""
        if len(names) < 2:
            self.customer = next(iter(names), None)
            return {self.customer: self}
        services: dict[str | None, GenerationService] = {}
        for name in names:
            own = services[name] = copy.copy(self)
            own.customer = name
            own.results = self.results and self.results / name
            own._folder = own.results and NumberedFolder(own.results)
            own._own_loras = user_path(home().absolute() / CUSTOMERS / name / "lora")
        return services

    def _warn_if_unfiltered(self, family: Family) -> None:
        if family.asks_for_filter and not self.content_filter and family not in self._unfiltered:
            self._unfiltered.add(family)
            warn(
                "This server offers {family}, whose licence asks a service for a content filter. Give --filter.",
                family=family.name,
            )

    @property
    def has_neighbours(self) -> bool:
        """Whether it is that of one among several customers."""
        return self._own_loras is not None

    @property
    def is_ready(self) -> bool:
        return self.workers.is_ready and not self.queue.is_closed

    def start(self) -> Ticket[None]:
        """It ends when a worker has warmed up."""
        return self.queue.submit(partial(self.workers.run, work.nothing))

    def submit(
        self,
        *orders: GenerationRequest,
        preview: bool = False,
        finish: Callable[[list[MadePicture]], Any] = lambda made: made,
    ) -> Ticket:
        """Each order is one turn in the queue. A fault that shows without the model is raised here, before any waiting.

        Input pictures stay encoded until their turn, so that what waits takes little memory.
        """
        self.queue.require_room(self.customer)
        self.caps.require_count([order.request for order in orders])
        runs = [self._admit(order) for order in orders]
        pictures: list[Picture] = []
        shows_previews = preview and not self.content_filter  # A classifier would be unsure of a rough picture.

        def take_turn(ticket: Ticket) -> Ticket:
            pictures.extend(self._make(runs[ticket.turn], orders[ticket.turn], shows_previews, ticket))
            return ticket

        def deliver(ticket: Ticket) -> Any:
            if self.content_filter:
                self.content_filter.require_harmless(picture.image for picture in pictures)
            return finish([self._save(picture, ticket) for picture in pictures])

        return self.queue.submit(take_turn, deliver, len(orders), self.customer)

    def follow(self, route: str, submit: Callable[[], Ticket]) -> Ticket:
        return self.metrics.follow(route, self.customer, submit)

    def examine(self) -> Ticket[tuple[list[Diagnosis], list[str], ModelFiles]]:
        """Examine the machine in the queue's order, because the checks run engines. Also list those, and the model."""

        def run(ticket: Ticket) -> tuple[list[Diagnosis], list[str], ModelFiles]:
            files = self.latest.files
            return self.workers.run(partial(work.examine_machine, files), ticket), self.engines(), files

        return self.queue.submit(run, customer=self.customer)

    def engines(self) -> list[str]:
        store = Store(Path(self.info.settings.engine_dir))
        return [summary(store, name) for name in store.names()]

    @property
    def loras(self) -> NamedFiles:
        return lora_names(self.files, customers_own=self._own_loras)

    def fitting_loras(self, files: ModelFiles | None) -> dict[str, str]:
        """Return the names of the LoRAs that fit this model, or else of them all, with their trigger words."""
        loras = self.loras
        if files and loras.versions and files.dit not in self._fitting:
            self._fitting[files.dit] = FittingLoras(AdapterReader(files, files.read_checkpoint()).could_fit)
        return self._fitting[files.dit if files and loras.versions else None](loras)

    def lora_files(self, recorded: str) -> list[Path]:
        """Return the files that this server has for the LoRA that a picture records by this name."""
        standing = [find_lora(name, self.files) for name, _ in self.standing_loras if Path(name).name == recorded]
        return recorded_as(recorded, self.loras) + standing

    def _admit(self, order: GenerationRequest) -> work.WorkerRequest:
        mode = order.backend or self.info.settings.mode
        preset = order.preset or self.info.settings.preset
        require_choice(Message("the backend"), mode, self.backends)
        require_choice(Message("the preset"), preset, preset_names())
        if order.enhance and not self.rewriter:
            raise InputError("this server rewrites no prompts; start it with --enhance")
        for field in FIELDS:
            record = getattr(order.request, field.group) if field.group else order.request
            if record and isinstance(field.option.kind, PictureFile) and getattr(record, field.name) is not None:
                require_picture(getattr(record, field.name), field.option.what)
        for picture in order.request.edit:
            require_picture(picture, Message("the picture to edit"))
        files = self.checkpoints.files(order.checkpoint)
        files.features.require_request(order.request)
        self._warn_if_unfiltered(files.family)
        request = self._with_paths(self.caps.admit(order.request, files.defaults))
        return work.WorkerRequest(files, mode, preset, request, self.rewriter if order.enhance else None)

    def _with_paths(self, request: Request) -> Request:
        loras = self.loras
        asked = []
        for name, strength in map(Lora.of, request.loras):
            file = loras.find(name) or _named("LoRA", name, loras.by_name)
            asked.append(Lora(str(recorded_path(file)), strength))
        asked_paths = {Path(lora.name).resolve() for lora in asked}
        standing = [lora for lora in self.standing_loras if Path(lora.name).resolve() not in asked_paths]
        control = request.control
        if control and control.model:
            control = replace(control, model=_named("ControlNet", str(control.model), self.adapters.controlnets()))
        reference = request.reference
        if reference and reference.model:
            model = _named("IP-Adapter", str(reference.model), self.adapters.ip_adapters())
            reference = replace(reference, model=model)
        return replace(request, loras=standing + asked, control=control, reference=reference)

    def _make(self, run: work.WorkerRequest, order: GenerationRequest, preview: bool, ticket: Ticket) -> list[Picture]:
        run = run._replace(request=_opened(run.request, order))
        job = run.request.resolve(run.files.defaults)
        height, width = job.final_size
        ticket.facts = {"model": run.files.name, "size": f"{width}x{height}", "steps": job.steps}
        self.caps.require_size(job.final_size)
        self.caps.require_size(job.size)
        earlier = [*ticket.state.warnings, *order.warnings]
        ticket.state = RunState(previews=ticket.state.previews)
        start = time.perf_counter()
        try:
            pictures = self.workers.run(partial(work.make_pictures, run, preview), ticket)
        finally:
            self.metrics.count_gpu_seconds(ticket, run.files.name, time.perf_counter() - start)
        ticket.state.warnings = list(dict.fromkeys(earlier + ticket.state.warnings))
        self.latest.files = run.files
        self.latest.precision = pictures[-1].settings["precision"]
        if run.mode == self.info.settings.mode:
            self.latest.backend = pictures[-1].settings["backend"]
        return pictures

    def _save(self, picture: Picture, ticket: Ticket) -> MadePicture:
        png = picture.png()
        made = MadePicture(picture, png, self._folder.add(png) if self._folder else None)
        self.saved += 1
        self.metrics.count_picture(ticket, picture.settings["model"])
        return made


def _opened(request: Request, order: GenerationRequest) -> Request:
    if order.read_mask and request.mask is not None:
        request = replace(request, mask=order.read_mask(request.mask))
    return request.opened()


def _named(kind: str, name: str, known: dict[str, Path]) -> Path:
    if name not in known:
        raise InputError(
            "there is no {kind} named {name!r}; this server has {known}",
            kind=kind,
            name=name[:80],
            known=name_some(list(known)) or Message("none"),
        )
    return known[name]
