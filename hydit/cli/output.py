"""What `hydit sample` puts out: its phases as they begin, its pictures, and the sheet of a sweep.

`--sweep NAME=A,B,C` makes a picture for each combination of values.
"""

import argparse
import csv
import itertools
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from hydit.batch.table import NOTE, column_name, parse_cell
from hydit.errors import InputError, require_at_most
from hydit.host.files import require_writable, user_path, writing_behind
from hydit.pictures.grid import labelled_grid, tile, tile_side
from hydit.pictures.metadata import require_fits_jpeg
from hydit.pictures.png import NumberedFolder, Picture, has_settings, kind_of, numbered_name, write_beside
from hydit.request.fields import SIDES, Values, request_arguments
from hydit.request.kinds import Lora
from hydit.request.request import Request

log = logging.getLogger(__name__)

MAX_REQUESTS = 400
LABEL_LENGTH = 32
_LORA_STRENGTH = re.compile(r"lora([1-9][0-9]?)?[-_]strength", re.IGNORECASE)


@dataclass(frozen=True)
class Axis:
    name: str
    """As the user typed it."""
    key: str | int
    """A column, or the index of the LoRA whose strength changes."""
    texts: list[str]
    values: list[Any]

    @classmethod
    def parse(cls, text: str) -> "Axis":
        name, _, listed = text.partition("=")
        name = name.strip()
        texts = [cell.strip() for cell in next(csv.reader([listed.replace("\n", " ")], skipinitialspace=True))]
        if not texts:
            raise InputError(f"--sweep {text[:80]} has no values; give NAME=A,B,C, such as guidance=2,4,6")
        lora = _LORA_STRENGTH.fullmatch(name)
        if lora:
            return cls(name, int(lora[1] or 1) - 1, texts, [parse_cell("strength", cell) for cell in texts])
        column = column_name(name)
        if not column or column.startswith(NOTE):
            raise InputError(f"--sweep {name[:80]}: give the name of a picture's flag, such as seed, or lora-strength")
        return cls(name, column, texts, [parse_cell(column, cell) for cell in texts])

    def labels(self) -> list[str]:
        """The sheet's font has only Latin letters, so other values, and long ones, go by number."""
        if all(text.isascii() and text.isprintable() and len(text) <= LABEL_LENGTH for text in self.texts):
            return [f"{self.name} {text}" for text in self.texts]
        labels = [f"{self.name} #{number}" for number in range(1, len(self.texts) + 1)]
        for label, text in zip(labels, self.texts, strict=True):
            log.info("On the sheet, %s is %s", label, text)
        return labels


