"""`--keep-warm`, on the command's side: it hands its words and its terminal to a process that has the model loaded.

That process, `cli.keeper`, speaks first, when the command's turn has come. The command then sends its three streams
and a line of JSON. The process answers STARTED, and at the end a byte that is the exit status. If it is of another
hydit, or has another environment, it leaves instead, and the command starts a new one.
"""

import argparse
import json
import logging
import os
import select
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hydit.errors import HyditError, InputError, require_range
from hydit.host.files import file_lock
from hydit.host.installation import PACKAGE
from hydit.host.records import digest_of
from hydit.host.warm_process import SOCKET, connect, private_folder

log = logging.getLogger(__name__)

VARIABLE = "HYDIT_KEEP_WARM"
MAX_MINUTES = 10080.0
YOUR_TURN = b"t"
STARTED = b"s"
INTERRUPT = b"i"
ATTEMPTS = 5
LOG = "warm.log"
_READ_AT_START = (
    *("CUDA", "CUDNN", "CUBLAS", "NVIDIA", "PYTORCH", "TORCH", "TRITON", "OMP_", "MKL_", "HF_", "XDG_"),
    *("PYTHON", "LD_", "LANG", "LC_", "TQDM_", "TMPDIR"),
)
"""The beginnings of the variables that Python and the libraries read only once."""


def add_arguments(parser: argparse._ArgumentGroup) -> None:
    help_text = (
        f"leave the model loaded for later commands, until it has been idle this long (default: ${VARIABLE}, or 0)"
    )
    parser.add_argument("--keep-warm", type=float, metavar="MINUTES", help=help_text)


def minutes(options: argparse.Namespace) -> float:
    """Return how long the options or the environment ask to keep the model. At 0 the command runs by itself."""
    if options.server:
        if options.keep_warm:
            raise InputError("--keep-warm cannot go with --server, which keeps its own model; drop one")
        return 0
    what = VARIABLE if options.keep_warm is None else "--keep-warm"
    value = os.environ.get(VARIABLE) or 0 if options.keep_warm is None else options.keep_warm
    with suppress(ValueError):
        value = float(value)
    require_range(what, value, 0.0, MAX_MINUTES)
    return float(value)


def identity() -> str:
    """Return a digest of all that a running process cannot change: its code, and part of its environment."""
    code = [*sorted(PACKAGE.rglob("*.py")), *sorted(PACKAGE.rglob("*.cu*")), Path(sysconfig.get_path("purelib"))]
    states = [(str(path), path.stat().st_mtime_ns) for path in code]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_READ_AT_START))
    return digest_of(sys.prefix, states, variables)


def run_in_warm_process(words: Sequence[str], idle_minutes: float) -> int:
    """Run the command with these words there, and return its exit status."""
    umask = os.umask(0o077)
    os.umask(umask)
    command = {
        "identity": identity(),
        "words": [word.replace("/dev/fd/", f"/proc/{os.getpid()}/fd/") if _is_pipe(word) else word for word in words],
        "folder": str(Path.cwd()),
        "environment": dict(os.environ),
        "umask": umask,
        "minutes": idle_minutes,
    }
    for _ in range(ATTEMPTS):
        with _connect_or_start(command["identity"]) as connection:
            if _offer(connection, command) == STARTED:
                return _wait_for_status(connection)
    raise HyditError(f"the process of --keep-warm does not start; see {private_folder() / LOG}, or give --keep-warm 0")


def stop_warm_process() -> bool:
    """End the process, once it has served the commands before this one. Return whether there was one."""
    connection = connect()
    if connection is None:
        return False
    with connection:
        _offer(connection, {"identity": None})
    return True


def _is_pipe(word: str) -> bool:
    """The shell's `<(...)` gives a path that means something else in another process."""
    return word.rpartition("=")[2].startswith("/dev/fd/")


def _connect_or_start(own_identity: object) -> socket.socket:
    """The socket listens before the new process is there, so nobody has to wait for it to appear."""
    folder = private_folder()
    with file_lock(folder / "start.lock"):
        connection = connect()
        if connection:
            return connection
        (folder / SOCKET).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, (folder / LOG).open("wb") as printed:
            listener.bind(str(folder / SOCKET))
            listener.listen(socket.SOMAXCONN)
            start = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!a}); from hydit.cli.keeper import serve"
            subprocess.Popen(
                [sys.executable, "-P", "-c", f"{start}; serve({listener.fileno()}, {own_identity!a})"],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            connection = connect()
    assert connection
    return connection


def _offer(connection: socket.socket, command: object) -> bytes:
    """Wait for a turn, send the command, and return the answer. That is empty if the process has left."""
    if not select.select([connection], [], [], 2)[0]:
        log.info("Waiting for the process of --keep-warm, which is busy ...")
    with suppress(ConnectionError):
        if connection.recv(1) == YOUR_TURN:
            socket.send_fds(connection, [b"\0"], [0, 1, 2])
            connection.sendall(json.dumps(command).encode() + b"\n")
            return connection.recv(1)
    return b""


def _wait_for_status(connection: socket.socket) -> int:
    """Each Ctrl-C is passed on. If this process is killed, the other takes the closed connection for one."""
    while True:
        try:
            status = connection.recv(1)
        except KeyboardInterrupt:
            with suppress(ConnectionError):
                connection.sendall(INTERRUPT)
            continue
        except ConnectionError:
            status = b""
        if not status:
            raise HyditError("the process of --keep-warm died during this command; run it again, which starts another")
        return status[0]
