"""`--from PICTURE`: its settings and its files stand in for the flags that were not given.

With one of hydit's, whatever would make another picture stops the command, unless a flag of the user's asks for it.
"""

import argparse
import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydit.catalog import family_named
from hydit.cli import options as shared
from hydit.errors import InputError
from hydit.host.file_index import places_of
from hydit.models.folders import DITS, checked_models_dirs, named_files
from hydit.models.locate import ModelFiles, family_of_release
from hydit.models.loras import lora_names, sole_name
from hydit.models.single_files import family_of_dit
from hydit.request.fields import BY_COLUMN, SIDES
from hydit.request.foreign import ForeignRecipe
from hydit.request.kinds import MAX_EDITED, Lora
from hydit.request.recipe import Difference, Identity, Recipe, format_of
from hydit.request.request import Request
from hydit.request.settings import EIGHT_BIT_PRECISIONS, ShortCuts, find_preset, preset_names
from hydit.request.table import Control, Reference, edit_names
from hydit.weights.download import NotDownloadedError

log = logging.getLogger(__name__)

_OPTIONS = {
    "image": "image",
    "mask": "mask",
    "edit": "edit",
    "control": "condition_image_path",
    "reference": "ref_image_path",
    "lora": "lora",
    "controlnet": "controlnet",
    "ip_adapter": "ip_adapter",
    "scales": "scales",
    "precision": "precision",
    "attention": "trt_attention",
    "refined_edit": "hires",
}
"""The option that overrides each kind of `Difference`. For the parts of the model it is `model_root`."""
_ROUNDINGS = {
    "backend": ("infer_mode",),
    "tiling": ("low_vram",),
    "pieces": (),
    "attention": ("trt_attention", "preset"),
    "older_int8": (),
}
"""The kinds that change a picture only a little, with the options that ask for that."""
_PICTURES = ("image", "mask", "control", "reference")
_SAME_SHAPE = 0.02  # The most by which two ratios of height to width may differ.


