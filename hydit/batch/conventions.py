"""How each release read a prompt file. A batch goes on by the conventions that it began with."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from typing import Any

from hydit.errors import InputError
from hydit.prompts import as_text
from hydit.request.recipe import edge_by_canvas, format_of
from hydit.request.request import Request, canvas_size

PROMPTS = ("prompt", "negative")


class Conventions(IntEnum):
    """A batch's record holds these numbers."""

    PLAIN_TEXT = 1
    """As the next, and prompts have no weights or tags, masks have hard edges, and levels are taken as given."""
    ONE_SEED = 2
    """Every row with no seed takes the default one, and an outpainting's soft edge goes by its canvas."""
    CURRENT = 3

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Conventions":
        """Return those of a line of the record. Where it states none, its picture's settings tell."""
        if "conventions" in entry:
            return cls(entry["conventions"])
        settings = entry["settings"]
        if not settings.get("prompt_syntax"):
            return cls.PLAIN_TEXT
        return cls.ONE_SEED if format_of(settings["contents"]) < 3 else cls.CURRENT

    @property
    def notice(self) -> str:
        kept = "rows with no seed share one"
        if self is Conventions.PLAIN_TEXT:
            kept += ", prompts are plain text and masks have hard edges"
        return f"An older hydit began this batch, so {kept}. Give another --results-dir for today's defaults."

    def implied_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of a `Request` that make it mean what these meant."""
        if self is not Conventions.PLAIN_TEXT:
            return {}
        implied: dict[str, Any] = {name: as_text(arguments[name]) for name in PROMPTS if name in arguments}
        if "mask" in arguments and "soft_edge" not in arguments:
            implied["soft_edge"] = 0
        if arguments.keys() & {"mask", "control"} and "levels" not in arguments:
            implied["levels"] = "given"
        return implied

    def with_soft_edge(self, request: Request) -> Request:
        """Return the request with the soft edge that it had by default."""
        if self is Conventions.CURRENT or not request.outpaint or request.edit or request.soft_edge is not None:
            return request
        with suppress(InputError):  # Making the row meets it again.
            return replace(request, soft_edge=edge_by_canvas(request.size or canvas_size(request.opened())))
        return request
