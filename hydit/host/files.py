"""Files that are either whole or absent, and paths that come from users."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from hydit.errors import InputError


class Stamp(NamedTuple):
    """A file as it is now."""

    path: Path
    size: int
    modified: int


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(path.absolute(), status.st_size, status.st_mtime_ns)


@contextmanager
def naming_folder(folder: Path) -> Iterator[None]:
    """The system's error for a failed write says nothing of where."""
    try:
        yield
    except OSError as error:
        error.filename = str(folder)
        raise


@contextmanager
def staged(folder: Path, data: bytes) -> Iterator[Path]:
    """A hidden file in `folder` that holds `data`, for the caller to move or link to its name."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".{uuid.uuid4().hex}.part"
    try:
        with naming_folder(folder), path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the name on an empty file.
        yield path
    finally:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with staged(path.parent, data) as part:
        part.replace(path)


def require_writable(folder: Path, option: str) -> None:
    """Fail now, and not after the work whose result belongs in `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); choose another {option}") from error


def user_path(text: str | Path) -> Path:
    """With ~ expanded. Refuses a name that the system cannot even look up."""
    try:
        path = Path(text).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{str(text)[:80]!r} cannot be used as a path ({cause}); mend it") from error
    return path