class Restorer:
    def __init__(self, options: argparse.Namespace, recipe: Recipe, swept: Collection[object]) -> None:
        """Fill in the options that describe the picture. `swept` are the columns that --sweep gives."""
        self.recipe = recipe
        self._options = options
        self._identity = recipe.setup.identity
        self._stated = {name for name, value in vars(options).items() if shared.is_stated(value)} | set(swept)
        self._names_a_root = shared.names_a_root(options)
        self._require_none(recipe.irreproducible)
        self._find_pictures()
        self._fill_request()

    def fill_setup(self) -> None:
        """Fill in the options that say what runs, for a run in this process."""
        from hydit.backends.choose import runnable_modes
        from hydit.components.precision import resolve_precision
        from hydit.host.devices import resolve_device

        options = self._options
        then = self.recipe.setup
        device = resolve_device(options.device)
        is_alike = self.recipe.made_on_gpu == (device.type == "cuda")  # The other's choices would be very slow here.
        if "infer_mode" not in self._stated and is_alike and then.backend in runnable_modes(device):
            options.infer_mode = then.backend
        if self._stated.isdisjoint(("precision", "preset")):
            if is_alike:
                with suppress(InputError):
                    settings = shared.make_settings(options, precision=then.precision)
                    options.precision = resolve_precision(settings, device, family_named(self.recipe.family).features)
            if then.precision in EIGHT_BIT_PRECISIONS and options.precision != then.precision:
                self._require_none([Difference("precision", then.precision)])
        if options.low_vram is None and then.low_vram:
            options.low_vram = True
        options.recorded_pieces = then.pieces
        if self._stated.isdisjoint(("trt_attention", "preset")):
            can_follow = device.type == "cuda" and options.infer_mode != "torch" and options.precision != "fp32"
            if then.has_int8_attention and not can_follow:
                self._require_none([Difference("attention")])
            if then.has_int8_attention or (
                options.preset == "turbo" and family_named(self.recipe.family).features.has_int8_attention
            ):
                options.trt_attention = "int8" if then.has_int8_attention else "bf16"
        self._find_model()

    def find_adapters(self, files: ModelFiles) -> None:
        """Fill in the LoRAs, the ControlNet and the IP-Adapter. The usual places are tried first."""
        from hydit.models.identity import find_loras

        if "lora" not in self._stated:
            self._options.lora, lacking = find_loras(self.recipe, files)
            self._require_none(lacking)
        parts = [part for part in ("controlnet", "ip_adapter") if part in self._identity]
        self._require_none(Difference(part) for part in parts if not self._find_network(part, files))

    def require_same_pictures(self, request: Request) -> None:
        """`request` has its pictures read."""
        given = request.picture_digests()
        changed = [name for name in _PICTURES if self._identity.get(name) not in (None, given.get(name))]
        if not self._stated.isdisjoint(
            ("image", "mask", "outpaint", "image_size", "levels", "only_masked", *SIDES)
        ):  # Each decides how both are read.
            changed = [name for name in changed if name not in ("image", "mask")]
        if any(self._identity.get(name) != given.get(name) for name in edit_names(MAX_EDITED)):
            changed.append("edit")
        self._require_none(map(Difference, changed))

    def require_same_on_server(self, there: Recipe) -> None:
        """`there` is of a picture that a server has made, and that is not yet saved."""
        differences = self.recipe.differences(there.setup)
        if self._names_a_root:
            differences = [found for found in differences if found.what in ("precision", *_ROUNDINGS)]
        identity = there.setup.identity
        if format_of(identity) == format_of(self._identity):
            parts = [part for part in ("controlnet", "ip_adapter") if part in self._identity]
            differences += [Difference(part) for part in parts if identity.get(part) != self._identity[part]]
            loras = zip(map(Lora.of, self.recipe.request.loras), self._identity.get("loras", ()), strict=False)
            differences += [
                Difference("lora", lora.name) for lora, then in loras if then not in identity.get("loras", ())
            ]
        self._require_none(found for found in differences if not self._is_rounding(found))
        self.warn_of_rounding(differences)

    def warn_of_rounding(self, differences: Iterable[Difference]) -> None:
        """Name what this machine does otherwise, and no flag has asked for."""
        options = _ROUNDINGS | {"precision": ("precision", "preset")}
        rounding = filter(self._is_rounding, differences)
        unasked = [str(found) for found in rounding if self._stated.isdisjoint(options[found.what])]
        if unasked:
            log.warning("Not restored, so the picture will differ a little: %s.", "; ".join(unasked))

    def _is_rounding(self, found: Difference) -> bool:
        if found.what == "precision":
            return found.recorded not in EIGHT_BIT_PRECISIONS or "preset" in self._stated
        return found.what in _ROUNDINGS

    def _require_none(self, differences: Iterable[Difference]) -> None:
        unasked = [found for found in differences if _OPTIONS.get(found.what) not in self._stated]
        if unasked:
            options = dict.fromkeys(_OPTIONS.get(found.what, "model_root") for found in unasked)
            flags = " and ".join(f"--{option.removeprefix('trt_').replace('_', '-')}" for option in options)
            hint = ". `--lora none` draws without LoRAs" if "lora" in options else ""
            raise InputError(
                f"{self._options.source} was made with what is not here, or has changed: "
                f"{'; '.join(map(str, unasked))}. Give {flags}{hint}"
            )

    def _find_pictures(self) -> None:
        lacking = []
        for wanted in self.recipe.missing_pictures(self.recipe.request):
            option = _OPTIONS[wanted.what]
            if option in self._stated or (option == "image" and self.recipe.had_mask and "edit" in self._stated):
                continue
            is_edit = wanted.what == "edit"
            names = edit_names(self.recipe.pictures["edit"]["count"]) if is_edit else [wanted.what]
            places = [next(iter(places_of(self._identity.get(name))), None) for name in names]
            if all(places):
                setattr(self._options, option, places if is_edit else places[0])
            else:
                lacking.append(wanted)
        self._require_none(lacking)

    def _fill_request(self) -> None:
        options = self._options
        recipe = self.recipe
        values = {name: value for name, value in vars(recipe.request).items() if name not in ShortCuts._fields}
        if "preset" not in self._stated:
            if recipe.preset in preset_names():
                options.preset = shared.Unstated(recipe.preset)
            values |= recipe.short_cuts(find_preset(options.preset, family_named(recipe.family).features.presets))
        if options.height or options.width or not self._keeps_size():
            del values["size"]
        for column, field in BY_COLUMN.items():
            value = (
                self._picture_argument(field.group, field.name) if field.is_about_a_picture else values.get(field.name)
            )
            if getattr(options, column) is None:
                setattr(options, column, value)

    def _keeps_size(self) -> bool:
        """A new input picture of another shape sets the size, unless it is to be cropped or padded."""
        options = self._options
        if not self.recipe.size_asked or not self._stated.isdisjoint(("edit", "outpaint")):
            return False
        name = "image" if options.image or "image" in self._stated else "control"
        fit = options.fit or self._picture_argument(None, "fit") or "resize"
        if _OPTIONS[name] not in self._stated or fit != "resize":
            return True
        source = getattr(options, _OPTIONS[name])
        if source is None:  # A sweep gives several.
            return False
        fields: dict[str, Any] = {"image": source, "mask": options.mask}
        if name == "control":
            fields = {
                "control": Control(source, options.control_type or self._picture_argument(name, "type") or "canny")
            }
        given = Request("", size=self.recipe.request.size, **fields).opened()
        picture: Any = given.image or (given.control and given.control.image)
        assert given.size is not None
        stretch = picture.height * given.size[1] / (picture.width * given.size[0])
        return abs(stretch - 1) <= _SAME_SHAPE or given.picture_digests()[name] == self._identity.get(name)

    def _picture_argument(self, group: str | None, name: str) -> Any:
        """Return how the picture used one of its input pictures."""
        for picture in [group] if group else ["image", "control"]:
            if name in self.recipe.pictures.get(picture, {}):
                value = self.recipe.pictures[picture][name]
                return ",".join(map(str, value)) if name == "weight" else value
        return None

    def _find_model(self) -> None:
        from hydit.models.identity import find_model

        options = self._options
        then = self.recipe.setup
        uses_scales = options.precision == then.precision and "scales" in self._identity
        if uses_scales and options.scales is None:
            options.scales = next(iter(places_of(self._identity["scales"])), None)
        if not self._names_a_root:
            files, differences = find_model(self.recipe, options.scales, checked_models_dirs(options.models_dirs))
            overridden = set() if uses_scales else {"scales"}
            if not self._stated.isdisjoint(("dit_weight", "load_key")):
                overridden.add("weights")
            self._require_none(found for found in differences if found.what not in overridden)
            assert files is not None
            options.model_root = files.root
            if "dit_weight" not in self._stated:
                options.dit_weight = None if files.own_dit else files.dit
                options.dit_only = options.dit_only or files.dit_only
                options.load_key = options.load_key or files.load_key
        if not (self._names_a_root or "dit_weight" in self._stated) or self._is_named(then.model):
            options.recorded_schedule = dict(then.schedule)  # Another model has a schedule of its own.

    def _is_named(self, model: str) -> bool:
        with suppress(InputError):
            return shared.model_files(self._options, fetch=False).name == model
        return False

    def _find_network(self, part: str, files: ModelFiles) -> bool:
        """Set the option of a ControlNet or an IP-Adapter, and return whether that is settled."""
        from hydit.models.adapters import AdapterReader
        from hydit.models.identity import adapter_identity

        options = self._options
        if part in self._stated or (part == "controlnet" and "control_type" in self._stated):
            return True
        reader = AdapterReader(files, files.read_checkpoint())
        for place in (None, *places_of(self._identity[part])):
            if part == "controlnet":
                request = Request("", control=Control("", options.control_type, model=place))
            else:
                request = Request("", reference=Reference("", model=place))
            with suppress(InputError):
                found: Identity = adapter_identity(reader.find(request), format_of(self._identity))
                if found[part] == self._identity[part]:
                    setattr(options, part, place)
                    return True
        return False


