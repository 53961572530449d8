"""Every row, checked and put in the order of least work. They are kept on disk, so that memory stays flat."""

import hashlib
import itertools
import json
import logging
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from hydit.batch.columns import NOTE, PATHS, row_flags
from hydit.batch.table import Cells, read_table
from hydit.errors import InputError
from hydit.files import user_path
from hydit.inputs import Lora
from hydit.request import Request

log = logging.getLogger(__name__)

MAX_ROWS = 10_000_000
KEY_LENGTH = 16


class Row(NamedTuple):
    number: int
    """Counted from 1, without the header and blank rows."""
    line: int
    key: str
    """Follows what the row asks for, and not where it stands, so that a file can be edited between runs."""
    request: Request
    notes: dict[str, Any]


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:KEY_LENGTH]


def _stated(value: Any) -> Any:
    """Without the fields that have their defaults, so that a new option changes no key."""
    if not hasattr(value, "__dataclass_fields__"):
        return value
    return {f.name: _stated(given) for f in fields(value) if (given := getattr(value, f.name)) != f.default}


class Plan:
    """`make_request` takes a row's flags. `setting` is all else that decides a picture, and goes into every key."""

    def __init__(
        self,
        path: Path,
        make_request: Callable[[dict[str, Any]], Request],
        check: Callable[[Request], object],
        setting: object,
    ) -> None:
        self._path, self._make_request, self._check, self._setting = path, make_request, check, setting
        self._rows = sqlite3.connect("")
        self._rows.execute("CREATE TABLE rows (number INTEGER PRIMARY KEY, line, kind, content, repeat, flags, notes)")
        self._rows.execute("CREATE INDEX repeats ON rows (content, repeat)")
        self.size = self.pictures = 0
        if faults := self._report(self._read()):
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
            first = last = next(run)[0]
            faults += bool(fault)
            for last, _ in run:  # noqa: B007, B031
                faults += bool(fault)
            if fault:
                log.error(
                    "%s, %s: %s", self._path, f"line {first}" if first == last else f"lines {first}-{last}", fault
                )
        return faults

    def _add(self, line: int, cells: Cells) -> None:
        flags = row_flags(cells)
        self._check(request := self._request(flags))
        content = digest(_stated(self._make_request(flags)), self._setting)
        (last,) = self._rows.execute("SELECT max(repeat) FROM rows WHERE content = ?", (content,)).fetchone()
        control = request.control and (request.control.type, request.control.model)
        kind = str((control, bool(request.reference), request.loras, request.size, request.images))
        notes = {name.removeprefix(NOTE): value for name, value in cells.items() if name.startswith(NOTE)}
        values = self.size, line, kind, content, 0 if last is None else last + 1, json.dumps(flags), json.dumps(notes)
        self._rows.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        self.pictures += request.images

    def _request(self, flags: dict[str, Any]) -> Request:
        """Paths in a file start from the file's folder. A LoRA that is not there may be one in ckpts."""
        folder = self._path.parent
        placed: dict[str, Any] = {name: folder / user_path(flags[name]) for name in PATHS if name in flags}
        if "lora" in flags:
            loras = [(user_path(name), strength) for name, strength in map(Lora.of, flags["lora"])]
            placed["lora"] = [(folder / path if (folder / path).exists() else path, weight) for path, weight in loras]
        return self._make_request(flags | placed)

    def __iter__(self) -> Iterator[Row]:
        """Rows that share adapters and a shape come together, since changing either costs time."""
        query = "SELECT number, line, content, repeat, flags, notes FROM rows ORDER BY kind, number"
        for number, line, content, repeat, text, notes in self._rows.execute(query):
            request = self._request(flags := json.loads(text))
            # A row that is written twice asks for two pictures, and not for one picture twice.
            request = request if "seed" in flags else request.after(repeat)
            yield Row(number, line, digest(content, repeat), request, json.loads(notes))
