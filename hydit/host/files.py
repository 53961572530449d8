"""hydit's home, files that are either whole or absent, paths that come from users, and temporary folders."""

import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hydit.errors import InputError

if TYPE_CHECKING:
    from filelock import FileLock

HOME_VARIABLE = "HYDIT_HOME"
LOCAL_HOME = Path("ckpts")


def home() -> Path:
    """$HYDIT_HOME, or else ./ckpts where that exists, or else one folder for the user."""
    if os.environ.get(HOME_VARIABLE):
        return Path(os.environ[HOME_VARIABLE]).expanduser()
    if LOCAL_HOME.is_dir():
        return LOCAL_HOME
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    return Path(data) / "hydit"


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


@contextmanager
def staged(folder: Path, data: bytes) -> Iterator[Path]:
    """Yield a hidden file in `folder` that holds `data`, for the caller to move or link to its name."""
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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); choose another {option}") from error


def user_path(text: str | Path) -> Path:
    """Return the path with ~ expanded. Refuses a name that the system cannot even look up."""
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
            if not folder.is_symlink() and folder.stat().st_uid == os.getuid() and (folder / _MARK).is_file():
                with file_lock(folder / _LOCK, blocking=False):
                    shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as name, file_lock(Path(name) / _LOCK):
        (Path(name) / _MARK).touch()  # Only once it is locked may another process judge it.
        yield Path(name)


def file_lock(path: Path, blocking: bool = True) -> "FileLock":
    from filelock import FileLock  # The installer and `--help` import this module before any package is there.

    return FileLock(path, blocking=blocking)
