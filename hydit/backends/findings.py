"""What runs find out, kept in the engine folder: the verdicts of checks, and the timings that decide between variants.

Later runs skip those checks, and decide alike, so that they make the same picture.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hydit.host.files import file_lock
from hydit.host.records import digest_of, editing_record, read_observations

FORMAT = 1
VERDICTS_FILE = "checks.json"
TIMINGS_FILE = "backends.json"
PASSED = "passed"
MAX_ENTRIES = 2000  # The oldest go first.

Timings = dict[str, float]
"""Milliseconds, by the name of a backend or a variant."""


class Verdicts:
    """Each is PASSED or the description of a fault, under a key of all that it depends on."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / VERDICTS_FILE
        self._known: dict[str, str] = {}

    def get(self, key: Sequence[object]) -> str | None:
        name = digest_of(*key)
        verdict = self._known.get(name) or read_observations(self._path, FORMAT).get(name)
        return verdict if isinstance(verdict, str) else None

    def put(self, key: Sequence[object], verdict: str) -> None:
        name = digest_of(*key)
        self._known[name] = verdict
        with editing_record(self._path, FORMAT) as record:
            record[name] = verdict
            for oldest in list(record)[:-MAX_ENTRIES]:
                del record[oldest]

    def pass_once(self, key: Sequence[object], check: Callable[[], None]) -> None:
        """Run a check that raises on a fault, unless it has passed before."""
        if self.get(key) != PASSED:
            check()
            self.put(key, PASSED)


@contextmanager
def alone_on_gpu(folder: Path) -> Iterator[None]:
    """Wait until no plain TensorRT builds for this engine folder, and keep any from starting. Both time the GPU."""
    with ExitStack() as stack:
        with suppress(OSError):  # Nothing builds into a read-only folder.
            stack.enter_context(file_lock(folder / ".locks/gpu"))
        yield


def stored_timings(folder: Path) -> dict[str, Timings]:
    """Return every sound timing in the engine folder, by the name of what was timed."""
    record = read_observations(folder / TIMINGS_FILE, FORMAT)
    return {name: times for name, times in record.items() if _are_timings(times)}


def _are_timings(times: Any) -> bool:
    return bool(times) and isinstance(times, dict) and all(isinstance(ms, int | float) for ms in times.values())


def timing_name(key: Sequence[object]) -> str:
    return "; ".join(map(str, key))


def store_timings(folder: Path, key: Sequence[object], times: Timings) -> Timings:
    """Store the times, and return them. If another process has stored those of the same entrants, they stand."""
    name = timing_name(key)
    with editing_record(folder / TIMINGS_FILE, FORMAT) as record:
        if not (_are_timings(record.get(name)) and record[name].keys() >= times.keys()):
            record[name] = times
        return record[name]
