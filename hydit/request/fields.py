"""The table as a flat list, which is how flags, prompt files and the APIs see it."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hydit.errors import InputError
from hydit.request.table import GROUPS, Option, RequestFields

Values = Mapping[str, Any]
"""By `Field.column`. A field that is absent keeps its default."""


def _column_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


@dataclass(frozen=True)
class Field:
    name: str
    group: str | None
    """The key in GROUPS of the record that holds it, or None if the request does."""
    option: Option

    @property
    def flags(self) -> list[str]:
        return [self.option.flag, *self.option.other_flags] if self.option.flag else []

    @property
    def column(self) -> str:
        """Its name in a prompt file, and in argparse's namespace."""
        return _column_of(self.flags[0])

    @property
    def api_name(self) -> str:
        return f"{self.group}_{self.name}" if self.group else self.name

    @property
    def other_columns(self) -> list[str]:
        return [*map(_column_of, self.option.other_flags), *self.option.other_columns]

    @property
    def is_about_a_picture(self) -> bool:
        return self.group is not None or self.option.needs_image


def _fields_of(record: type, group: str | None = None) -> Iterator[Field]:
    for entry in dataclasses.fields(record):
        if entry.name in GROUPS:
            yield from _fields_of(GROUPS[entry.name], entry.name)
        else:
            yield Field(entry.name, group, entry.metadata["option"])


FIELDS = tuple(_fields_of(RequestFields))
BY_COLUMN = {field.column: field for field in FIELDS if field.flags}
RECORDED_FIELDS = tuple(field for field in FIELDS if not field.is_about_a_picture)
BY_API_NAME = {field.api_name: field for field in FIELDS}

SIDES = ("height", "width")
"""Flags and columns that give the size in two parts."""


def join_sides(values: Values) -> dict[str, Any]:
    """Return the values with `height` and `width` made into `image_size`."""
    joined = {column: value for column, value in values.items() if column not in SIDES}
    sides = tuple(values[side] for side in SIDES if side in values)
    if sides:
        if len(sides) == 1 or "image_size" in values:
            raise InputError("the size is given in part or twice; give both height and width, or the image size alone")
        joined["image_size"] = sides
    return joined


def request_arguments(values: Values, known: Mapping[str, Field] = BY_COLUMN) -> dict[str, Any]:
    """Return the keyword arguments for a `Request`, from values that have the names of the `known` fields."""
    records: dict[str | None, dict[str, Any]] = {None: {}}
    names = {}
    for name, field in known.items():
        names[field.group, field.name] = field.option.flag if known is BY_COLUMN else name
        if name in values:
            records.setdefault(field.group, {})[field.name] = values[name]
    arguments = records.pop(None)
    for group, members in records.items():
        if "image" not in members:
            raise InputError(f"{names[group, next(iter(members))]} needs a picture; give {names[group, 'image']} too")
        arguments[str(group)] = GROUPS[str(group)](**members)
    return arguments
