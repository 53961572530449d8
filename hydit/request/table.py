"""The one table of request fields, with their types, limits, help and other names.

Flags, batch columns, both APIs and the PNG's record are made from it, through `request.fields`. Batch keys hash the
names of these fields and leave out their defaults, so neither may change.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from hydit.messages import Message
from hydit.request.kinds import (
    MAX_STRENGTH,
    BlockWeights,
    File,
    Integer,
    Interval,
    Kind,
    Lora,
    LoraList,
    Margins,
    Number,
    OneOf,
    Pair,
    PictureFile,
    PictureFiles,
    PictureSize,
    String,
    Switch,
)
from hydit.request.settings import ALL_TIMESTEPS, SHIFTS
from hydit.request.sizes import MAX_ENLARGED_SIDE, MAX_IMAGES, MAX_SIDE, MIN_SIDE, Size, exceeds_tile

if TYPE_CHECKING:
    from PIL import Image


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
    """Return a dataclass field that carries its `Option`."""
    return field(default=default, metadata={"option": Option(kind, Message(what), flag, help, **more)})


def check_options(record: Any) -> None:
    """None passes only where it is the default."""
    for entry in fields(record):
        value = getattr(record, entry.name)
        is_unset = value is None and entry.default is None
        if "option" in entry.metadata and not is_unset:
            row: Option = entry.metadata["option"]
            row.kind.check(row.what, value)


Source: TypeAlias = "str | Path | bytes | Image.Image"
"""A picture, its file, or that file's bytes."""

DIFFUSION_SAMPLERS = (
    *("ddpm", "ddim", "dpmms", "euler", "euler_a", "unipc"),
    *("dpmms_karras", "euler_karras", "unipc_karras"),
)
FLOW_SAMPLERS = ("euler", "res_multistep", "euler_a", "dpmms", "unipc")
SAMPLERS = tuple(dict.fromkeys(DIFFUSION_SAMPLERS + FLOW_SAMPLERS))
SIGMA_SPACINGS = ("auto", "beta")
CONTROL_TYPES = ("canny", "depth", "pose")
EDGES = ("auto", "make", "given")
FITS = ("resize", "crop", "pad")
LEVELS = ("auto", "given")
BACKGROUNDS = ("auto", "opaque", "transparent")
MAX_STEPS = 500  # Beyond this, ddpm and ddim would skip the noisiest part of the schedule.
MAX_SEED = 2**32 - 1  # PyTorch's CPU generator ignores higher bits.
MAX_CACHE_INTERVAL = 20
USUAL_STRENGTH = 0.6
OUTPAINT_STRENGTH = 0.85
HIRES_STRENGTH = 0.3
MAX_HIRES = 16.0
SOFT_EDGE = 1 / 128  # Of the photo's longer side.
MAX_SOFT_EDGE = 512


@dataclass(frozen=True)
class Control:
    """A picture for a ControlNet to follow."""

    image: Source = option(
        MISSING, PictureFile(), "the control image", "--condition-image-path", "a picture for a ControlNet to follow"
    )
    type: str = option("canny", OneOf(CONTROL_TYPES), "the control type", "--control-type", "default: canny")
    _: KW_ONLY
    weight: float | Sequence[float] = option(
        1.0,
        BlockWeights(-MAX_STRENGTH, MAX_STRENGTH),
        "a control weight",
        "--control-weight",
        "one number, or 19 between commas (default: 1)",
    )
    edges: str = option(
        "auto",
        OneOf(EDGES),
        "the control edges",
        "--control-edges",
        "make canny edges from the picture, or take it as given (default: tell from its looks)",
    )
    model: str | Path | None = option(
        None, File("PATH"), "the ControlNet", "--controlnet", "a file or folder (default: the downloaded one)"
    )

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def weights(self) -> tuple[float, ...]:
        return tuple(self.weight) if isinstance(self.weight, Sequence) else (self.weight,)


