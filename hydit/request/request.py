"""A request for pictures, and the job that it becomes once nothing is left open. The fields are in `request.table`."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydit.errors import InputError, require_at_most
from hydit.messages import Message, listed
from hydit.prompts import spans, take_lora_tags
from hydit.request import table
from hydit.request.features import Defaults, Editing
from hydit.request.fields import RECORDED_FIELDS
from hydit.request.kinds import Lora, LoraList
from hydit.request.settings import EXACT, Preset
from hydit.request.sizes import MAX_DERIVED_SIDE, MAX_SIDE, MIN_SIDE, Size, require_enlargeable

if TYPE_CHECKING:
    from PIL import Image


@dataclass(frozen=True, kw_only=True)
class Job(table.RequestFields):
    """These fields are declared again, with narrower types. One that needs no resolving is simply inherited."""

    negative: str
    size: Size
    steps: int
    guidance: float
    sampler: str
    cache_interval: int
    guidance_interval: tuple[int, int]
    loras: tuple[Lora, ...]
    image: "Image.Image | None"
    strength: float
    """It is 0 where the input picture is only enlarged."""
    mask: "Image.Image | None"
    edit: tuple["Image.Image", ...]
    size_asked: bool = True
    """If not, a picture that is inpainted, extended or enlarged goes by the size that it came in."""
    crop: tuple[int, int, int, int] | None = None
    """With `only_masked`, the box of the picture that is drawn, as Pillow takes it."""
    trim: Size | None = None
    """The middle of the result that is kept, where the picture to edit was padded."""

    def record(self) -> dict[str, Any]:
        """Return the arguments of a `Request`, and how pictures were used.

        Neither holds a picture or a folder of the user's.
        """
        request = {field.name: getattr(self, field.name) for field in RECORDED_FIELDS}
        request["loras"] = [[Path(name).name, strength] for name, strength in self.loras]
        used: dict[str, Any] = {}
        if self.image:
            used["image"] = {"strength": self.strength, "mask": self.mask is not None, "fit": self.fit}
            if self.keeps_pixels:
                used["image"] |= {
                    "soft_edge": self.edge_width,
                    "soft_edge_asked": self.soft_edge is not None,
                    "outpaint": self.outpaint,
                }
            if self.only_masked:
                used["image"]["only_masked"] = True
            if self.keeps_pixels or self.only_enlarges:
                used["image"]["size_asked"] = self.size_asked
        if self.edit:
            used["edit"] = {"count": len(self.edit), **({"size_asked": False} if self.trim else {})}
        if self.control:
            used["control"] = {"type": self.control.type, "weight": self.control.weights, "fit": self.fit}
            if self.control.edges != "auto":
                used["control"]["edges"] = self.control.edges
        if self.reference:
            used["reference"] = {"scale": self.reference.scale}
        if self.levels != "auto":
            used["levels"] = self.levels
        return {"request": request, "pictures_used": used, "prompt_syntax": True}

    @property
    def final_size(self) -> Size:
        """The height and the width of the pictures that come of it."""
        follows_image = self.only_masked or (not self.size_asked and (self.keeps_pixels or self.only_enlarges))
        height, width = canvas_size(self) if follows_image else self.trim or self.size
        return round(height * (self.hires or 1)), round(width * (self.hires or 1))

    @property
    def edge_width(self) -> int:
        """The soft edge, in the pixels of the picture that comes back, before any enlargement."""
        if self.soft_edge is not None:
            return self.soft_edge
        if self.edit:
            return 0
        assert self.image is not None
        photo = (self.image.height, self.image.width)
        result = self.size if self.size_asked and not self.only_masked else canvas_size(self)
        shares = (side / whole for side, whole in zip(photo, canvas_size(self), strict=True))
        return round(table.SOFT_EDGE * max(share * side for share, side in zip(shares, result, strict=True)))

    @property
    def is_masked_edit(self) -> bool:
        return bool(self.edit) and self.mask is not None and not self.outpaint

    def edited_sizes(self, defaults: Defaults) -> list[Size]:
        """Return the size in which the model sees each picture to edit. One with a mask must match the result."""
        sizes = [defaults.edited_size(picture.height, picture.width, len(self.edit)) for picture in self.edit]
        return [self.size, *sizes[1:]] if self.is_masked_edit else sizes

    @property
    def guided(self) -> bool:
        return self.guidance > 1

    @property
    def prompts(self) -> tuple[str, ...]:
        """Those of its branches."""
        return (self.negative, self.prompt) if self.guided else (self.prompt,)

    @property
    def batch(self) -> int:
        """The samples of a whole step, which guidance doubles."""
        return self.images * (2 if self.guided else 1)

    @property
    def seeds(self) -> list[int]:
        return [offset_seed(self.seed, index) for index in range(self.images)]

    def singles(self) -> list["Job"]:
        """Return, for each image, the job that makes it alone."""
        return [replace(self, seed=seed, images=1) for seed in self.seeds]


def canvas_size(opened: table.RequestFields) -> Size:
    """Return the size of the input picture, with all that `outpaint` adds to it."""
    image: Any = opened.image
    top, right, bottom, left = opened.outpaint or (0, 0, 0, 0)
    return top + image.height + bottom, left + image.width + right


def offset_seed(seed: int, offset: int) -> int:
    return (seed + offset) % (table.MAX_SEED + 1)


def running_steps(steps: int, strength: float) -> int:
    """From an input picture, only the last steps run."""
    return max(1, round(steps * strength))


def settled_seed(seed: int) -> int:
    return secrets.randbelow(2**31) if seed == -1 else seed


def _as_path(lora: str) -> str:
    return "/" + lora.replace("\\", "/").rstrip("/").removesuffix(".safetensors")


@dataclass(frozen=True)
class Request(table.RequestFields):
    """One to four pictures of a prompt. None leaves a choice to the model."""

    def __post_init__(self) -> None:
        table.check_options(self)
        self._read_prompts()
        object.__setattr__(self, "outpaint", (tuple(self.outpaint) * 4)[:4] if self.outpaint else None)
        object.__setattr__(self, "edit", tuple(self.edit))
        if self.edit and self.mask is not None and self.image is None:
            object.__setattr__(self, "image", self.edit[0])  # The edit is then laid into it, as in inpainting.
        for name, record in table.GROUPS.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, record):
                raise InputError(
                    "the {name} is {value!r}; give a hydit.{kind}", name=name, value=value, kind=record.__name__
                )
        if self.image is None and (self.mask is not None or self.strength is not None):
            raise InputError("a mask or a strength applies to a picture to start from; give the image too")
        if self.image is None and self.outpaint:
            raise InputError("outpainting extends a picture; give the image too")
        if self.only_masked and (self.mask is None or self.outpaint):
            raise InputError("only masked takes a mask, and no outpainting; give the one, and leave out the other")

    def _read_prompts(self) -> None:
        """Move the prompt's LoRA tags into `loras`, where each takes the place of any LoRA of its name."""
        prompt, tagged = take_lora_tags(self.prompt)
        if take_lora_tags(self.negative or "")[1]:
            raise InputError("the negative prompt has a LoRA's tag; move it to the prompt, with a strength below 0")
        spans(prompt)
        spans(self.negative or "")
        names = tuple(_as_path(name) for name, _ in tagged)
        kept = [lora for lora in map(Lora.of, self.loras) if not _as_path(lora.name).endswith(names)]
        object.__setattr__(self, "prompt", prompt)
        object.__setattr__(self, "loras", (*kept, *map(Lora.of, tagged)))
        LoraList().check(Message("the LoRAs"), self.loras)

    def opened(self) -> "Request":
        """With its pictures read, so that it no longer depends on their files."""
        from hydit.pictures import reading

        opened: dict[str, Any] = {}
        adjusts_levels = self.levels == "auto"
        if self.image is not None and self.mask is not None:
            is_whole = self.size is None or bool(self.outpaint) or self.only_masked
            opened["image"], opened["mask"] = reading.read_for_inpainting(
                self.image, self.mask, is_whole, adjusts_levels
            )
        elif self.image is not None and self.outpaint:
            opened["image"] = reading.read_to_keep(self.image, full_size=True)
        elif self.only_enlarges:
            assert self.image is not None
            opened["image"] = reading.read_to_enlarge(self.image)
        elif self.image is not None:
            opened["image"] = reading.read_photo(self.image, Message("the image"))
        if self.control:
            opened["control"] = reading.read_control(self.control.image, self.control.type == "depth", adjusts_levels)
        if self.reference:
            opened["reference"] = reading.read_photo(self.reference.image, Message("the reference image"))
        opened.update(zip(table.edit_names(len(self.edit)), map(reading.read_to_edit, self.edit), strict=True))
        return self.with_pictures(opened)

    def with_pictures(self, pictures: Mapping[str, Any]) -> "Request":
        """Return the request with others in the place of its `input_pictures`."""
        fields = dict(pictures)
        fields["edit"] = [
            fields.pop(name, own) for name, own in zip(table.edit_names(len(self.edit)), self.edit, strict=True)
        ]
        for name in table.GROUPS.keys() & fields.keys():
            fields[name] = replace(getattr(self, name), image=fields[name])
        return replace(self, **fields)

    def after(self, requests: int) -> "Request":
        """Return the same request with the seeds that follow those of so many like it."""
        if self.seed == -1:
            return self
        return replace(self, seed=offset_seed(self.seed, requests * self.images))

    def resolve(self, defaults: Defaults, preset: Preset = EXACT) -> Job:
        opened = self.opened()
        for picture in opened.edit:
            _require_editable(picture, defaults.editing)
        negative = defaults.negative if self.negative is None else self.negative
        steps = self.steps or defaults.steps
        strength = self.strength or self._usual_strength()
        sampler = self.sampler or defaults.sampler
        if sampler not in table.SAMPLERS:
            raise InputError(
                "the model asks for {sampler}, which hydit lacks; choose a sampler: {samplers}",
                sampler=sampler,
                samplers=listed(table.SAMPLERS),
            )
        guidance = defaults.guidance if self.guidance is None else self.guidance
        may_skip = not self.cache_interval and (preset.is_tuned or not defaults.is_distilled)
        usual = preset.short_cuts(sampler, running_steps(steps, strength), guidance, may_skip)
        resolved: dict[str, Any] = {
            "prompt": self.prompt.strip(),
            "negative": negative.strip(),
            "size": tuple(self.size or opened._default_size(defaults)),
            "size_asked": self.size is not None,
            "fit": self.fit if self.size else "resize",
            "steps": steps,
            "guidance": guidance,
            "sampler": sampler,
            "seed": settled_seed(self.seed),
            "cache_interval": self.cache_interval or usual.cache_interval,
            "guidance_interval": tuple(self.guidance_interval or usual.guidance_interval),
            "evaluations": self.evaluations or usual.evaluations,
            "strength": strength,
        }
        job = Job(**(vars(opened) | resolved))
        if job.only_masked:
            job = _with_crop(job, defaults)
        is_plain_edit = not (job.size_asked or job.image or job.hires) and defaults.editing.pads(len(job.edit))
        if is_plain_edit and job.edited_sizes(defaults) == [job.size]:
            job = replace(job, trim=defaults.shrunk_size(job.edit[0].height, job.edit[0].width, count=1))
        if job.hires:
            require_enlargeable(job.final_size, job.hires or 1)
        return job

    def _usual_strength(self) -> float:
        if self.only_enlarges:
            return 0.0
        if self.outpaint:
            return table.OUTPAINT_STRENGTH
        return table.USUAL_STRENGTH if self.image is not None and self.mask is None else 1.0

    def _default_size(self, defaults: Defaults) -> Size:
        """Return the size of an opened request, which follows its input picture if it has one."""
        edited = self.edit and self.edit[defaults.editing.leads]
        picture: Any = self.image or (self.control and self.control.image) or edited
        if not picture:
            return defaults.sizes[0]
        height, width = canvas_size(self) if self.image else (picture.height, picture.width)
        is_too_narrow = max(height, width) * MIN_SIDE > min(height, width) * MAX_DERIVED_SIDE
        if is_too_narrow and not self.keeps_pixels:  # An inpainted picture gets its shape back.
            raise InputError(
                "the picture is {height}x{width}, and no size is narrower than {min_side}x{max_side}; give a "
                "size, and crop or pad as the fit",
                height=height,
                width=width,
                min_side=MIN_SIDE,
                max_side=MAX_DERIVED_SIDE,
            )
        if self.edit:
            size = defaults.edited_size(height, width, len(self.edit))
            limit = MAX_SIDE if defaults.editing.pads(len(self.edit)) else MAX_DERIVED_SIDE
            return _within_limits(size, height, width, defaults, limit)
        return defaults.size_like(height, width)


