"""From a picture's recipe back to the form's values."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from hydit.catalog import family_named
from hydit.errors import InputError
from hydit.messages import joined
from hydit.models.identity import loras_among
from hydit.models.locate import ModelFiles
from hydit.models.loras import sole_name
from hydit.pictures.png import has_record
from hydit.request.foreign import ForeignRecipe, read_foreign
from hydit.request.kinds import MAX_EDITED, Lora
from hydit.request.recipe import Difference, Recipe, format_of, read_recipe
from hydit.request.request import Request
from hydit.request.settings import ALL_TIMESTEPS, find_preset, preset_names
from hydit.request.table import edit_names
from hydit.server.service import GenerationService
from hydit.web.controls import Updates, Values, widened
from hydit.web.form import LORA_ROWS, PICTURE_SIZE, Form
from hydit.web.picture_inputs import decoding
from hydit.web.status import Status
from hydit.web.translator import Translator


class Restorer:
    """Every control that changes the picture is set, and whatever none can hold is named."""

    def __init__(self, service: GenerationService, form: Form, status: Status, say: Translator) -> None:
        self._service = service
        self._form = form
        self._status = status
        self._say = say

    def __call__(self, path: Path, values: Values) -> Updates:
        """`values` are the form's at present."""
        say = self._say
        try:
            foreign = read_foreign(path)
            if not (foreign or has_record(path)):
                return self._status.fault(
                    say("This file holds no settings that hydit can read. Editors and chat apps often remove them.")
                )
            updates, lacking = self._foreign(foreign, values) if foreign else self._own(read_recipe(path), values)
        except InputError as error:
            return self._status.fault(say("That did not work: {cause}", cause=error))
        if not lacking:
            return updates | self._status.note(say("Settings restored."))
        named = say("Not available here, so the picture will differ: {what}", what=joined("; ", lacking))
        return updates | self._status.note(say("Some settings restored."), named)

    def _own(self, recipe: Recipe, values: Values) -> tuple[Updates, list[str]]:
        form = self._form
        lacking = self._missing_pictures(recipe, values)
        preset = recipe.preset if recipe.preset in preset_names() else "exact"
        features = family_named(recipe.family).features
        short_cuts = recipe.short_cuts(find_preset(preset, features.presets), "cache_interval" in features.fields)
        updates = self._models(recipe, preset, lacking)
        files = self._service.checkpoints.files(updates[form.checkpoint])
        updates |= self._request(recipe.request, short_cuts, files)
        lacking += recipe.irreproducible
        updates[form.preset] = gr.update(value=preset, choices=self._say.choices(preset_names()))
        if not recipe.size_asked:
            updates[form.size]["value"] = PICTURE_SIZE
        found = loras_among(recipe, self._service.lora_files)
        names = [self._service.loras.name_of(file) if file else None for _, file, _ in found]
        updates |= self._loras(recipe.request, names, lacking) | self._pictures(recipe, lacking)
        changed = [Difference("lora", lora.name) for lora, _, is_same in found if not is_same]
        lacking += [difference for difference in changed if difference not in lacking]
        return updates, [difference.message for difference in lacking]

    def _foreign(self, recipe: ForeignRecipe, values: Values) -> tuple[Updates, list[str]]:
        """Another program's picture is drawn with its own model if that is here, and else with the chosen one."""
        service = self._service
        form = self._form
        inputs = form.pictures
        checkpoint = service.checkpoints.name_of_file(recipe.model) or values[form.checkpoint]
        files = service.checkpoints.files(checkpoint)
        recipe = recipe.on_model(files.name, files.features, partial(sole_name, service.loras))
        lacking: list[Difference] = []
        names = [Lora.of(lora).name for lora in recipe.request.loras]
        updates = self._request(recipe.request, {}, files) | self._loras(recipe.request, names, lacking)
        updates |= {form.checkpoint: checkpoint, form.last_checkpoint: checkpoint}
        updates |= {box.html: "" for box in inputs.boxes.values()}
        return updates, [*recipe.unfollowed, *(difference.message for difference in lacking)]

    def _request(self, request: Request, short_cuts: Mapping[str, Any], files: ModelFiles) -> Updates:
        form = self._form
        job = replace(request, hires=None).resolve(files.defaults)
        low, high = short_cuts.get("guidance_interval", ALL_TIMESTEPS)
        same = ("prompt", "negative", "sampler", "seed", "images", "steps", "background", "spacing")
        return {getattr(form, name): getattr(job, name) for name in same} | {
            form.spent_prompt: job.prompt,
            form.enhance: False,  # The prompt is already the rewritten one.
            form.guidance: widened(form.guidance, job.guidance),
            form.shift: widened(form.shift, job.shift or 0),
            **form.size_updates(job.size, files.offered_defaults),
            form.cache_interval: short_cuts.get("cache_interval") or 0,
            form.evaluations: short_cuts.get("evaluations") or 0,
            form.own_interval: "guidance_interval" in short_cuts,
            form.low: low,
            form.high: high,
            form.pictures.hires: widened(form.pictures.hires, request.hires or 1),
            form.pictures.hires_strength: request.hires_strength,
        }

    def _missing_pictures(self, recipe: Recipe, values: Values) -> list[Difference]:
        """Return the input pictures of the recipe that the form does not hold, pixel for pixel."""
        inputs = self._form.pictures
        wanted = recipe.missing_pictures(recipe.request)
        held: dict[str, str] = {}
        with suppress(InputError), decoding:
            kept = inputs.pictures_of({**values, **self._emptied_boxes(recipe)})
            size = recipe.request.size if recipe.size_asked else None
            if "mask" in kept:
                kept["only_masked"] = bool(recipe.pictures["image"]["only_masked"])
            held = Request("", size=size, hires=recipe.request.hires, **kept).opened().picture_digests()

        def is_held(what: str) -> bool:
            names = edit_names(MAX_EDITED) if what == "edit" else [what]
            return names[0] in held and all(held.get(name) == recipe.setup.identity.get(name) for name in names)

        return [difference for difference in wanted if not is_held(difference.what)]

    def _emptied_boxes(self, recipe: Recipe) -> Updates:
        """Input pictures of a kind that the picture did not use are removed. The others may be its own, and stay."""
        used = (recipe.pictures.keys() - {"image"}) | {_starting_box(recipe)}
        return {box.html: "" for field, box in self._form.pictures.boxes.items() if field not in used}

    def _models(self, recipe: Recipe, preset: str, lacking: list[Difference]) -> Updates:
        form = self._form
        service = self._service
        checkpoint = service.checkpoints.name_of(recipe.setup.model) or service.files.name
        backend = recipe.setup.backend if recipe.setup.backend in service.backends else service.info.backend
        files = service.checkpoints.files(checkpoint)
        lacking += recipe.differences(service.info.setup(files, backend, preset, format_of(recipe.setup.identity)))
        if tuple(recipe.request.size_cond) != Request.size_cond and files.read_checkpoint().arch.style:
            lacking.append(Difference("size_cond"))
        return {form.backend: backend, form.checkpoint: checkpoint, form.last_checkpoint: checkpoint}

    def _loras(self, request: Request, names: Sequence[str | None], lacking: list[Difference]) -> Updates:
        """`names` are those by which the page offers the request's LoRAs."""
        standing = {Lora(Path(name).name, strength) for name, strength in self._service.standing_loras}
        recorded = list(map(Lora.of, request.loras))
        rows: list[tuple[str, float]] = []
        for (name, strength), found in zip(recorded, names, strict=True):
            if found and len(rows) < LORA_ROWS:
                rows.append((found, strength))
            elif (name, strength) not in standing:
                lacking.append(Difference("lora", name))
        extra = {lora.name for lora in standing} - {lora.name for lora in recorded}
        lacking += [Difference("no_lora", name) for name in sorted(extra)]
        values: Updates = {}
        for (box, slider), (name, strength) in zip(self._form.loras, rows + [("", 1.0)] * LORA_ROWS, strict=False):
            values |= {box: name, slider: widened(slider, strength)}
        return values

    def _pictures(self, recipe: Recipe, lacking: list[Difference]) -> Updates:
        inputs = self._form.pictures
        used = recipe.pictures
        values = self._emptied_boxes(recipe)
        image = used.get("image", {})
        strengths = {"image": inputs.strength, "mask": inputs.mask_strength, "outpaint": inputs.outpaint_strength}
        if image.get("strength"):
            values[strengths[str(_starting_box(recipe))]] = image["strength"]
        for side, pixels in zip(inputs.margins, image.get("outpaint") or (), strict=False):
            values[side] = widened(side, pixels)
        values[inputs.only_masked] = bool(image.get("only_masked"))
        if image.get("soft_edge") is not None:
            lacking.append(Difference("soft_edge"))
        if "control" in used:
            control = used["control"]
            values[inputs.control_type] = control["type"]
            values[inputs.control_weight] = widened(inputs.control_weight, control["weight"][0])
            if len(set(control["weight"])) > 1 or control["edges"] != "auto":
                lacking.append(Difference("control_details"))
        if "reference" in used:
            values[inputs.reference_scale] = widened(inputs.reference_scale, used["reference"]["scale"])
        fitted = image or used.get("control")
        return values | ({inputs.fit: fitted["fit"]} if fitted else {})


def _starting_box(recipe: Recipe) -> str | None:
    """Return which of the form's boxes holds the picture that the recipe starts from."""
    image = recipe.pictures.get("image")
    if image is None:
        return None
    if image["outpaint"]:
        return "outpaint"
    if recipe.had_mask:
        return "mask"
    return "image" if image["strength"] else "hires"
