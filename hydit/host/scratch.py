"""A temporary folder that does not outlive a kill for long: the next one of its kind removes it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK = ".in-use"
_MARK = ".hydit"


@contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    parent = parent or Path(tempfile.gettempdir())
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError, Timeout):
            _remove_if_abandoned(folder)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as name, FileLock(Path(name) / _LOCK):
        (Path(name) / _MARK).touch()  # Only once it is locked may another process judge it.
        yield Path(name)


def _remove_if_abandoned(folder: Path) -> None:
    if not folder.is_symlink() and folder.stat().st_uid == os.getuid() and (folder / _MARK).is_file():
        with FileLock(folder / _LOCK, blocking=False):
            shutil.rmtree(folder)
