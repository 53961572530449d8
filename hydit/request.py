"""What varies from one picture to the next, and its limits."""

import math
import secrets
from dataclasses import KW_ONLY, dataclass, replace

from hydit.errors import InputError, require_choice, require_range
from hydit.presets import ALL_TIMESTEPS, PRESETS, Preset

SAMPLERS = ("ddpm", "ddim", "dpmms", "euler")
PIXELS_PER_TOKEN = 16
MIN_SIDE, MAX_SIDE = 256, 2048
MAX_IMAGES = 4
MAX_STEPS = 500  # Beyond this, ddpm and ddim would skip the noisiest part of the schedule.
MAX_SEED = 2**32 - 1  # PyTorch's CPU generator ignores higher bits.
MAX_PROMPT = 20_000
MAX_CACHE_INTERVAL = 20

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
    """Height and width."""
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

    def after(self, requests: int) -> "Request":
        """The same request with the seeds that follow those of so many like it."""
        return self if self.seed == -1 else replace(self, seed=(self.seed + requests * self.images) % (MAX_SEED + 1))

    def resolve(self, defaults: Defaults, preset: Preset = PRESETS["exact"]) -> "Job":
        low, high = self.guidance_interval or preset.guidance_interval
        return Job(
            prompt=self.prompt.strip(),
            negative=(defaults.negative if self.negative is None else self.negative).strip(),
            size=(self.size[0], self.size[1]) if self.size else defaults.sizes[0],
            steps=self.steps or defaults.steps,
            guidance=defaults.guidance if self.guidance is None else self.guidance,
            sampler=self.sampler or defaults.sampler,
            seed=secrets.randbelow(2**31) if self.seed == -1 else self.seed,
            images=self.images,
            size_cond=self.size_cond,
            cache_interval=self.cache_interval or preset.cache_interval,
            guidance_interval=(low, high),
        )


@dataclass(frozen=True)
class Job:
    """A request with nothing left open. Its fields are arguments of `Request`."""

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

    @property
    def guided(self) -> bool:
        return self.guidance > 1

    def singles(self) -> list["Job"]:
        """For each image, the job that makes it alone."""
        return [replace(self, seed=(self.seed + i) % (MAX_SEED + 1), images=1) for i in range(self.images)]
