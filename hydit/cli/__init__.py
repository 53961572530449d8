"""The `hydit` command. Its modules import PyTorch only once they run, so that `--help` is instant."""

import argparse
import atexit
import errno
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from hydit.cli.options import CommandParser, expand_home
from hydit.errors import HyditError, InputError, printable
from hydit.host.imports import claim_process, hide_unused_packages
from hydit.host.installation import ACTIVATION, INSTALLER, __version__, is_checkout
from hydit.host.system import is_broken_pipe, write_utf_8
from hydit.models.single_files import UnknownReleaseError, remember_release

COMMANDS = (
    *("sample", "stop", "info", "batch", "app", "models", "download", "build", "engines", "export"),
    *("doctor", "verify", "tune", "calibrate", "bench"),
)
"""Each has a module of its name here."""


class _Console(logging.Handler):
    """Messages go to standard error, and leave standard output to results."""

    _last_warning = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            if record.getMessage() == self._last_warning:  # A batch would repeat it for every row.
                return
            self._last_warning = record.getMessage()
        prefix = {logging.WARNING: "warning: ", logging.ERROR: "error: "}.get(record.levelno, "")
        print(prefix + printable(self.format(record)), file=sys.stderr)


def make_parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="hydit", description="Fast, checked inference for text-to-image DiTs.")
    parser.add_argument("--version", action="version", version=f"hydit {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _ask_for_release(unknown: UnknownReleaseError) -> bool:
    """Remember the answer, and return whether there was one."""
    releases = dict(enumerate(unknown.releases, 1))
    choices = " or ".join(f"{name} ({number})" for number, name in releases.items())
    print(printable(f"Is {unknown.path.name} sampled as {choices}? "), end="", file=sys.stderr, flush=True)
    answer = ""
    with suppress(KeyboardInterrupt):
        answer = sys.stdin.readline().strip().lower()
    release = next((name for number, name in releases.items() if answer in (str(number), name)), None)
    if release:
        remember_release(unknown.path, unknown.family, release)
    return release is not None


def main(arguments: Sequence[str] | None = None, kept: object = None) -> int:
    """Run a command, and return its exit status. In the process of --keep-warm, `kept` is its `KeptPipeline`."""
    words = sys.argv[1:] if arguments is None else list(arguments)
    options = make_parser().parse_args(words, argparse.Namespace(words=words, kept=kept))
    log = logging.getLogger("hydit")
    console = _Console()
    log.setLevel(logging.INFO)
    log.addHandler(console)
    try:
        status = options.run(expand_home(options)) or 0
        sys.stdout.flush()
        return status
    except UnknownReleaseError as error:
        if kept or not (sys.stdin.isatty() and _ask_for_release(error)):
            return error.report()
        log.removeHandler(console)
        return main(words)
    except HyditError as error:
        return error.report()
    except ModuleNotFoundError as error:
        remedy = f"Run `{INSTALLER}`, then `{ACTIVATION}`" if is_checkout() else "Install it with pip"
        return InputError(f"{error.name} is not installed. {remedy}").report()
    except OSError as error:
        if is_broken_pipe(error):  # The reader has all that it wants, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and error.filename:
            return HyditError(f"there is no room left in {error.filename}; free some, and run this again").report()
        return HyditError(error).report()
    except MemoryError:
        return HyditError("the host ran out of memory; use smaller input pictures, or close other programs").report()
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(console)


def _open_closed_streams() -> None:
    """Give each closed standard stream the null device. Otherwise the next file to be opened would take its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = Path(os.devnull).open(mode)  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def run_program(arguments: Sequence[str] | None = None) -> NoReturn:
    """`main` as a whole process, which spends no second on taking PyTorch's modules apart at its end."""
    statuses: list[int] = []

    def leave() -> None:
        if statuses:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(statuses[0])

    words = sys.argv[1:] if arguments is None else list(arguments)
    _open_closed_streams()
    write_utf_8()
    claim_process()
    if words[:1] == ["sample"]:
        hide_unused_packages()
    atexit.register(leave)  # Before any library's handler, so that it runs after them all.
    statuses.append(main(arguments))
    sys.exit(statuses[0])
