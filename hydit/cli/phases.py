"""A command's phases: each is shown as it begins, and their times add up to the whole."""

import logging
import time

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
