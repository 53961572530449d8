"""Every row, checked with the files that it names, and put in the order of least work. Rows are kept on disk."""

import itertools
import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hydit.batch.conventions import Conventions
from hydit.batch.table import NOTE, PATHS, Cells, read_table, row_values
from hydit.catalog import family_named
from hydit.errors import InputError
from hydit.host.files import user_path
from hydit.host.records import digest_of
from hydit.request.fields import Values, request_arguments
from hydit.request.kinds import Lora
from hydit.request.recipe import IDENTITY_FORMAT, Identity
from hydit.request.request import Request
from hydit.request.settings import Preset, recorded_schedule
from hydit.request.sizes import MIN_SIDE
from hydit.request.table import SAMPLERS, Control, Reference

if TYPE_CHECKING:
    from hydit.models.locate import ModelFiles

log = logging.getLogger(__name__)


class RowInspector:
    def __init__(self, files: "ModelFiles | None", scales: Path | None, schedule: Mapping[str, Any]) -> None:
        """`files` is None while the model is yet to be fetched. `schedule` overrides the fields of the model's own."""
        from hydit.models.adapters import AdapterReader
        from hydit.models.identity import model_identity

        self.defaults = (files or family_named(None)).defaults
        self._features = files.features if files else None
        self._pictures = lru_cache(maxsize=100_000)(self._inspect_pictures)
        self._adapters = None
        if files:
            checkpoint = files.read_checkpoint()
            self._schedule = files.schedule(checkpoint, schedule)
            self._adapters = AdapterReader(files, checkpoint)
            self._model = cache(partial(model_identity, files, scales))

    def __call__(self, request: Request, version: int = IDENTITY_FORMAT) -> Identity:
        """Return the identity that the row's pictures would record. Raises what making the row would."""
        from hydit.models.identity import adapter_identity

        if self._features:
            self._features.require_request(request)
            if request.hires and (request.size or not request.input_pictures()):  # The limit on the enlarged size.
                Request("", size=request.size, hires=request.hires, sampler=SAMPLERS[0]).resolve(self.defaults)
        identity: Identity = {}
        for part in _picture_requests(request):
            digests = self._pictures(part)
            if isinstance(digests, str):
                raise InputError(digests)
            identity |= digests
        if self._adapters is None:
            return identity
        self._adapters.check(request)
        return self._model(version) | adapter_identity(self._adapters.find(request), version) | identity

    def has_schedule_of(self, settings: Mapping[str, Any]) -> bool:
        """Return whether the picture with these settings had the noise schedule that a run would have now."""
        return recorded_schedule(settings["schedule"]) == self._schedule

    def _inspect_pictures(self, request: Request) -> Identity | str:
        try:
            return replace(request, sampler=SAMPLERS[0]).resolve(self.defaults).picture_digests()
        except InputError as error:
            return str(error)


def _picture_requests(request: Request) -> Iterator[Request]:
    """For each input picture, a request with no more than decides how it is read."""
    any_size = (MIN_SIDE, MIN_SIDE)
    size = any_size if request.size else None
    if request.image is not None:
        hires = request.hires if request.only_enlarges else None
        use: dict[str, Any] = {"mask": request.mask, "outpaint": request.outpaint, "hires": hires}
        yield Request("", image=request.image, size=size, levels=request.levels, only_masked=request.only_masked, **use)
        size = any_size  # The size follows this picture, and not the control image.
    if request.control:
        yield Request(
            "", control=Control(request.control.image, request.control.type), size=size, levels=request.levels
        )
    if request.reference:
        yield Request("", reference=Reference(request.reference.image))
    if request.edit:
        yield Request("", edit=request.edit, size=size)


MAX_ROWS = 10_000_000


class Row(NamedTuple):
    number: int
    """Counted from 1, without the header and blank rows."""
    line: int
    key: str
    """Follows what the row asks for, and not where it stands, so that a file can be edited between runs."""
    request: Request
    notes: dict[str, Any]
    contents: Identity
    """The key follows the names of the row's files, and this follows what they hold."""


def _stated(value: Any) -> Any:
    """Return the value without the fields that have their defaults, so that a new option changes no key."""
    if not is_dataclass(value):
        return value
    stated = {}
    for field in fields(value):
        given = getattr(value, field.name)
        if given != field.default:
            stated[field.name] = _stated(given)
    return stated


