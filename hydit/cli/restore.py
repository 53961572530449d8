"""`--from PICTURE`: its settings stand in for the flags that were not given."""

import argparse
import logging
from contextlib import suppress
from pathlib import Path

from hydit.cli import options as shared
from hydit.errors import InputError
from hydit.host.home import home
from hydit.request.fields import BY_COLUMN
from hydit.request.lora import Lora
from hydit.request.presets import ShortCuts, find_preset, preset_names
from hydit.request.recipe import Difference, Recipe
from hydit.weights.locate import DEMO_ROOT, ModelFiles, locate

log = logging.getLogger(__name__)

_PICTURE_OPTIONS = {"image": "image", "control": "condition_image_path", "reference": "ref_image_path"}


def fill_request(options: argparse.Namespace, recipe: Recipe) -> None:
    values = {name: value for name, value in vars(recipe.request).items() if name not in ShortCuts._fields}
    if not shared.is_stated(options.preset):
        if recipe.preset in preset_names():
            options.preset = shared.Unstated(recipe.preset)
        values |= recipe.short_cuts(find_preset(options.preset))
    if options.height or options.width:
        del values["size"]
    for column, field in BY_COLUMN.items():
        if field.is_about_a_picture:
            value = _picture_argument(options, recipe, field.group, field.name)
        else:
            value = values.get(field.name)
        if getattr(options, column) is None:
            setattr(options, column, value)


def _picture_argument(options: argparse.Namespace, recipe: Recipe, group: str | None, name: str) -> object:
    """How an input picture was used, if the user has given that picture again."""
    for picture in [group] if group else ["image", "control"]:
        if getattr(options, _PICTURE_OPTIONS[picture]) and name in recipe.pictures.get(picture, {}):
            value = recipe.pictures[picture][name]
            return ",".join(map(str, value)) if name == "weight" else value
    return None


def fill_setup(options: argparse.Namespace, recipe: Recipe) -> set[str]:
    """For a run in this process. Returns the kinds of `Difference` that the user's own flags ask for."""
    from hydit.backends.choose import runnable_modes
    from hydit.host.devices import resolve_device
    from hydit.model.precision import resolve_precision

    chosen = {
        "model": shared.names_a_model(options) or options.load_key,
        "backend": options.infer_mode,
        "precision": options.precision or options.preset,
        "schedule": any(getattr(options, name) for name in shared.SCHEDULE_OPTIONS.values()),
        "tiling": options.low_vram is not None,
    }
    stated = {what for what, value in chosen.items() if shared.is_stated(value)}
    then = recipe.setup
    device = resolve_device(options.device)
    files = None if "model" in stated else _model_on_disk(then.model)
    if files:
        options.model_root = files.root
        options.dit_weight = None if files.own_dit else files.dit
    is_alike = recipe.made_on_gpu == (device.type == "cuda")  # The other's choices would be very slow here.
    if "backend" not in stated and is_alike and then.backend in runnable_modes(device):
        options.infer_mode = then.backend
    if "precision" not in stated and is_alike:
        with suppress(InputError):
            options.precision = resolve_precision(shared.make_settings(options, precision=then.precision), device)
    if "tiling" not in stated and then.low_vram:
        options.low_vram = True
    if "model" not in stated or _is_named(options, then.model):  # Another model has a schedule of its own.
        for field, name in shared.SCHEDULE_OPTIONS.items():
            if getattr(options, name) is None:
                setattr(options, name, then.schedule[field])
    else:
        stated.add("schedule")
    return stated


def _is_named(options: argparse.Namespace, model: str) -> bool:
    with suppress(InputError):
        return shared.model_files(options, fetch=False).name == model
    return False


def _model_on_disk(model: str) -> ModelFiles | None:
    """A picture never makes hydit download a model."""
    from hydit.weights.checkpoint_index import CheckpointIndex

    for root in (home(), DEMO_ROOT):
        with suppress(InputError):
            index = CheckpointIndex(locate(root, fetch=False))
            name = index.name_of(model)
            if name:
                return index.files(name)
    return None


def findable_loras(recipe: Recipe, model_root: Path) -> tuple[list[Lora], list[Difference]]:
    """Those that lie in the current folder or in t2i/lora, and the others."""
    from hydit.weights.adapter_index import AdapterIndex

    index = AdapterIndex(model_root)
    found = []
    lacking = []
    for name, strength in map(Lora.of, recipe.request.loras):
        here = name if Path(name).exists() else index.lora_named(name)
        if here:
            found.append(Lora(here, strength))
        else:
            lacking.append(Difference("lora", name))
    return found, lacking


def warn_of(differences: list[Difference]) -> None:
    if differences:
        log.warning("Not restored, so the picture will differ: %s.", "; ".join(map(str, differences)))
