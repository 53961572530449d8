"""JSON records with a format version."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hydit.errors import InputError, NewerFormatError
from hydit.host.files import file_lock, write_atomically
from hydit.messages import Message, warn

DIGEST_LENGTH = 16
_START = b'{"format":'


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError("cannot read {path} as JSON ({error}); mend or remove it", path=path, error=error) from error
    if not isinstance(record, dict):
        raise InputError(
            "{path} holds a {name}, not a JSON object; mend or remove it", path=path, name=type(record).__name__
        )
    return record


def require_format(path: object, found: object, newest: int, other_way: str) -> None:
    """Refuse a format that this hydit does not read. `other_way` is what the user can do without upgrading."""
    if found not in range(1, newest + 1):
        error = NewerFormatError if isinstance(found, int) and found > newest else InputError
        fault = Message("{path} has format {found!r} and this hydit reads {own}", path=path, found=found, own=newest)
        raise error(Message("{fault}; upgrade hydit, or {other_way}", fault=fault, other_way=other_way))


def read_record(path: Path, version: int) -> dict[str, Any]:
    record = read_json(path)
    require_format(path, record.pop("format", None), version, Message("remove it"))
    return record


def read_observations(path: Path, version: int) -> dict[str, Any]:
    """A record of what can be observed again, and so is never worth failing for."""
    try:
        return read_record(path, version)
    except InputError:
        return {}


def is_foreign(path: Path) -> bool:
    """Return whether another program's file has this name. Even a damaged record of hydit's begins like one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = b"".join(file.read(64).rstrip(b"\0").split())
    return not (start.startswith(_START) or _START.startswith(start))


def require_not_foreign(path: Path) -> None:
    if is_foreign(path):
        raise InputError(
            "{path} is not hydit's, and hydit needs that name; move it, or choose another folder", path=path
        )


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    text = json.dumps({"format": version, **record}, indent=1, ensure_ascii=False)
    write_atomically(path, text.encode() + b"\n")


@contextmanager
def editing_record(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """Read, change and write a record of observations, one process at a time.

    A damaged record starts afresh. One that is read-only, of a newer format or another program's stays as it is.
    Each costs a warning.
    """
    with ExitStack() as stack:
        record = None
        with _tolerating_failure(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(file_lock(path.with_name(".records.lock")))
            record = _record_to_edit(path, version)
        yield {} if record is None else record
        if record is not None:
            with _tolerating_failure(path):
                write_record(path, version, record)


@contextmanager
def _tolerating_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warn(
            "Cannot update {path} ({cause}), so the next run will not learn from this one.",
            path=path,
            cause=error.strerror,
        )


def _record_to_edit(path: Path, version: int) -> dict[str, Any] | None:
    try:
        return read_record(path, version) if path.is_file() else {}
    except NewerFormatError:
        warn("A newer hydit wrote {path}, so this one neither uses nor updates it.", path=path)
    except InputError:
        if not is_foreign(path):
            warn("{path} is damaged, and starts afresh.", path=path)
            return {}
        warn("{path} is not hydit's, so it is neither used nor updated.", path=path)
    return None


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def loads_finite(text: str | bytes) -> Any:
    """Python's NaN becomes None, as a blank, and an infinity stays text. JSON can hold neither."""

    def number(word: str) -> float | str | None:
        value = float(word)
        if math.isnan(value):
            return None
        return value if math.isfinite(value) else word

    return json.loads(text, parse_float=number, parse_constant=number)


def digest_of(*values: object) -> str:
    """Return the digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]
