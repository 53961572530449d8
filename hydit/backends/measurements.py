"""Timings that decide between backends, kept so that every later run decides alike and makes the same picture."""

from collections.abc import Callable, Sequence
from pathlib import Path

from hydit.files import editing_record, read_record

FORMAT = 1
FILE = "backends.json"


def remembered(folder: Path, key: Sequence[object], measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    path, name = folder / FILE, "; ".join(map(str, key))
    if path.is_file() and (times := read_record(path, FORMAT).get(name)):
        return times
    times = measure()
    if len(times) > 1:  # A backend that failed gets another chance next time.
        with editing_record(path, FORMAT) as record:
            times = record.setdefault(name, times)
    return times
