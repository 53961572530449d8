"""What a request may bring besides words: LoRAs, a picture that steers the layout, and one to take after."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from hydit.errors import InputError, require_choice, require_range

if TYPE_CHECKING:
    from PIL import Image

Source: TypeAlias = "str | Path | Image.Image"
"""A picture, or its file."""

CONTROL_TYPES = ("canny", "depth", "pose")
FITS = ("resize", "crop", "pad")
EDGES = ("auto", "make", "given")
MAX_LORAS = 16
MAX_STRENGTH = 10.0


class Lora(NamedTuple):
    name: str
    """A file, a PEFT folder, or the name of one in ckpts/t2i/lora."""
    strength: float = 1.0

    @classmethod
    def of(cls, value: "str | Path | Sequence[object]") -> "Lora":
        """From "PATH[:STRENGTH]", or from a path and a strength."""
        pair = _split(str(value)) if isinstance(value, str | Path) else value
        if not isinstance(pair, Sequence) or len(pair) != 2 or not isinstance(pair[0], str | Path) or not pair[0]:
            raise InputError(f"a LoRA is given as {value!r}; give PATH or PATH:STRENGTH")
        require_range(f"the strength of {pair[0]}", pair[1], -MAX_STRENGTH, MAX_STRENGTH)
        assert isinstance(pair[1], int | float)
        return cls(str(pair[0]), pair[1])


def _split(text: str) -> tuple[str, float]:
    name, colon, strength = text.rpartition(":")
    try:
        return (name, float(strength)) if colon else (text, 1.0)
    except ValueError:
        return text, 1.0


def parse_weights(text: str) -> tuple[float, ...]:
    """Numbers between commas or spaces, in brackets or not. Upstream runs this text as Python; hydit never does."""
    try:
        return tuple(map(float, text.strip().strip("[]()").replace(",", " ").split()))
    except ValueError as error:
        raise InputError(f"the control weight is {text[:80]!r}; give one number, or 19 between commas") from error


@dataclass(frozen=True)
class Control:
    """A picture for a ControlNet to follow."""

    image: Source
    type: str = "canny"
    _: KW_ONLY
    weight: float | Sequence[float] = 1.0
    """One for all of the ControlNet's blocks, or one for each."""
    edges: str = "auto"
    """For canny: make edges from the picture, take it as given, or tell which from its looks."""
    model: str | Path | None = None
    """None is the ControlNet of this type in ckpts/t2i/controlnet."""

    def __post_init__(self) -> None:
        require_choice("the control type", self.type, CONTROL_TYPES)
        require_choice("the control edges", self.edges, EDGES)
        for weight in self.weights or (None,):
            require_range("a control weight", weight, -MAX_STRENGTH, MAX_STRENGTH)

    @property
    def weights(self) -> tuple[float, ...]:
        return tuple(self.weight) if isinstance(self.weight, Sequence) else (self.weight,)


@dataclass(frozen=True)
class Reference:
    """A picture whose subject and style the IP-Adapter carries over."""

    image: Source
    scale: float = 1.0
    _: KW_ONLY
    model: str | Path | None = None
    """A folder with ipa.pt and clip_img_encoder.pt. None is the one in ckpts."""

    def __post_init__(self) -> None:
        require_range("the reference's scale", self.scale, -MAX_STRENGTH, MAX_STRENGTH)