def fill_from_foreign(options: argparse.Namespace, recipe: ForeignRecipe) -> None:
    """Another program's model draws another picture in any case, so what cannot be followed is only named."""
    if not options.server:  # A server refuses by name what it lacks.
        recipe = _on_this_model(options, recipe)
    for column, field in BY_COLUMN.items():
        is_stated_in_parts = field.name == "size" and any(getattr(options, side) for side in SIDES)
        if getattr(options, column) is None and not field.is_about_a_picture and not is_stated_in_parts:
            setattr(options, column, getattr(recipe.request, field.name))
    if recipe.unfollowed:
        log.warning("%s is another program's. Not followed: %s.", options.source, "; ".join(recipe.unfollowed))


def _on_this_model(options: argparse.Namespace, recipe: ForeignRecipe) -> ForeignRecipe:
    """Unless the user names a model, that is the picture's own where it is here."""
    models_dirs = checked_models_dirs(options.models_dirs)
    own = named_files(models_dirs, DITS).every_match(recipe.model)
    if not shared.names_a_model(options) and len(own) == 1 and family_of_dit(own[0]):
        options.model_root = own[0]
    try:
        files = shared.model_files(options, fetch=False)
        name, family = files.name, files.family
    except NotDownloadedError:
        root = Path(shared.model_arguments(options)["model_root"])
        family = (root.is_file() and family_of_dit(root)) or family_of_release(root.as_posix()) or family_named(None)
        files, name = None, root.name
    return recipe.on_model(name, family.features, partial(sole_name, lora_names(files, models_dirs)))
