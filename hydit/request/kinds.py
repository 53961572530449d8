"""The kinds of value that a request's fields take: each one's limits, and how flags, cells and JSON spell it."""

import re
import unicodedata
from argparse import BooleanOptionalAction
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hydit.errors import InputError, require_at_most, require_choice, require_range
from hydit.messages import Message
from hydit.prompts import MAX_LORAS, unescaped_length
from hydit.request.sizes import Size, require_size

MAX_EDITED = 10
MAX_STRENGTH = 10.0


class Lora(NamedTuple):
    name: str
    """A file, a PEFT folder, or the name of one in t2i/lora of hydit's home."""
    strength: float = 1.0

    @classmethod
    def of(cls, value: str | Path | Sequence[object]) -> "Lora":
        """Make one from "PATH[:STRENGTH]", or from a path and a strength."""
        pair = _split(str(value)) if isinstance(value, str | Path) else value
        if not isinstance(pair, Sequence) or len(pair) != 2 or not isinstance(pair[0], str | Path) or not pair[0]:
            raise InputError("a LoRA is given as {value!r}; give PATH or PATH:STRENGTH", value=value)
        name, strength = pair
        require_range(Message("the strength of {name}", name=name), strength, -MAX_STRENGTH, MAX_STRENGTH)
        assert isinstance(strength, int | float)
        return cls(str(name), strength)


def _split(text: str) -> tuple[str, float]:
    name, colon, strength = text.rpartition(":")
    if colon:
        with suppress(ValueError):  # The colon is then part of the name.
            return name, float(strength)
    return text, 1.0


MAX_PROMPT = 20_000
NOTHING = "none"
"""In a prompt file a blank cell leaves the choice to the command, so asking for nothing needs a word."""


class Kind:
    json_type: Any = None
    """What the APIs take."""
    form = "text"
    """What a cell has to hold, for messages."""

    def check(self, what: str, value: Any) -> None:
        """Raise an InputError if `value` is out of bounds."""

    def limits(self) -> str:
        """Return the limits in words, for the API's description."""
        return ""

    def flag_options(self) -> dict[str, Any]:
        """Return the options for argparse's `add_argument`."""
        return {}

    def from_flag(self, flag: str, value: Any) -> Any:
        return value

    def from_cell(self, text: str) -> Any:
        """Return a cell's value, or raise ValueError if `text` lacks the `form`."""
        return text

    def from_list(self, cell: list[Any]) -> Any:
        """Return the value of a list in a JSON Lines file."""
        raise ValueError(cell)


@dataclass(frozen=True)
class String(Kind):
    may_be_nothing: bool = False
    json_type = str

    def check(self, what: str, value: Any) -> None:
        if not isinstance(value, str):
            raise InputError("{what} is {value!r}; give a string", what=what, value=value)
        length = unescaped_length(value) if MAX_PROMPT < len(value) <= 2 * MAX_PROMPT else len(value)
        require_at_most(Message("the length of {what}", what=what), length, MAX_PROMPT, Message("shorten it"))
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                "{what} is not valid text at character {start}; pass it as UTF-8", what=what, start=error.start + 1
            ) from error

    def limits(self) -> str:
        return f"Up to {MAX_PROMPT} characters."

    def flag_options(self) -> dict[str, Any]:
        return {"metavar": "TEXT"}

    def from_cell(self, text: str) -> str:
        return "" if self.may_be_nothing and text.lower() == NOTHING else text


@dataclass(frozen=True)
class OneOf(Kind):
    choices: tuple[str, ...]
    json_type = str

    def check(self, what: str, value: Any) -> None:
        require_choice(what, value, self.choices)

    def limits(self) -> str:
        return f"One of {', '.join(self.choices)}."

    def flag_options(self) -> dict[str, Any]:
        return {"choices": self.choices}

    def from_cell(self, text: str) -> str:
        return text.lower()


class Switch(Kind):
    json_type = bool
    form = "true or false"

    def check(self, what: str, value: Any) -> None:
        if not isinstance(value, bool):
            raise InputError("{what} is {value!r:.80}; give true or false", what=what, value=value)

    def flag_options(self) -> dict[str, Any]:
        return {"action": BooleanOptionalAction}

    def from_cell(self, text: str) -> bool:
        return bool(("false", "true", "no", "yes", "0", "1").index(text.lower()) % 2)


def _plain_digits(text: str) -> str:
    """A Chinese keyboard types full-width digits and commas."""
    return unicodedata.normalize("NFKC", text).strip()


@dataclass(frozen=True)
class Range(Kind):
    low: float
    high: float

    def check(self, what: str, value: Any) -> None:
        require_range(what, value, self.low, self.high)

    def limits(self) -> str:
        return f"From {self.low} to {self.high}."


class Integer(Range):
    json_type = int
    form = "a whole number"

    def flag_options(self) -> dict[str, Any]:
        return {"type": int, "metavar": "N"}

    def from_cell(self, text: str) -> int:
        """Tools that saw a blank in the column write 7 as 7.0. Excel's 1.23E+09 has lost digits, so it is refused."""
        return int(re.sub(r"[.,]00?$", "", _plain_digits(text)))


class Number(Range):
    json_type = float
    form = "a number"

    def flag_options(self) -> dict[str, Any]:
        return {"type": float, "metavar": "X"}

    def from_cell(self, text: str) -> float:
        text = _plain_digits(text)
        if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):  # A thousand, or one?
            raise ValueError(text)
        return float(text.replace(",", "."))


