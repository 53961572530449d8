"""A command's phases: each is shown as it begins, and their times add up to the whole."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_TITLES = {
    "import": "Importing the libraries and finding the model",
    "enhance": "Rewriting the prompt",
    "load": "Loading the model",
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


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Importing the libraries makes many objects and no garbage, and the collector would keep searching them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # With `unfreeze`, this makes them all old, without the search that would come next.
        gc.unfreeze()
        gc.enable()
