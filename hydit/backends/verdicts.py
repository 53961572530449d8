"""The results of checks, kept in the engine folder so that later starts skip them."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from hydit.host.records import editing_record, read_observations

FORMAT = 1
FILE = "checks.json"
PASSED = "passed"
MAX_ENTRIES = 2000  # The oldest go first.


class Verdicts:
    """Each is PASSED or the description of a fault, under a key of all that it depends on."""

    def __init__(self, folder: Path | None) -> None:
        """With no `folder`, they last as long as this object."""
        self._path = folder / FILE if folder else None
        self._known: dict[str, str] = {}

    def get(self, key: Sequence[object]) -> str | None:
        name = _name(key)
        if name in self._known or self._path is None:
            return self._known.get(name)
        verdict = read_observations(self._path, FORMAT).get(name)
        return verdict if isinstance(verdict, str) else None

    def put(self, key: Sequence[object], verdict: str) -> None:
        name = _name(key)
        self._known[name] = verdict
        if self._path is None:
            return
        with editing_record(self._path, FORMAT) as record:
            record[name] = verdict
            for oldest in list(record)[:-MAX_ENTRIES]:
                del record[oldest]

    def pass_once(self, key: Sequence[object], check: Callable[[], None]) -> None:
        """Run a check that raises on a fault, unless it has passed before."""
        if self.get(key) != PASSED:
            check()
            self.put(key, PASSED)


def _name(key: Sequence[object]) -> str:
    return hashlib.sha256("\n".join(map(str, key)).encode()).hexdigest()[:24]