@dataclass(frozen=True)
class Reference:
    """A picture whose subject and style the IP-Adapter carries over."""

    image: Source = option(
        MISSING,
        PictureFile(),
        "the reference image",
        "--ref-image-path",
        "a picture for the IP-Adapter to take after. Upstream's examples use the module weights (--load-key), "
        "--cfg-scale 3 and --infer-steps 100",
    )
    scale: float = option(
        1.0,
        Number(-MAX_STRENGTH, MAX_STRENGTH),
        "the reference's scale",
        "--i-scale",
        "the weight of that picture (default: 1)",
    )
    _: KW_ONLY
    model: str | Path | None = option(
        None,
        File("DIR"),
        "the IP-Adapter",
        "--ip-adapter",
        "a folder with ipa.pt and clip_img_encoder.pt (default: the downloaded one)",
    )

    def __post_init__(self) -> None:
        check_options(self)


def edit_names(count: int) -> list[str]:
    """Return what a request's `input_pictures` calls so many pictures to edit."""
    return [f"edit{number}" for number in range(1, count + 1)]


@dataclass(frozen=True)
class RequestFields:
    """What `Request` and `Job` both hold. None leaves a choice to the model or the preset."""

    prompt: str = option(
        MISSING,
        String(),
        "the prompt",
        "--prompt",
        "in Chinese or English; it may have (words:1.4) and <lora:name:0.8> (default: a small cat)",
    )
    _: KW_ONLY
    negative: str | None = option(
        None,
        String(may_be_nothing=True),
        "the negative prompt",
        "--negative",
        "what to avoid; '' for nothing (default: the model's)",
        other_flags=("--negative-prompt",),
    )
    size: Size | None = option(
        None,
        PictureSize(MIN_SIDE, MAX_SIDE),
        "size",
        "--image-size",
        f"height and width, multiples of 16 from {MIN_SIDE} to {MAX_SIDE} (default: 1024 1024, or an input picture's)",
        other_columns=("size",),
    )
    steps: int | None = option(
        None,
        Integer(1, MAX_STEPS),
        "steps",
        "--infer-steps",
        "default: the model's",
        other_flags=("--steps",),
    )
    guidance: float | None = option(
        None,
        Number(0.0, 100.0),
        "guidance",
        "--cfg-scale",
        "guidance, off at 1 or less (default: the model's)",
        other_columns=("guidance",),
    )
    sampler: str | None = option(None, OneOf(SAMPLERS), "sampler", "--sampler", "default: the model's")
    seed: int = option(
        42, Integer(-1, MAX_SEED), "seed", "--seed", "picture i uses seed + i, and -1 draws one (default: 42)"
    )
    images: int = option(
        1,
        Integer(1, MAX_IMAGES),
        "the number of images",
        "--batch-size",
        f"pictures, up to {MAX_IMAGES}",
        other_columns=("images",),
    )
    size_cond: Size = option(
        (1024, 1024), Pair(1, 16384), "the size condition", "--size-cond", "v1.0 and v1.1's source size condition"
    )
    cache_interval: int | None = option(
        None,
        Integer(1, MAX_CACHE_INTERVAL),
        "the cache interval",
        "--cache-interval",
        "run the deep blocks only every N-th step in mid-schedule (default: the preset's)",
    )
    guidance_interval: tuple[int, int] | None = option(
        None,
        Interval(*ALL_TIMESTEPS),
        "the guidance interval",
        "--guidance-interval",
        "guide only at timesteps in this range, of 0 (clean) to 1000 (default: the preset's)",
    )
    evaluations: int | None = option(
        None,
        Integer(1, MAX_STEPS),
        "the number of evaluations",
        "--evaluations",
        "run the DiT at only N of the steps, and forecast the others; changes the picture (default: the preset's)",
    )
    original_prompt: str | None = option(None, String(), "the prompt before it was rewritten")
    loras: Sequence[Lora | str | Path] = option(
        (),
        LoraList(),
        "the LoRAs",
        "--lora",
        "a file, a PEFT folder, or a name in t2i/lora or in --models-dir; repeatable",
        other_flags=("--lora-ckpt",),
        other_columns=("loras",),
    )
    control: Control | None = None
    reference: Reference | None = None
    image: "Source | None" = option(
        None, PictureFile(), "the image", "--image", "a picture to start from", needs_image=True
    )
    strength: float | None = option(
        None,
        Number(0.01, 1.0),
        "strength",
        "--strength",
        f"how much of --image changes, up to 1 "
        f"(default: {USUAL_STRENGTH}, or 1 with --mask, or {OUTPAINT_STRENGTH} with --outpaint)",
        needs_image=True,
    )
    mask: "Source | None" = option(
        None, PictureFile(), "the mask", "--mask", "white where --image is repainted", needs_image=True
    )
    fit: str = option(
        "resize", OneOf(FITS), "the fit", "--fit", "how pictures meet --image-size (default: resize)", needs_image=True
    )
    edit: "Sequence[Source]" = option(
        (),
        PictureFiles(),
        "the pictures to edit",
        "--edit",
        "pictures that the prompt says how to change or combine; a --mask belongs to the first",
        needs_image=True,
    )
    soft_edge: int | None = option(
        None,
        Integer(0, MAX_SOFT_EDGE),
        "the soft edge",
        "--soft-edge",
        "pixels round a mask over which old and new blend (default: 1/128 of the photo's length, or 0 with --edit)",
        needs_image=True,
    )
    outpaint: Sequence[int] | None = option(
        None,
        Margins(0, MAX_ENLARGED_SIDE),
        "the outpainting",
        "--outpaint",
        "pixels to add to --image: all round, or above and below and at the sides, or top, right, bottom and left",
        needs_image=True,
    )
    hires: float | None = option(
        None,
        Number(1.0, MAX_HIRES),
        "the enlargement",
        "--hires",
        f"enlarge the picture, or a lone --image, so many times and refine it, to at most {MAX_ENLARGED_SIDE} a side",
    )
    hires_strength: float = option(
        HIRES_STRENGTH,
        Number(0.01, 1.0),
        "the enlargement's strength",
        "--hires-strength",
        f"how much --hires redraws, up to 1 (default: {HIRES_STRENGTH})",
    )
    levels: str = option(
        "auto",
        OneOf(LEVELS),
        "the levels",
        "--levels",
        "take the greys of a mask or a control picture as given (default: clean a mask, and stretch a depth map)",
        needs_image=True,
    )
    background: str = option(
        "auto",
        OneOf(BACKGROUNDS),
        "the background",
        "--background",
        "make the picture opaque, or ask the model for transparency (default: transparent only where that is meant)",
    )
    shift: float | None = option(
        None, Number(*SHIFTS), "the shift", "--shift", "of a flow model's sigmas, as in ComfyUI (default: the model's)"
    )
    spacing: str = option(
        "auto",
        OneOf(SIGMA_SPACINGS),
        "the spacing",
        "--spacing",
        "beta puts more of a flow model's steps at both ends (default: the model's own sigmas)",
    )
    only_masked: bool = option(
        False,
        Switch(),
        "only masked",
        "--only-masked",
        "inpaint a crop round the mask at the model's own size, or at --image-size, and lay it back",
        needs_image=True,
    )

    @property
    def keeps_pixels(self) -> bool:
        """Whether a part of the input picture comes back as it was."""
        return self.mask is not None or self.outpaint is not None

    @property
    def only_enlarges(self) -> bool:
        """Whether the input picture is itself the draft for `hires`."""
        changes_it = self.strength or self.keeps_pixels or self.control or self.edit
        return bool(self.hires and self.image is not None and not changes_it)

    def depends_on_tiling(self, size: Size) -> bool:
        """Return whether taking any part of the work in tiles can change a picture of this size."""
        return exceeds_tile(size) or bool(self.hires or self.edit or self.reference)

    def input_pictures(self) -> dict[str, Any]:
        """Return the input pictures that there are, as they were given."""
        pictures = {
            "image": self.image,
            "mask": self.mask,
            "control": self.control and self.control.image,
            "reference": self.reference and self.reference.image,
            **dict(zip(edit_names(len(self.edit)), self.edit, strict=True)),
        }
        return {name: picture for name, picture in pictures.items() if picture is not None}

    def picture_digests(self) -> dict[str, str]:
        """Return the digests of the input pictures' pixels. The pictures must have been read."""
        from hydit.pictures.reading import pixel_digest

        return {name: pixel_digest(picture) for name, picture in self.input_pictures().items()}


GROUPS: dict[str, type] = {"control": Control, "reference": Reference}
"""The fields of a request that are records of further fields."""
