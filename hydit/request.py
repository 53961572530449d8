"""What varies from one picture to the next, and its limits."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydit.errors import InputError, require_choice, require_range
from hydit.inputs import FITS, MAX_LORAS, Control, Lora, Reference, Source
from hydit.presets import ALL_TIMESTEPS, PRESETS, Preset

if TYPE_CHECKING:
    from PIL import Image

SAMPLERS = ("ddpm", "ddim", "dpmms", "euler")
PIXELS_PER_TOKEN = 16
MIN_SIDE, MAX_SIDE = 256, 2048
MAX_IMAGES = 4
MAX_STEPS = 500  # Beyond this, ddpm and ddim would skip the noisiest part of the schedule.
MAX_SEED = 2**32 - 1  # PyTorch's CPU generator ignores higher bits.
MAX_PROMPT = 20_000
MAX_CACHE_INTERVAL = 20
USUAL_STRENGTH = 0.6

Size = tuple[int, int]
_LANDSCAPES = ((768, 1024), (864, 1152), (960, 1280), (768, 1280))
_PROMPTS = (
    "一只小猫",
    "a portrait of an old fisherman in soft window light, photograph",
    "雨夜的城市街道，霓虹灯倒映在水面上",
    "a snowy mountain range at sunrise above a pine forest",
    "水墨画，江边的小船和远山，大片留白",
    "a bowl of strawberries on a white table, studio lighting",
    "动漫风格，一位穿着汉服的女孩站在樱花树下",
    "an astronaut riding a horse on the moon, oil painting in vivid colours",
)


@dataclass(frozen=True)
class Defaults:
    """What a model fills in where a request is silent. The values here are those of Tencent's base models."""

    steps: int = 100
    guidance: float = 6.0
    sampler: str = "ddpm"
    prompts: tuple[str, ...] = _PROMPTS
    """Examples, for calibrating and verifying. The first is the default."""
    negative: str = "错误的眼睛，糟糕的人脸，毁容，糟糕的艺术，变形，多余的肢体，模糊的颜色，模糊，重复，病态，残缺，"
    sizes: tuple[Size, ...] = ((1024, 1024), (1280, 1280), *_LANDSCAPES, *((w, h) for h, w in _LANDSCAPES))
    """The trained sizes, as height and width. The first is the default."""

    def is_far(self, size: Size) -> bool:
        """Whether every trained size differs from `size` by more than a quarter on some side."""
        return all(
            max(abs(math.log(side / known)) for side, known in zip(size, trained, strict=True)) > math.log(1.25)
            for trained in self.sizes
        )

    def size_like(self, height: int, width: int) -> Size:
        """A picture's own size if the model suits it, or else its shape with the area of the usual size."""
        scale = math.sqrt(math.prod(self.sizes[0]) / (height * width)) if self.is_far((height, width)) else 1
        rounded = (PIXELS_PER_TOKEN * round(side * scale / PIXELS_PER_TOKEN) for side in (height, width))
        height, width = (min(max(side, MIN_SIDE), MAX_SIDE) for side in rounded)
        return height, width


def require_size(size: Size) -> None:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise InputError(f"size is {size!r}; give a height and a width")
    for name, side in zip(("height", "width"), size, strict=True):
        require_range(name, side, MIN_SIDE, MAX_SIDE)
        if extra := side % PIXELS_PER_TOKEN:
            below, above = side - extra, side - extra + PIXELS_PER_TOKEN
            raise InputError(f"{name} is {side}, not a multiple of {PIXELS_PER_TOKEN}; use {below} or {above}")


def token_count(size: Size) -> int:
    return size[0] * size[1] // PIXELS_PER_TOKEN**2


def settled_seed(seed: int) -> int:
    return secrets.randbelow(2**31) if seed == -1 else seed


def _require_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"{what} is {text!r}; give a string")
    if len(text) > MAX_PROMPT:
        raise InputError(f"{what} has {len(text)} characters and the limit is {MAX_PROMPT}; shorten it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid text at character {error.start + 1}; pass it as UTF-8") from error


