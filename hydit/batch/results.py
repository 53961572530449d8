"""A batch's folder: its pictures, and the record of them.

A picture appears whole or not at all, and its name holds its row's key. The pictures are therefore the truth about what
is done, and the record, to which a line is added after each, is mended from them after a kill.
"""

import json
import os
import re
import shutil
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from hydit.batch.plan import KEY_LENGTH, Row
from hydit.errors import InputError
from hydit.host.files import staged
from hydit.pictures.png import Picture, read_settings
from hydit.request.job import offset_seed
from hydit.request.request import Request

FORMAT = 1
RECORD = "batch.jsonl"
_NAME = re.compile(rf"[0-9]+-([0-9a-f]{{{KEY_LENGTH}}})-([0-9])\.png")


@contextmanager
def open_results(folder: Path) -> Iterator["ResultsFolder"]:
    try:
        lock = FileLock(folder / ".batch.lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another batch is writing to {folder}; wait for it, or give another --results-dir") from error
    with (
        lock,
        (folder / RECORD).open("a+b") as record,
        closing(sqlite3.connect("", check_same_thread=False)) as index,
    ):
        try:
            yield ResultsFolder(folder, record, index)
        finally:
            shutil.rmtree(folder / ".batch.parts", ignore_errors=True)


class ResultsFolder:
    def __init__(self, folder: Path, record: BinaryIO, index: sqlite3.Connection) -> None:
        self._folder = folder
        self._record = record
        self._index = index
        self._lock = threading.Lock()
        index.execute("CREATE TABLE files (name PRIMARY KEY, key, image, recorded)")
        index.execute("CREATE INDEX keys ON files (key)")
        with os.scandir(folder) as entries:
            for entry in entries:
                match = _NAME.fullmatch(entry.name)
                if match:
                    index.execute("INSERT INTO files VALUES (?, ?, ?, 0)", (entry.name, match[1], int(match[2])))
        index.executemany("UPDATE files SET recorded = 1 WHERE name = ?", ((name,) for name in self._recorded()))

    def _recorded(self) -> Iterator[str | None]:
        self._record.seek(0)
        for number, line in enumerate(self._record, 1):
            try:
                entry: Any = json.loads(line) if line.strip() else {"format": FORMAT}
                found = entry["format"]
                name = entry.get("file")
            except (ValueError, KeyError, TypeError) as error:
                if line.endswith(b"\n"):
                    raise InputError(
                        f"line {number} of {self._folder / RECORD} is damaged; remove that line"
                    ) from error
                self._record.truncate(self._record.tell() - len(line))  # A kill came in the middle of writing it.
                return
            if found != FORMAT:
                raise InputError(f"{self._folder / RECORD} has format {found!r} and this hydit reads {FORMAT}; upgrade")
            yield name
            if not line.endswith(b"\n"):
                self._record.write(b"\n")

    def _present(self, row: Row) -> dict[int, tuple[str, bool]]:
        """As the folder was when this run began."""
        with self._lock:
            found = self._index.execute("SELECT image, name, recorded FROM files WHERE key = ?", (row.key,))
            return {image: (name, recorded) for image, name, recorded in found}

    def reconcile(self, row: Row) -> bool:
        """Record the row's pictures that the record lacks, and say whether they are all there."""
        for name, recorded in self._present(row).values():
            if not recorded:
                self._write(row, status="done", file=name, settings=read_settings(self._folder / name))
        return self.is_done(row)

    def is_done(self, row: Row) -> bool:
        return len(self._present(row)) == row.request.images

    def remaining(self, row: Row) -> Request:
        """A row with a random seed that was stopped half way goes on with the seed that it drew."""
        present = self._present(row)
        if row.request.seed != -1 or not present:
            return row.request
        image, (name, _) = present.popitem()
        seed = read_settings(self._folder / name)["request"]["seed"]
        return replace(row.request, seed=offset_seed(seed, -image))

    def save(self, row: Row, pictures: Sequence[Picture]) -> None:
        present = self._present(row)
        for image, picture in enumerate(pictures):
            if image not in present:
                name = f"{row.number:06}-{row.key}-{image}.png"
                with staged(self._folder / ".batch.parts", picture.png()) as part:
                    part.replace(self._folder / name)
                self._write(row, status="done", file=name, settings=picture.settings)

    def fail(self, row: Row, cause: str) -> None:
        self._write(row, status="failed", prompt=row.request.prompt, error=cause)

    def _write(self, row: Row, **facts: Any) -> None:
        entry = {"format": FORMAT, "row": row.number, "line": row.line, "key": row.key, **facts, "notes": row.notes}
        self._record.write(json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._record.flush()
