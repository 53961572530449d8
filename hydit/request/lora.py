"""A LoRA as a request names it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hydit.errors import InputError, require_range

MAX_LORAS = 16
MAX_STRENGTH = 10.0


class Lora(NamedTuple):
    name: str
    """A file, a PEFT folder, or the name of one in t2i/lora of hydit's home."""
    strength: float = 1.0

    @classmethod
    def of(cls, value: str | Path | Sequence[object]) -> "Lora":
        """From "PATH[:STRENGTH]", or from a path and a strength."""
        pair = _split(str(value)) if isinstance(value, str | Path) else value
        if not isinstance(pair, Sequence) or len(pair) != 2 or not isinstance(pair[0], str | Path) or not pair[0]:
            raise InputError(f"a LoRA is given as {value!r}; give PATH or PATH:STRENGTH")
        name, strength = pair
        require_range(f"the strength of {name}", strength, -MAX_STRENGTH, MAX_STRENGTH)
        assert isinstance(strength, int | float)
        return cls(str(name), strength)


def _split(text: str) -> tuple[str, float]:
    name, colon, strength = text.rpartition(":")
    if colon:
        with suppress(ValueError):  # The colon is then part of the name.
            return name, float(strength)
    return text, 1.0
