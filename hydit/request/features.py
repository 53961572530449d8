"""What a model family takes, and what a model fills in where a request is silent."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from hydit.errors import InputError
from hydit.messages import Message, listed
from hydit.request.settings import Preset
from hydit.request.sizes import (
    MAX_DERIVED_SIDE,
    MAX_ENLARGED_SIDE,
    MIN_SIDE,
    PIXELS_PER_TOKEN,
    Size,
    nearest_side,
    with_area,
)
from hydit.request.table import RequestFields

_KINDS = {"sampler": Message("sampler"), "precision": Message("precision")}


@dataclass(frozen=True)
class Features:
    """What a family can do. Anything else is refused by its name, and the page does not offer it."""

    title: str
    fields: frozenset[str]
    """The fields of a request that it honours."""
    samplers: tuple[str, ...]
    precisions: tuple[str, ...]
    """The first is the default on a GPU."""
    sides: range
    """The heights and widths that it draws."""
    presets: Mapping[str, Preset]
    """What each of the built-in presets means for it."""
    calibrates: bool
    """Whether its 8-bit precisions need a calibration."""
    reasons: Mapping[str, str]
    """Why it lacks a precision or a sampler, where that is worth saying."""
    weights_words: bool = False
    """Whether its text encoders take a weight for each word."""
    draws_alpha: bool = False
    has_int8_attention: bool = False
    further_sizes: tuple[Size, ...] = ()
    """Its makers recommend these too. They are offered, and no size that follows from a picture goes by them."""
    older_presets: Mapping[str, Preset] = field(default_factory=dict)
    """What they meant up to commit d240530, for the batches that began then."""

    def require(self, what: str, value: str | None, choices: Collection[str]) -> None:
        if value is not None and value not in choices:
            reason = Message(", since {reason}", reason=self.reasons[value]) if value in self.reasons else ""
            raise InputError(
                "{title} does not take the {what} {value}{reason}; use one of {choices}",
                title=self.title,
                what=_KINDS[what],
                value=value,
                reason=reason,
                choices=listed(choices),
            )

    def require_request(self, request: RequestFields) -> None:
        """Raise if the request asks for anything that the family lacks."""
        for option in fields(request):
            value = getattr(request, option.name)
            value = tuple(value) if isinstance(value, list) else value
            is_idle = value == option.default or (option.name, value) == ("cache_interval", 1)  # As pictures record it.
            if option.name not in self.fields and not is_idle:
                raise InputError(
                    "{title} does not take {field}; leave it out, or use another model",
                    title=self.title,
                    field=option.name,
                )
        self.require("sampler", request.sampler, self.samplers)
        if request.background == "transparent" and not self.draws_alpha:
            raise InputError(
                "{title} draws no transparent background; leave that out, or use another model", title=self.title
            )
        for side in request.size or ():
            if side not in self.sides:
                limits = Message(
                    "multiples of {step} from {least} to {most}",
                    step=self.sides.step,
                    least=self.sides[0],
                    most=self.sides[-1],
                )
                raise InputError(
                    "{title} does not take a side of {side}; use {limits}", title=self.title, side=side, limits=limits
                )


class Editing(NamedTuple):
    """How a model takes the pictures to edit."""

    leads: int = -1
    """The index of the one whose size the result has."""
    enlarges: bool = True
    """Whether each is resized to the usual area. If not, only a larger one is, and its sides are then cropped."""
    min_side: int = 1
    max_ratio: int = 100  # Of the sides. Qwen's processor takes up to 200, after they are rounded.
    lone_areas: int = 0
    """If it is not 0, a lone one may have so many times the usual area, and is padded and not cropped."""

    def pads(self, count: int) -> bool:
        return bool(self.lone_areas) and count == 1


@dataclass(frozen=True)
class Defaults:
    """What a model fills in where a request is silent."""

    steps: int
    guidance: float
    sampler: str
    prompts: tuple[str, ...]
    """Examples, for calibrating and verifying. The first is the default."""
    negative: str
    sizes: tuple[Size, ...]
    """The trained sizes, as height and width. The first is the default."""
    step: int = PIXELS_PER_TOKEN
    """A side that follows from an input picture is a multiple of this."""
    editing: Editing = Editing()  # noqa: RUF009
    is_distilled: bool = False
    """Whether it was trained for few steps, of which no built-in preset skips any."""

    def edited_size(self, height: int, width: int, count: int) -> Size:
        """Return the size in which the model sees one of `count` pictures to edit."""
        if self.editing.enlarges:
            return self.with_usual_area(height, width)
        height, width = self.shrunk_size(height, width, count)
        if self.editing.pads(count):
            return self._padded((height, width))
        return height - height % self.step, width - width % self.step

    def shrunk_size(self, height: int, width: int, count: int) -> Size:
        """Return its size before it is cropped or padded. The rounding is that of diffusers."""
        area = math.prod(self.sizes[0])
        if not self.editing.pads(count):
            scale = min(math.sqrt(area / (height * width)), 1)
            return int(height * scale), int(width * scale)
        area *= self.editing.lone_areas
        scale = min(math.sqrt(area / (height * width)), MAX_ENLARGED_SIDE / max(height, width), 1)
        while math.prod(self._padded(size := (round(height * scale), round(width * scale)))) > area:
            scale *= 0.995
        return size

    def _padded(self, size: Size) -> Size:
        return size[0] + -size[0] % self.step, size[1] + -size[1] % self.step

    def with_usual_area(self, height: int, width: int) -> Size:
        """Return a picture's shape with the area of the usual size, whatever the limits on a side."""
        return with_area(math.prod(self.sizes[0]), height, width, self.step)

    def is_far(self, size: Size) -> bool:
        """Return whether every trained size differs from `size` by more than a quarter on some side."""
        return all(_stretch(size, trained) > math.log(1.25) for trained in self.sizes)

    def size_like(self, height: int, width: int) -> Size:
        """Return a picture's own size if the model suits it, or else its shape with the area of the usual size."""
        scale = 1.0
        if self.is_far((height, width)):
            scale = math.sqrt(math.prod(self.sizes[0]) / (height * width))
        scale = max(scale, MIN_SIDE / min(height, width))  # Both sides together, so that the shape stays.
        scale = min(scale, MAX_DERIVED_SIDE / max(height, width))
        return nearest_side(height * scale, self.step), nearest_side(width * scale, self.step)


def _stretch(size: Size, other: Size) -> float:
    """Return the larger of the two sides' ratios, as a logarithm."""
    return max(abs(math.log(size[0] / other[0])), abs(math.log(size[1] / other[1])))