@dataclass(frozen=True)
class Request:
    """One to four pictures of a prompt. None leaves a choice to the model."""

    prompt: str
    _: KW_ONLY
    negative: str | None = None
    """An empty string means no negative prompt."""
    size: Size | None = None
    """Height and width. None follows the shape of `image` or of the control image, if there is one."""
    steps: int | None = None
    guidance: float | None = None
    """At 1 or less, only the prompt's branch runs."""
    sampler: str | None = None
    seed: int = 42
    """Image i uses seed + i. -1 draws a seed."""
    images: int = 1
    size_cond: Size = (1024, 1024)
    """The source size that v1.0 and v1.1 are conditioned on."""
    cache_interval: int | None = None
    """In the middle of the schedule, only every n-th step runs the deep blocks. None is the preset's choice."""
    guidance_interval: tuple[int, int] | None = None
    """The timesteps, from 0 (clean) to 1000 (noise), at which guidance applies. None is the preset's choice."""
    loras: Sequence[Lora | str | Path] = ()
    """Each is "PATH[:STRENGTH]", or a path and a strength."""
    control: Control | None = None
    reference: Reference | None = None
    image: "Source | None" = None
    """A picture to start from."""
    strength: float | None = None
    """The share of the steps that run on `image`. None is 0.6, or 1 with a mask."""
    mask: "Source | None" = None
    """White where `image` is repainted."""
    fit: str = "resize"
    """How `image` and the control image are brought to `size`."""
    original_prompt: str | None = None
    """For the record: what `enhance` rewrote."""

    def __post_init__(self) -> None:
        _require_text("the prompt", self.prompt)
        if self.negative is not None:
            _require_text("the negative prompt", self.negative)
        if self.size is not None:
            require_size(self.size)
        if self.steps is not None:
            require_range("steps", self.steps, 1, MAX_STEPS)
        if self.guidance is not None:
            require_range("guidance", self.guidance, 0.0, 100.0)
        if self.sampler is not None:
            require_choice("sampler", self.sampler, SAMPLERS)
        require_range("the number of images", self.images, 1, MAX_IMAGES)
        require_range("seed", self.seed, -1, MAX_SEED)
        for side in self.size_cond:
            require_range("the size condition", side, 1, 16384)
        if self.cache_interval is not None:
            require_range("the cache interval", self.cache_interval, 1, MAX_CACHE_INTERVAL)
        if self.guidance_interval is not None:
            low, high = self.guidance_interval
            require_range("the guidance interval's low end", low, *ALL_TIMESTEPS)
            require_range("the guidance interval's high end", high, low, ALL_TIMESTEPS[1])
        self._check_inputs()

    def _check_inputs(self) -> None:
        if not isinstance(self.loras, tuple | list) or len(self.loras) > MAX_LORAS:
            raise InputError(f"the LoRAs are {str(self.loras)[:80]!r}; give a list of at most {MAX_LORAS}")
        object.__setattr__(self, "loras", tuple(map(Lora.of, self.loras)))
        for value, kind in ((self.control, Control), (self.reference, Reference)):
            if not isinstance(value, kind | None):
                raise InputError(f"the {kind.__name__.lower()} is {value!r}; give a hydit.{kind.__name__}")
        require_choice("the fit", self.fit, FITS)
        if self.strength is not None:
            require_range("strength", self.strength, 0.01, 1.0)
        if self.image is None and (self.mask is not None or self.strength is not None):
            raise InputError("a mask or a strength applies to a picture to start from; give the image too")

    def opened(self) -> "Request":
        """With its pictures read, so that it no longer depends on their files."""
        from hydit.photos import read_control, read_mask, read_photo

        image = None if self.image is None else read_photo(self.image, "the image")
        control, reference = self.control, self.reference
        return replace(
            self,
            image=image,
            mask=read_mask(self.mask, image) if image and self.mask is not None else None,
            control=control and replace(control, image=read_control(control)),
            reference=reference and replace(reference, image=read_photo(reference.image, "the reference image")),
        )

    def after(self, requests: int) -> "Request":
        """The same request with the seeds that follow those of so many like it."""
        return self if self.seed == -1 else replace(self, seed=(self.seed + requests * self.images) % (MAX_SEED + 1))

    def resolve(self, defaults: Defaults, preset: Preset = PRESETS["exact"]) -> "Job":
        low, high = self.guidance_interval or preset.guidance_interval
        opened: Any = self.opened()
        like = opened.image or (opened.control and opened.control.image)
        size = self.size or (defaults.size_like(like.height, like.width) if like else defaults.sizes[0])
        return Job(
            prompt=self.prompt.strip(),
            negative=(defaults.negative if self.negative is None else self.negative).strip(),
            size=(size[0], size[1]),
            steps=self.steps or defaults.steps,
            guidance=defaults.guidance if self.guidance is None else self.guidance,
            sampler=self.sampler or defaults.sampler,
            seed=settled_seed(self.seed),
            images=self.images,
            size_cond=self.size_cond,
            cache_interval=self.cache_interval or preset.cache_interval,
            guidance_interval=(low, high),
            loras=opened.loras,
            control=opened.control,
            reference=opened.reference,
            image=opened.image,
            strength=self.strength or (USUAL_STRENGTH if opened.image and not opened.mask else 1.0),
            mask=opened.mask,
            fit=self.fit if self.size else "resize",
            size_asked=self.size is not None,
            original_prompt=self.original_prompt,
        )


@dataclass(frozen=True)
class Job:
    """A request with nothing left open, and its pictures read."""

    prompt: str
    negative: str
    size: Size
    steps: int
    guidance: float
    sampler: str
    seed: int
    images: int
    size_cond: Size
    cache_interval: int
    guidance_interval: tuple[int, int]
    original_prompt: str | None
    loras: tuple[Lora, ...]
    control: Control | None
    reference: Reference | None
    image: "Image.Image | None"
    strength: float
    mask: "Image.Image | None"
    fit: str
    size_asked: bool
    """If not, an inpainted picture goes back to the size that it came in."""

    def record(self) -> dict[str, Any]:
        """Arguments of a `Request`, and how pictures were used. Neither holds a picture or a folder of the user's."""
        used: dict[str, Any] = {}
        if self.image:
            used["image"] = {"strength": self.strength, "mask": self.mask is not None, "fit": self.fit}
        if self.control:
            used["control"] = {"type": self.control.type, "weight": self.control.weights, "fit": self.fit}
        if self.reference:
            used["reference"] = {"scale": self.reference.scale}
        pictures = ("control", "reference", "image", "strength", "mask", "fit", "size_asked")
        request = {name: value for name, value in vars(self).items() if name not in pictures}
        request["loras"] = [[Path(name).name, strength] for name, strength in self.loras]
        return {"request": request, "pictures_used": used}

    @property
    def guided(self) -> bool:
        return self.guidance > 1

    def singles(self) -> list["Job"]:
        """For each image, the job that makes it alone."""
        return [replace(self, seed=(self.seed + i) % (MAX_SEED + 1), images=1) for i in range(self.images)]
