"""How a picture was made, read back from its file. The command line, Python and the page restore through this."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hydit.errors import InputError, require_choice, require_range
from hydit.messages import Message
from hydit.request.fields import RECORDED_FIELDS
from hydit.request.kinds import MAX_EDITED, Lora
from hydit.request.request import Request, running_steps
from hydit.request.settings import (
    ALL_TIMESTEPS,
    MODES,
    PRECISIONS,
    Pieces,
    Preset,
    Settings,
    ShortCuts,
    recorded_schedule,
)
from hydit.request.sizes import MAX_IMAGES, Size
from hydit.request.table import FITS, SOFT_EDGE, Control, Reference

Identity = dict[str, Any]
"""The digests of what made a picture, which its settings hold as `contents`. See `models.identity`."""

IDENTITY_FORMAT = 3
CONVROT = "convrot"
"""What a picture records as `int8` if that was rotated as ComfyUI does. Earlier ones had Sylvester's matrix."""


def format_of(identity: Mapping[str, Any]) -> int:
    return identity.get("format", 1)


class Difference(NamedTuple):
    what: str
    """A key of WORDS."""
    recorded: str = ""

    @property
    def message(self) -> Message:
        return Message(WORDS[self.what], name=self.recorded)

    def __str__(self) -> str:
        return str(self.message)


WORDS = {
    "model": "the model {name}",
    "weights": "the weights that {name} held then",
    "text_encoders": "the text encoders that {name} held then",
    "vae": "the VAE that {name} held then",
    "encoders_and_vae": "the text encoders and the VAE that {name} held then",
    "scales": "the calibration file",
    "controlnet": "the ControlNet",
    "ip_adapter": "the IP-Adapter",
    "lora": "the LoRA {name}",
    "no_lora": "the absence of the LoRA {name}",
    "size_cond": "the size condition",
    "control_details": "the ControlNet's weight for each block, or its choice of edges",
    "backend": "the backend {name}",
    "precision": "the precision {name}",
    "schedule": "the noise schedule {name}",
    "tiling": "the VAE's tiling (--low-vram)",
    "pieces": "the parts and chunks that fitted the GPU",
    "attention": "the attention's precision (--attention)",
    "older_int8": "the rounding of INT8 in an older hydit",
    "image": "the picture to start from",
    "mask": "the mask",
    "soft_edge": "the width of the mask's soft edge",
    "edit": "the pictures to edit",
    "refined_edit": "an older hydit's enlarging of an edit, which left out the pictures",
    "control": "the control picture",
    "reference": "the reference picture",
}


@dataclass(frozen=True)
class Setup:
    """All that decides a picture beside its request."""

    model: str
    backend: str
    precision: str
    schedule: Mapping[str, Any]
    identity: Identity
    """Empty in a picture of the first release."""
    low_vram: bool | None
    """Whether the job took tiles. It is None in a picture that they could not have changed."""
    pieces: Pieces | None = None
    has_int8_attention: bool | None = None
    """None, here and in the last two, also stands for what is not yet known."""
    is_older_int8: bool = False


def has_int8_attention(settings: Settings) -> bool | None:
    """Return None if a timing will decide it."""
    precisions = settings.attention_precisions
    return "int8" in precisions if len(precisions) == 1 else None


