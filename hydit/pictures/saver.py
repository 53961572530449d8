"""Saving pictures on another thread, while the next ones are made."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from hydit.pictures.png import Picture


class Saver:
    """Saves batches in order on another thread, while the next one is made. Leaving it waits for the last."""

    def __init__(self, write: Callable[[Picture], Path], on_saved: Callable[[Path, int], object]) -> None:
        """`on_saved` is given each file that `write` has made, and its seed."""
        self._write = write
        self._on_saved = on_saved
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._wait()

    def submit(self, pictures: Sequence[Picture]) -> None:
        self._wait()  # A full disk stops the run at the next batch, and pictures cannot pile up.
        self._last = self._thread.submit(self._save, pictures)

    def _wait(self) -> None:
        last = self._last
        self._last = None
        if last:
            last.result()

    def _save(self, pictures: Sequence[Picture]) -> None:
        for picture in pictures:
            self._on_saved(self._write(picture), picture.settings["request"]["seed"])
