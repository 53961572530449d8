"""What `hydit sample` puts out: its phases as they begin, its pictures, and a sweep's sheet."""

import argparse
import itertools
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hydit.cli.sweep import Sweep
from hydit.errors import InputError
from hydit.host.files import require_writable, user_path
from hydit.request.request import Request

if TYPE_CHECKING:
    from PIL import Image

    from hydit.pictures.png import Picture

log = logging.getLogger(__name__)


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
    """Making one checks that it can be written. Leaving it waits for the last file."""

    def __init__(self, options: argparse.Namespace, sweep: Sweep | None, requests: Sequence[Request]) -> None:
        from hydit.pictures.png import NumberedFolder
        from hydit.pictures.saver import Saver

        self._sweep = sweep
        self._file = options.output and _checked_file(options.output, () if sweep else requests)
        self._first: Path | None = None
        self._tiles: list[Image.Image] = []
        self._numbers = itertools.count(1)
        if self._file and not sweep:
            _require_free_names(self._file, options.count * requests[0].images, [options.source, *_inputs(requests[0])])
            self._saver = Saver(self._write_named, self._on_saved)
        else:
            require_writable(options.results_dir, "--results-dir")
            folder = NumberedFolder(options.results_dir)
            self._saver = Saver(lambda picture: folder.add(picture.png()), self._on_saved)

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._saver.__exit__()
        if self._sweep and not failure:
            self._write_sheet(self._sweep)

    def add(self, pictures: Sequence["Picture"]) -> None:
        """Save a request's pictures. The sheet shows the first."""
        from hydit.pictures.grid import tile, tile_side

        if self._sweep:
            self._tiles.append(tile(pictures[0].image, tile_side(self._sweep.rows, self._sweep.columns)))
        self._saver.submit(pictures)

    def _write_named(self, picture: "Picture") -> Path:
        from hydit.pictures.png import numbered_name

        path = numbered_name(self._file, next(self._numbers))
        picture.write(path)
        return path

    def _on_saved(self, path: Path, seed: int) -> None:
        self._first = self._first or path
        print(f"{path} (seed {seed})", flush=True)

    def _write_sheet(self, sweep: Sweep) -> None:
        from hydit.pictures.grid import labelled_grid
        from hydit.pictures.png import Picture, write_beside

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
    from hydit.pictures.png import has_settings, numbered_name

    read = [path for path in inputs if path and path.exists()]
    for number in range(2, count + 1):
        path = numbered_name(file, number)
        if path.exists() and (any(map(path.samefile, read)) or not has_settings(path)):
            raise InputError(f"picture {number} would replace {path}, which is yours; choose another --output")


def _checked_file(name: Path, requests: Sequence[Request]) -> Path:
    from hydit.pictures.metadata import require_fits_jpeg
    from hydit.pictures.png import kind_of

    file = user_path(name)
    if kind_of(file) == "jpeg":
        for request in requests:
            require_fits_jpeg(request.prompt, request.negative, request.original_prompt)
    if file.is_dir():
        raise InputError(f"--output {file} is a folder; name a file, or use --results-dir")
    require_writable(file.parent, "--output")
    return file
