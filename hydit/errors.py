"""The faults that hydit reports as a message, with no traceback."""

import re
import sys
from collections.abc import Collection

from hydit.messages import Message, joined, listed


class HyditError(Exception):
    """A run could not be completed. The message gives the cause and the remedy."""

    exit_status = 1

    def __init__(self, template: object, /, **values: object) -> None:
        """The arguments are those of a `Message`. What a visitor of the page can cause must not be an f-string."""
        super().__init__(Message(template, **values) if type(template) is str else template)

    def report(self) -> int:
        """Print the message as a command does, and return the exit status."""
        print(f"error: {printable(str(self))}", file=sys.stderr)
        return self.exit_status


class InputError(HyditError, ValueError):
    """An argument or a file is unusable."""

    exit_status = 2


class NewerFormatError(InputError):
    """A later release wrote the file, so this one neither reads nor replaces it."""


class EngineError(HyditError):
    """An engine could not be built, loaded or run, or an engine or kernel computes the wrong thing."""


class NonFiniteError(HyditError):
    """A NaN or an infinity appeared, so there is no picture."""


class WeightsOverflowError(NonFiniteError, InputError):
    """The user's weights overflow in PyTorch too, so no backend is at fault."""


class StoppedError(HyditError):
    """Whoever asked for the work wants no more of it."""


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a cell cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def first_line(error: BaseException) -> str:
    """Return what another library's error says, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_memory(error: BaseException | str) -> bool:
    """Return whether the error says so in the words of PyTorch, CUDA, cuDNN, cuBLAS or TensorRT.

    Such a failure says nothing of what a GPU supports.
    """
    return bool(re.search("out[ _]?of[ _]?memory|alloc(ation)?_failed|bad_alloc", str(error), re.IGNORECASE))


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            "{what} is {value!r:.200}; choose one of {choices}", what=what, value=value, choices=listed(choices)
        )


def require_range(what: str, value: object, low: float, high: float) -> None:
    """Integer limits ask for an integer."""
    is_whole = isinstance(low, int)
    types = int if is_whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, types) or not low <= value <= high:
        wanted = Message("a whole number") if is_whole else Message("a number")
        raise InputError(
            "{what} is {value!r:.200}; give {wanted} from {low} to {high}",
            what=what,
            value=value,
            wanted=wanted,
            low=low,
            high=high,
        )


def require_at_most(what: str, value: float, limit: float, remedy: str) -> None:
    if value > limit:
        fault = Message("{what} is {value}, and the limit is {limit}", what=what, value=value, limit=limit)
        raise InputError(joined("; ", (fault, remedy)))