class Sweep:
    """The last axis runs across the sheet, and the others down it."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.axes = [Axis.parse(text) for text in texts]
        if len({axis.key for axis in self.axes}) < len(self.axes):
            raise InputError("--sweep names one field twice; give all its values in one, between commas")
        count = math.prod(len(axis.values) for axis in self.axes)
        require_at_most("the number of the sweep's combinations", count, MAX_REQUESTS, "give fewer values")
        self.columns = len(self.axes[-1].values)
        self.rows = count // self.columns

    def requests(self, usual: Values) -> list[Request]:
        """`usual` has the prompt and the other flags, by column."""
        combinations = itertools.product(*(axis.values for axis in self.axes))
        return [_request(usual, dict(zip((axis.key for axis in self.axes), one, strict=True))) for one in combinations]

    def labels(self) -> tuple[list[tuple[str, ...]], list[str]]:
        """Return the labels of the rows, and those of the columns."""
        *down, across = (axis.labels() for axis in self.axes)
        return list(itertools.product(*down)), across


def _request(usual: Values, swept: dict[str | int, Any]) -> Request:
    values = dict(usual) | {key: value for key, value in swept.items() if isinstance(key, str)}
    if any(side in values for side in SIDES):
        size = values.get("image_size", (None, None))
        values["image_size"] = tuple(values.pop(side, other) for side, other in zip(SIDES, size, strict=True))
        if None in values["image_size"]:
            raise InputError("a sweep of the height or the width needs the other; give --image-size too")
    loras = list(map(Lora.of, values.get("lora", ())))
    for key, strength in swept.items():
        if isinstance(key, int):
            if key >= len(loras):
                raise InputError(
                    f"the sweep changes the strength of LoRA {key + 1}, and there are {len(loras)}; give --lora"
                )
            loras[key] = Lora(loras[key].name, strength)
    return Request(**request_arguments(values | {"lora": loras}))


_TITLES = {
    "import": "Importing PyTorch and finding the model",
    "enhance": "Rewriting the prompt",
    "load": "Loading the model and its libraries",
    "prepare": "Preparing",
    "text": "Encoding the prompt",
    "decode": "Decoding",
}


class Phases:
    def __init__(self, first: str) -> None:
        self._seconds: dict[str, float] = {}
        self._current = first
        self._since = time.perf_counter()

    def begin(self, name: str) -> None:
        """This ends the phase before."""
        now = time.perf_counter()
        if name in _TITLES and name not in (*self._seconds, self._current):
            log.info("%s ...", _TITLES[name])
        self._seconds[self._current] = self._seconds.get(self._current, 0.0) + now - self._since
        self._current = name
        self._since = now

    def report(self) -> None:
        self.begin(self._current)
        times = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self._seconds.items())
        log.info("Seconds: %s; %.2f in all", times, sum(self._seconds.values()))


class Output:
    """Making one checks that it can be written."""

    def __init__(self, options: argparse.Namespace, sweep: Sweep | None, requests: Sequence[Request]) -> None:
        self._sweep = sweep
        self._file = options.output and _checked_file(options.output, () if sweep else requests)
        self._first: Path | None = None
        self._tiles: list[Image.Image] = []
        self._numbers = itertools.count(1)
        self._folder = None if self._file and not sweep else NumberedFolder(options.results_dir)
        if self._folder is None:
            _require_free_names(self._file, options.count * requests[0].images, [options.source, *_inputs(requests[0])])
        else:
            require_writable(options.results_dir, "--results-dir")

    @contextmanager
    def saving(self) -> Iterator[Callable[[Sequence[Picture]], None]]:
        """Yield what saves a request's pictures while the next are made. Leaving waits for the last file."""
        with writing_behind() as write:
            yield partial(write, self._save)
        if self._sweep:
            self._write_sheet(self._sweep)

    def _save(self, pictures: Sequence[Picture]) -> None:
        if self._sweep:  # The sheet shows the first.
            self._tiles.append(tile(pictures[0].image, tile_side(self._sweep.rows, self._sweep.columns)))
        for picture in pictures:
            if self._folder:
                path = self._folder.add(picture.png())
            else:
                path = numbered_name(self._file, next(self._numbers))
                picture.write(path)
            self._first = self._first or path
            print(f"{path} (seed {picture.settings['request']['seed']})" if picture.settings else path, flush=True)

    def _write_sheet(self, sweep: Sweep) -> None:
        assert self._first
        sheet = Picture(labelled_grid(self._tiles, *sweep.labels()), {"machine_generated": True})
        if self._file:
            sheet.write(self._file)
        path = self._file or write_beside(self._first.with_stem(f"sweep-{self._first.stem}"), sheet.png())
        print(f"{path} (the sheet)")


def _inputs(request: Request) -> list[Path]:
    return [Path(picture) for picture in request.input_pictures().values()]


def _require_free_names(file: Path, count: int, inputs: Sequence[Path | None]) -> None:
    """The user has named only the first file. The others may replace only hydit's pictures, and none that is read."""
    read = [path for path in inputs if path and path.exists()]
    for number in range(2, count + 1):
        path = numbered_name(file, number)
        if path.exists() and (any(map(path.samefile, read)) or not has_settings(path)):
            raise InputError(f"picture {number} would replace {path}, which is yours; choose another --output")


def _checked_file(name: Path, requests: Sequence[Request]) -> Path:
    file = user_path(name)
    if kind_of(file) == "jpeg":
        for request in requests:
            require_fits_jpeg(request.prompt, request.negative, request.original_prompt)
            if request.background == "transparent":
                raise InputError(f"--output {file} is a JPEG, which has no transparent background; use .png or .webp")
    if file.is_dir():
        raise InputError(f"--output {file} is a folder; name a file, or use --results-dir")
    require_writable(file.parent, "--output")
    return file
