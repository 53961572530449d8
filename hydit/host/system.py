"""What differs between Linux and Windows in processes, folders and the terminal. It needs no package."""

import ctypes
import errno
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

IS_WINDOWS = sys.platform == "win32"
SHARED_MEMORY = None if IS_WINDOWS else Path("/dev/shm")
"""A folder whose files never reach a disk."""


def user_folder(variable: str, usual: str) -> Path:
    """Return hydit's folder among the user's own. The arguments are XDG's variable, and its default within the home."""
    if IS_WINDOWS:
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local") / "hydit"
    return Path(os.environ.get(variable) or Path.home() / usual) / "hydit"


def is_own(folder: Path) -> bool:
    """Return whether a temporary folder is this user's. Windows gives each user a place of their own for them."""
    if sys.platform == "win32":
        return True
    return not folder.is_symlink() and folder.stat().st_uid == os.getuid()


def command_line(*words: str | Path) -> str:
    """Return the words as the user would type them in this system's shell."""
    if IS_WINDOWS:
        return " ".join(word if re.fullmatch(r"[\w.:\\/=+-]+", word) else f'"{word}"' for word in map(str, words))
    return shlex.join(map(str, words))


def python_command(code: str, path: Sequence[str]) -> list[str]:
    """Return the command that runs `code` with these folders on its path. An embedded Python ignores PYTHONPATH."""
    # The standard library stays first. ComfyUI puts a folder with a `logging.py` at the head of its path.
    folders = [str(Path(logging.__file__).parents[1]), *path]
    return [sys.executable, "-P", "-c", f"import sys; sys.path[:0] = {folders!a}; {code}"]


def start_detached(command: Sequence[str], log: BinaryIO) -> "subprocess.Popen[bytes]":
    """Start a process that outlives this one's terminal, and gets none of its Ctrl-Cs."""
    flags = 0
    if sys.platform == "win32":  # With no console at all, each of its children would open a window.
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, creationflags=flags
    )


def interrupt_main_thread() -> None:
    """Do what Ctrl-C does."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def end_with(process: int) -> None:
    """End this process as soon as that one has gone, whatever it is doing then."""
    import psutil

    def watch() -> None:
        try:
            psutil.Process(process).wait()
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def trim_heap() -> None:
    """Give the system what has been freed. glibc would keep 0.2 GB from each size that TensorRT-RTX compiles for."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def write_utf_8() -> None:
    """Windows would write a pipe or a file in its code page, which may lack a prompt's letters."""
    if sys.platform == "win32":
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def is_broken_pipe(error: OSError) -> bool:
    """Windows calls a write to a closed pipe an invalid argument, so the standard output is tried again."""
    if IS_WINDOWS and error.errno == errno.EINVAL and error.filename is None:
        try:
            os.write(1, b"\n")
        except OSError:
            return True
    return isinstance(error, BrokenPipeError)