class Pair(Range):
    """Two whole numbers. One stands for both."""

    json_type = list[int]
    form = "two whole numbers, as in 768x1280"

    def check(self, what: str, value: Any) -> None:
        self._require_two(what, value)
        for number in value:
            require_range(what, number, self.low, self.high)

    def limits(self) -> str:
        return f"Two numbers from {self.low} to {self.high}."

    def flag_options(self) -> dict[str, Any]:
        return {"type": int, "nargs": "+", "metavar": "N"}

    def from_flag(self, flag: str, value: Any) -> tuple[int, int]:
        return height_and_width(flag, value)

    def from_cell(self, text: str) -> tuple[int, int]:
        numbers = [int(part) for part in re.split(r"[\sxX×*,;]+", _plain_digits(text))]
        if len(numbers) > 2:
            raise ValueError(text)
        return numbers[0], numbers[-1]

    def from_list(self, cell: list[Any]) -> tuple[int, int]:
        return self.from_cell(" ".join(map(str, cell)))

    def _require_two(self, what: str, value: Any) -> None:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise InputError("{what} is {value}; give two whole numbers", what=what, value=str(value)[:80])


def height_and_width(flag: str, numbers: Sequence[int]) -> Size:
    if len(numbers) > 2:
        raise InputError(
            "{flag} has {count} numbers; give a height and a width, or one number for a square",
            flag=flag,
            count=len(numbers),
        )
    return numbers[0], numbers[-1]


class PictureSize(Pair):
    def check(self, what: str, value: Any) -> None:
        require_size(value)


class Interval(Pair):
    def check(self, what: str, value: Any) -> None:
        self._require_two(what, value)
        start, end = value
        require_range(Message("{what}'s low end", what=what), start, self.low, self.high)
        require_range(Message("{what}'s high end", what=what), end, start, self.high)

    def flag_options(self) -> dict[str, Any]:
        return {"type": int, "nargs": 2, "metavar": ("LO", "HI")}


class Margins(Pair):
    """Pixels at the top, the right, the bottom and the left. As in CSS, one or two numbers stand for all four."""

    form = "one, two or four whole numbers"

    def check(self, what: str, value: Any) -> None:
        if not isinstance(value, tuple | list) or len(value) not in (1, 2, 4) or not any(value):
            raise InputError(
                "{what} is {value!s:.80}; give one, two or four numbers of pixels, not all 0", what=what, value=value
            )
        for number in value:
            require_range(what, number, self.low, self.high)

    def limits(self) -> str:
        return f"One, two or four numbers from {self.low} to {self.high}: top, right, bottom and left."

    def from_flag(self, flag: str, value: Any) -> Any:
        return tuple(value)

    def from_cell(self, text: str) -> Any:
        return tuple(int(part) for part in re.split(r"[\s,;]+", _plain_digits(text)))


@dataclass(frozen=True)
class File(Kind):
    """A path, which is checked when it is opened. The APIs take a name that the server offers, and never a path."""

    metavar: str = "FILE"
    json_type = str

    def flag_options(self) -> dict[str, Any]:
        return {"type": Path, "metavar": self.metavar}


class PictureFile(File):
    """In Python, a PIL image too. The APIs take the file's bytes."""


class ListOf(Kind):
    """In a cell, a | stands between the items."""

    json_type = list[str]
    limit: int

    def check(self, what: str, value: Any) -> None:
        if not isinstance(value, tuple | list) or len(value) > self.limit:
            shown = str(value)[:80]
            raise InputError(
                "{what} are {value!r}; give a list of at most {limit}", what=what, value=shown, limit=self.limit
            )

    def from_cell(self, text: str) -> list[str]:
        return [part.strip() for part in text.split("|")]


class PictureFiles(ListOf):
    """A list of what `PictureFile` takes."""

    limit = MAX_EDITED

    def limits(self) -> str:
        return f"Up to {MAX_EDITED} files, each in base64 or a data URL."

    def flag_options(self) -> dict[str, Any]:
        return {"type": Path, "nargs": "+", "action": "extend", "metavar": "PICTURE"}

    def from_list(self, cell: list[Any]) -> list[str]:
        return list(map(str, cell))


class LoraList(ListOf):
    limit = MAX_LORAS

    def flag_options(self) -> dict[str, Any]:
        return {"action": "append", "metavar": "PATH[:STRENGTH]"}

    def from_flag(self, flag: str, value: Any) -> Any:
        return [] if value == [NOTHING] else value

    def from_cell(self, text: str) -> list[str]:
        return [] if text.lower() == NOTHING else super().from_cell(text)

    def from_list(self, cell: list[Any]) -> list[Any]:
        return cell


class BlockWeights(Number):
    """One number for all of a ControlNet's blocks, or one for each."""

    json_type = float | list[float]

    def check(self, what: str, value: Any) -> None:
        weights = value if isinstance(value, Sequence) else [value]
        for weight in weights or [None]:
            super().check(what, weight)

    def flag_options(self) -> dict[str, Any]:
        return {"metavar": "X"}

    def from_flag(self, flag: str, value: Any) -> tuple[float, ...]:
        return parse_weights(value)

    def from_cell(self, text: str) -> Any:
        return parse_weights(text)

    def from_list(self, cell: list[Any]) -> tuple[float, ...]:
        return parse_weights(" ".join(map(str, cell)))


def parse_weights(text: str) -> tuple[float, ...]:
    """Numbers between commas or spaces, in brackets or not. Upstream runs this text as Python; hydit never does."""
    words = text.strip().strip("[]()").replace(",", " ").split()
    try:
        return tuple(float(word) for word in words)
    except ValueError as error:
        raise InputError(
            "the control weight is {text!r}; give one number, or 19 between commas", text=text[:80]
        ) from error