class PromptRows:
    """`defaults` apply wherever a row is silent. `setting` is all else that decides a picture, and is in every key."""

    def __init__(
        self,
        path: Path,
        defaults: Values,
        inspect: RowInspector,
        setting: object,
        conventions: Conventions = Conventions.CURRENT,
        older_preset: Preset | None = None,
    ) -> None:
        self.conventions = conventions
        self.older_preset = older_preset
        self._path = path
        self._defaults = defaults
        self.inspect = inspect
        self._setting = setting
        self._rows = sqlite3.connect("")
        self._rows.execute(
            "CREATE TABLE rows (number INTEGER PRIMARY KEY, line, kind, content, repeat, given, notes, files)"
        )
        self._rows.execute("CREATE INDEX repeats ON rows (content, repeat)")
        self.size = 0
        self.pictures = 0
        faults = self._report(self._read())
        if faults:
            raise InputError(f"{faults} of the {self.size} rows in {path} cannot be made; mend them. Nothing was made")
        if not self.size:
            raise InputError(f"{path} holds no prompts; write one on each row")

    def _read(self) -> Iterator[tuple[int, str | None]]:
        for line, cells in read_table(self._path):
            self.size += 1
            if self.size > MAX_ROWS:
                raise InputError(f"{self._path} is past the limit of {MAX_ROWS:,} rows; split it")
            try:
                if isinstance(cells, InputError):
                    raise cells
                self._add(line, cells)
                yield line, None
            except InputError as error:
                yield line, str(error)

    def _report(self, verdicts: Iterator[tuple[int, str | None]]) -> int:
        """A bad flag spoils every row, so a run of rows with one fault is named once."""
        faults = 0
        for fault, run in itertools.groupby(verdicts, key=lambda verdict: verdict[1]):
            if fault is None:
                continue
            first, _ = next(run)
            last = first
            faults += 1
            for line, _ in run:  # noqa: B031
                last = line
                faults += 1
            lines = f"line {first}" if first == last else f"lines {first}-{last}"
            log.error("%s, %s: %s", self._path, lines, fault)
        return faults

    def _add(self, line: int, cells: Cells) -> None:
        values = row_values(cells)
        request = self._request(self._placed(values))
        contents = self.inspect(request)
        content = digest_of(self._asked_for(self._seeded(values)), self._setting)
        (last_repeat,) = self._rows.execute("SELECT max(repeat) FROM rows WHERE content = ?", (content,)).fetchone()
        repeat = 0 if last_repeat is None else last_repeat + 1
        control = request.control and (request.control.type, request.control.model)
        kind = str((control, bool(request.reference), request.loras, request.size, request.images))
        notes = {name.removeprefix(NOTE): value for name, value in cells.items() if name.startswith(NOTE)}
        entry = (self.size, line, kind, content, repeat, json.dumps(values), json.dumps(notes), json.dumps(contents))
        self._rows.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)", entry)
        self.pictures += request.images

    def _seeded(self, values: Values) -> Values:
        """A row with no seed gets one from its own cells, so that it follows neither the row's place nor the flags."""
        if "seed" in values or "seed" in self._defaults or self.conventions < Conventions.CURRENT:
            return values
        return {**values, "seed": int(digest_of(values), 16) % 2**31}

    def _request(self, values: Values) -> Request:
        arguments = request_arguments({**self._defaults, **values})
        return Request(**arguments | self.conventions.implied_arguments(arguments))

    def _asked_for(self, values: Values) -> dict[str, Any]:
        """Return what decides a row's key. Its paths are as they were written, wherever the file is."""
        given = request_arguments({**self._defaults, **values})
        asked = _stated(self._request(values))
        for name in self.conventions.implied_arguments(given):
            asked.pop(name, None)
            asked |= {name: given[name]} if name in given else {}
        return asked

    def _placed(self, values: Values) -> Values:
        """Paths in a file start from the file's folder. A LoRA that is not there may be one in hydit's home."""
        folder = self._path.parent
        placed = dict(values)
        for column in PATHS:
            if isinstance(values.get(column), list):
                placed[column] = [folder / user_path(name) for name in values[column]]
            elif column in values:
                placed[column] = folder / user_path(values[column])
        if "lora" in values:
            placed["lora"] = []
            for name, strength in map(Lora.of, values["lora"]):
                path = user_path(name)
                placed["lora"].append((folder / path if (folder / path).exists() else path, strength))
        return placed

    def __iter__(self) -> Iterator[Row]:
        """Rows that share adapters and a shape come together, since changing either costs time."""
        query = "SELECT number, line, content, repeat, given, notes, files FROM rows ORDER BY kind, number"
        for number, line, content, repeat, given, notes, files in self._rows.execute(query):
            values = json.loads(given)
            request = self._request(self._placed(self._seeded(values)))
            if "seed" not in values:  # A row that is written twice asks for two pictures, and not for one twice.
                request = request.after(repeat)
            yield Row(number, line, digest_of(content, repeat), request, json.loads(notes), json.loads(files))