@dataclass(frozen=True)
class Recipe:
    request: Request
    """Without its input pictures, which a file does not hold. Its LoRAs go by name."""
    preset: str
    setup: Setup
    made_on_gpu: bool
    pictures: Mapping[str, Mapping[str, Any]]
    """For `image`, `edit`, `control` and `reference`, where it had one: the arguments that went with it."""
    had_mask: bool
    family: str | None = None
    """None in a picture from before there were several."""
    size_asked: bool = True
    """False for a picture that went by the size of the photo that it inpainted, extended or enlarged."""

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Recipe":
        """Anyone can write anything into a picture, so nothing in it is taken for a path."""
        recorded = settings["request"]
        request = Request(**{field.name: recorded[field.name] for field in RECORDED_FIELDS if field.name in recorded})
        loras = [Lora(Path(name).name, strength) for name, strength in map(Lora.of, request.loras)]
        height, width = recorded["size"]
        used = settings["pictures_used"]
        depends_on_tiling = request.depends_on_tiling((height, width)) or not used.keys().isdisjoint(
            ("edit", "reference")
        )
        require_choice(Message("the backend"), settings["backend"], MODES)
        require_choice(Message("the precision"), settings["precision"], PRECISIONS)
        setup = Setup(
            model=str(settings["model"]),
            backend=settings["backend"],
            precision=settings["precision"],
            schedule=asdict(recorded_schedule(settings["schedule"])),
            identity=_checked_identity(settings.get("contents", {}), len(loras)),
            low_vram=bool(settings.get("tiled_vae")) if depends_on_tiling else None,
            pieces=_checked_pieces(Pieces(**settings.get("pieces", {}))),
            has_int8_attention=settings.get("attention") == "int8",
            is_older_int8=settings["precision"] == "int8"
            and "shift" in settings["schedule"]
            and settings.get("int8") != CONVROT,
        )
        had_mask = bool(used.get("image", {}).get("mask"))
        on_gpu = settings.get("device") != "the CPU"
        request = replace(request, loras=loras)
        family = str(settings["family"]) if "family" in settings else None
        size_asked = all(used.get(name, {}).get("size_asked", True) for name in ("image", "edit"))
        pictures = _picture_use(used)
        adjusted_levels = settings.get("prompt_syntax") and used.get("levels", "auto") == "auto"  # They came together.
        if not adjusted_levels:
            for name in pictures.keys() & {"control", *(["image"] if had_mask else [])}:
                pictures[name]["levels"] = "given"
        if _had_edge_by_canvas(used):
            pictures["image"]["soft_edge"] = edge_by_canvas((height, width))
        return cls(request, str(settings["preset"]), setup, on_gpu, pictures, had_mask, family, size_asked)

    @property
    def irreproducible(self) -> list[Difference]:
        """What an older hydit did by mistake, and this one cannot."""
        is_older = format_of(self.setup.identity) < IDENTITY_FORMAT
        return [Difference("refined_edit")] if is_older and self.request.hires and "edit" in self.pictures else []

    def short_cuts(self, preset: Preset, has_step_cache: bool = True) -> dict[str, Any]:
        """Return the fields that must be stated beside `preset`, to skip exactly what this picture skipped.

        A cache interval turns the preset's skipping off. Where none is offered, an evaluation for each step does.
        """
        request = self.request
        low, high = request.guidance_interval or ALL_TIMESTEPS
        ran = ShortCuts(request.cache_interval or 1, (low, high), request.evaluations)
        steps = running_steps(request.steps or 1, self.pictures.get("image", {}).get("strength") or 1.0)
        usual = partial(preset.short_cuts, str(request.sampler), steps, request.guidance or 0.0)
        may_skip = ran.cache_interval == usual().cache_interval and bool(ran.evaluations or not usual().evaluations)
        given = usual(may_skip)
        stated = {name: value for name, value in ran._asdict().items() if value != getattr(given, name)}
        if may_skip:
            return stated
        return stated | ({"cache_interval": ran.cache_interval} if has_step_cache else {"evaluations": steps})

    def missing_pictures(self, request: Request) -> list[Difference]:
        wanted = [*self.pictures, *(["mask"] if self.had_mask else [])]
        return [Difference(name) for name in wanted if getattr(request, name) in (None, ())]

    def model_differences(self, model: str, identity: Identity) -> list[Difference]:
        """Return the parts in which the model with this name and identity is not the picture's."""
        then = self.setup
        if "dit" not in then.identity or format_of(identity) != format_of(then.identity):
            return [] if model == then.model else [Difference("model", then.model)]
        parts = ("dit", "text_encoders", "vae", "encoders_and_vae", "scales")
        changed = [part for part in parts if then.identity.get(part) != identity.get(part)]
        if "dit" in changed and model != then.model:
            return [Difference("model", then.model)]
        return [Difference("weights" if part == "dit" else part, then.model) for part in changed]

    def differences(self, here: Setup) -> list[Difference]:
        """Return what `here` does otherwise than this picture's run did. Its identity must be of the same format."""
        then = self.setup
        found = self.model_differences(here.model, here.identity)
        if then.backend != here.backend:
            found.append(Difference("backend", then.backend))
        if then.precision != here.precision:
            found.append(Difference("precision", then.precision))
        changed = [f"{name} {value}" for name, value in then.schedule.items() if here.schedule.get(name) != value]
        if changed:
            found.append(Difference("schedule", ", ".join(changed)))
        if None not in (then.low_vram, here.low_vram) and then.low_vram != here.low_vram:
            found.append(Difference("tiling"))
        if then.pieces and here.pieces and self._on_one_picture(then.pieces) != self._on_one_picture(here.pieces):
            found.append(Difference("pieces"))
        if here.has_int8_attention not in (None, then.has_int8_attention):
            found.append(Difference("attention"))
        if then.is_older_int8 and here.precision == then.precision:
            found.append(Difference("older_int8"))
        return found

    def _on_one_picture(self, pieces: Pieces) -> tuple[bool, int]:
        """It has two samples at most, so parts matter only if they separate those."""
        return pieces.batch == 1 and (self.request.guidance or 0) > 1, pieces.chunk


