"""A row of the table of request fields."""

from dataclasses import dataclass, field, fields
from typing import Any

from hydit.request.kinds import Kind


@dataclass(frozen=True)
class Option:
    kind: Kind
    what: str
    """What messages call the value."""
    flag: str | None = None
    """Without its dashes, this is the column of a prompt file too. None for a field that only Python sets."""
    help: str = ""
    other_flags: tuple[str, ...] = ()
    other_columns: tuple[str, ...] = ()
    needs_image: bool = False
    """Whether it is about an input picture. Such a field stays out of a PNG's `request`."""


def option(default: Any, kind: Kind, what: str, flag: str | None = None, help: str = "", **more: Any) -> Any:
    """A dataclass field that carries its `Option`."""
    return field(default=default, metadata={"option": Option(kind, what, flag, help, **more)})


def check_options(record: Any) -> None:
    """None passes only where it is the default."""
    for entry in fields(record):
        value = getattr(record, entry.name)
        is_unset = value is None and entry.default is None
        if "option" in entry.metadata and not is_unset:
            row: Option = entry.metadata["option"]
            row.kind.check(row.what, value)
