"""hydit's home, files that are either whole or absent, paths that come from users, and temporary folders."""

import hashlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydit.errors import InputError
from hydit.host.system import IS_WINDOWS, is_own, user_folder

if TYPE_CHECKING:
    from filelock import FileLock

HOME_VARIABLE = "HYDIT_HOME"
LOCAL_HOME = Path("ckpts")
CUSTOMERS = "customers"
"""The folder in hydit's home where each of a server's customers has one of its own."""
PATIENCE = 5.0 if IS_WINDOWS else 0.0
"""Seconds to wait for a file's readers. Windows neither replaces nor deletes a file while it is open."""
_RESERVED_NAME = re.compile(r'(CON|PRN|AUX|NUL|COM[1-9]|LPT[1-9]) *(\..*)?|.*[<>:"|?*\x00-\x1f].*', re.I | re.DOTALL)
"""On Windows. A write to some of these would succeed, into a device or a hidden stream of another file."""


def home() -> Path:
    """$HYDIT_HOME, or else ./ckpts where that exists, or else one folder for the user."""
    if os.environ.get(HOME_VARIABLE):
        return Path(os.environ[HOME_VARIABLE]).expanduser()
    if LOCAL_HOME.is_dir():
        return LOCAL_HOME
    return user_folder("XDG_DATA_HOME", ".local/share")


def default_engine_dir() -> Path:
    return home() / "engines"


@contextmanager
def naming_folder(folder: Path) -> Iterator[None]:
    """The system's error for a failed write says nothing of where."""
    try:
        yield
    except OSError as error:
        error.filename = str(folder)
        raise


def _once_closed(change: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            change()
            return
        time.sleep(0.02)
    change()


def move_file(source: Path, target: Path) -> None:
    """Put a file in the place of any at `target`, atomically."""
    _once_closed(partial(source.replace, target))


def remove_file(path: Path) -> None:
    """It may have gone already."""
    _once_closed(partial(path.unlink, missing_ok=True))


def _part_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}.part"


@contextmanager
def staged(folder: Path, data: bytes) -> Iterator[Path]:
    """Yield a hidden file in `folder` that holds `data`, for the caller to move or link to its name."""
    folder.mkdir(parents=True, exist_ok=True)
    path = _part_in(folder)
    try:
        with naming_folder(folder), path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the name on an empty file.
        yield path
    finally:
        remove_file(path)


def write_atomically(path: Path, data: bytes) -> None:
    with staged(path.parent, data) as part:
        move_file(part, path)


@contextmanager
def writing_behind() -> Iterator[Callable[..., None]]:
    """Yield what calls a function with its arguments on another thread, so that the GPU does not wait for a disk.

    Each call waits for the one before, as leaving does. So a full disk stops a run, and pictures cannot pile up.
    """
    pending: list[Future[object]] = []

    def submit(write: Callable[..., object], *arguments: object) -> None:
        if pending:
            pending.pop().result()
        pending.append(thread.submit(write, *arguments))

    with ThreadPoolExecutor(1) as thread:
        yield submit
    if pending:
        pending.pop().result()


def write_sealed(path: Path, data: bytes) -> None:
    """Write machine code behind its checksum, so that a damaged file is never run."""
    write_atomically(path, hashlib.sha256(data).hexdigest().encode() + data)


def read_sealed(path: Path) -> bytes | None:
    """Return what `write_sealed` wrote, or None if that is missing or damaged."""
    stored = path.read_bytes() if path.is_file() else b""
    return stored[64:] if stored[:64] == hashlib.sha256(stored[64:]).hexdigest().encode() else None


def require_writable(folder: Path, option: str) -> None:
    """Fail now, and not after the work whose result belongs in `folder`."""
    _require_allowed_names(folder)
    probe = _part_in(folder)  # On Windows, `tempfile` would go on trying names in a folder that it may not write.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
        remove_file(probe)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); choose another {option}") from error


def _require_allowed_names(path: Path) -> None:
    names = path.parts[bool(path.anchor) :] if IS_WINDOWS else ()
    for name in filter(_RESERVED_NAME.fullmatch, names):
        raise InputError("Windows allows no file or folder to be named {name!r:.80}; choose another name", name=name)


def user_path(text: str | Path) -> Path:
    """Return the path with ~ expanded. Refuses a name that the system cannot even look up."""
    _require_allowed_names(Path(text))
    try:
        path = Path(text).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{str(text)[:80]!r} cannot be used as a path ({cause}); mend it") from error
    return path


_LOCK = ".in-use"
_MARK = ".hydit"


@contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Make a temporary folder that does not outlive a kill for long, since the next one of its kind removes it."""
    parent = parent or Path(tempfile.gettempdir())
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):  # The lock's Timeout is one too.
            if is_own(folder) and (folder / _MARK).is_file():
                with file_lock(folder / _LOCK, blocking=False):
                    pass  # Its process has gone. Windows would not delete a lock that is held.
                shutil.rmtree(folder)
    made = tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
    with made as name, file_lock(Path(name) / _LOCK):
        (Path(name) / _MARK).touch()  # Only once it is locked may another process judge it.
        yield Path(name)


def file_lock(path: Path, blocking: bool = True) -> "FileLock":
    from filelock import FileLock  # The installer and `--help` import this module before any package is there.

    return FileLock(path, blocking=blocking)