def _require_editable(picture: Any, editing: Editing) -> None:
    ratio = math.ceil(100 * max(picture.size) / min(picture.size)) / 100
    what = Message("the ratio of the sides of a picture to edit")
    require_at_most(what, int(ratio) if ratio.is_integer() else ratio, editing.max_ratio, Message("crop or pad it"))
    if min(picture.size) < editing.min_side:
        raise InputError(
            "a picture to edit has a side of {side}, and the least is {least}; enlarge it",
            side=min(picture.size),
            least=editing.min_side,
        )


def _within_limits(size: Size, height: int, width: int, defaults: Defaults, limit: int = MAX_DERIVED_SIDE) -> Size:
    """Return `size`, which follows from a picture of this height and width, or else another of that shape."""
    return size if min(size) >= MIN_SIDE and max(size) <= limit else defaults.size_like(height, width)


def _with_crop(job: Job, defaults: Defaults) -> Job:
    """The crop has the shape of the size wherever the picture allows, so that a new mask builds no engines."""
    from hydit.pictures.fitting import box_round

    assert job.mask is not None
    left, top, right, bottom = crop = box_round(
        job.mask, job.edge_width, job.size if job.size_asked else defaults.sizes[0]
    )
    shape = (bottom - top, right - left)
    size = job.size if job.size_asked else _within_limits(defaults.with_usual_area(*shape), *shape, defaults)
    return replace(job, crop=crop, size=size)