def _checked_pieces(pieces: Pieces) -> Pieces:
    require_range(Message("the samples in a part"), pieces.batch, 0, MAX_IMAGES)
    if pieces.chunk:
        require_range(Message("the tokens in a chunk"), pieces.chunk, 256, 2**20)
    return pieces


def _checked_identity(identity: Mapping[str, Any], lora_count: int) -> Identity:
    require_range(Message("the digests' format"), format_of(identity), 1, IDENTITY_FORMAT)
    if identity and len(identity.get("loras", ())) != lora_count:
        return {name: value for name, value in identity.items() if name != "loras"}
    return dict(identity)


def _picture_use(used: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    pictures: dict[str, dict[str, Any]] = {}
    if "image" in used:
        given = used["image"]
        has_edge = (given.get("mask") or given.get("outpaint")) and given.get("soft_edge_asked", True)
        edge = given.get("soft_edge", 0) if has_edge else None  # It was once hard.
        arguments = {"strength": given["strength"] or None, "soft_edge": edge, "outpaint": given.get("outpaint")}
        Request("", image="", **arguments)
        pictures["image"] = arguments | {"fit": given["fit"], "only_masked": bool(given.get("only_masked")) or None}
    if "control" in used:
        given = used["control"]
        control = Control("", given["type"], weight=given["weight"], edges=given.get("edges", "auto"))
        pictures["control"] = {
            "type": control.type,
            "weight": control.weights,
            "edges": control.edges,
            "fit": given["fit"],
        }
    if "edit" in used:
        require_range(Message("the number of pictures to edit"), used["edit"]["count"], 1, MAX_EDITED)
        pictures["edit"] = {"count": used["edit"]["count"]}
    if "reference" in used:
        pictures["reference"] = {"scale": Reference("", used["reference"]["scale"]).scale}
    for arguments in pictures.values():
        require_choice(Message("the fit"), arguments.get("fit", FITS[0]), FITS)
    return pictures


def _had_edge_by_canvas(used: Mapping[str, Any]) -> bool:
    """An outpainting that records no width had a soft edge that was sized by its whole canvas."""
    image = used.get("image", {})
    return bool(image.get("outpaint")) and image["soft_edge"] is None and "edit" not in used


def edge_by_canvas(size: Size) -> int:
    """Return the soft edge that a picture of this size had by default, before that went by the photo."""
    return round(SOFT_EDGE * max(size))


def is_sheet(settings: Mapping[str, Any]) -> bool:
    return settings.keys() == {"machine_generated"}


def read_recipe(path: str | Path) -> Recipe:
    """Return how a picture was made, from a PNG, JPEG or WebP that hydit wrote. Any other raises an InputError."""
    from hydit.pictures.png import read_settings, read_size

    settings = read_settings(path)
    if is_sheet(settings):
        raise InputError("{path} is the sheet of a sweep; give one of the pictures that it shows", path=path)
    try:
        recipe = Recipe.from_settings(settings)
        if recipe.had_mask and "size_asked" not in settings["pictures_used"]["image"]:
            return replace(recipe, size_asked=read_size(path) == tuple(settings["request"]["size"]))
        if _had_edge_by_canvas(settings["pictures_used"]) and not recipe.size_asked:
            height, width = (round(side / (recipe.request.hires or 1)) for side in read_size(path))
            image = {**recipe.pictures["image"], "soft_edge": edge_by_canvas((height, width))}
            return replace(recipe, pictures={**recipe.pictures, "image": image})
        return recipe
    except (InputError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            "the settings in {path} are damaged ({error}); give the picture as hydit wrote it", path=path, error=error
        ) from error
