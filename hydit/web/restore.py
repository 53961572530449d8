"""From a PNG's settings back to the form's values."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from hydit.devices import resolve_precision
from hydit.errors import InputError, require_choice, require_range
from hydit.inputs import FITS, Control, Lora, Reference
from hydit.pictures import read_settings
from hydit.presets import PRESETS
from hydit.request import Request
from hydit.web.form import LORA_ROWS, Form
from hydit.web.status import Status
from hydit.web.strings import Words
from hydit.web.studio import Studio


class Restorer:
    def __init__(self, studio: Studio, form: Form, status: Status, say: Words) -> None:
        self._studio, self._form, self._status, self._say = studio, form, status, say
        pictures = {form.control, form.image, form.canvas, form.reference}
        self.outputs = form.controls() - pictures | {status.html}

    def __call__(self, path: str | Path) -> dict[Any, Any]:
        try:
            settings = read_settings(path)
            # A record holds no pictures, and one that named a file must not have it opened.
            request, lacking = Request(**settings["request"] | {"image": None, "mask": None}), list[str]()
            values = self._request(request, settings["preset"])
            values |= self._models(settings, request, lacking) | self._pictures(settings["pictures_used"], lacking)
        except (InputError, KeyError, TypeError, AttributeError):  # Anyone can write anything into a PNG.
            return self._status.fault(self._say("not_ours"))
        notes = [self._say("not_restored", what=", ".join(lacking))] if lacking else []
        return values | self._status.note(self._say("restored"), *notes)

    def _request(self, request: Request, preset_name: str) -> dict[Any, Any]:
        form, preset = self._form, PRESETS[preset_name]
        job = request.resolve(self._studio.files.defaults, preset)
        same = ("prompt", "negative", "sampler", "seed", "images", "steps")
        return {getattr(form, name): getattr(job, name) for name in same} | {
            form.guidance: _widened(form.guidance, job.guidance),
            form.height: job.size[0],
            form.width: job.size[1],
            form.size: form.size_name(*job.size),
            form.preset: preset_name,
            form.cache_interval: 0 if job.cache_interval == preset.cache_interval else job.cache_interval,
            form.own_interval: job.guidance_interval != preset.guidance_interval,
            form.low: job.guidance_interval[0],
            form.high: job.guidance_interval[1],
        }

    def _models(self, settings: dict[str, Any], request: Request, lacking: list[str]) -> dict[Any, Any]:
        form, studio, values = self._form, self._studio, {}
        if settings["backend"] in studio.backends:
            values[form.backend] = settings["backend"]
        else:
            lacking.append(str(settings["backend"]))
        if checkpoint := studio.checkpoint_of(settings["model"]):
            values[form.checkpoint] = checkpoint
        else:
            lacking.append(str(settings["model"]))
        here = resolve_precision(replace(studio.settings, preset=settings["preset"]), studio.pipeline.device)
        lacking += [str(settings["precision"])] * (settings["precision"] != here)
        loras, known = list[tuple[str, float]](), studio.loras()
        for name, strength in map(Lora.of, request.loras):
            if len(loras) < LORA_ROWS and (found := name if name in known else Path(name).stem) in known:
                loras.append((found, strength))
            else:
                lacking.append(name)
        for (name_box, slider), (name, strength) in zip(form.loras, loras + [("", 1.0)] * LORA_ROWS, strict=False):
            values |= {name_box: name, slider: _widened(slider, strength)}
        return values

    def _pictures(self, used: dict[str, Any], lacking: list[str]) -> dict[Any, Any]:
        """How each picture was used. The pictures themselves are not in the file."""
        form, values = self._form, {}
        lacking += [self._say("input_pictures")] * bool(used)
        if image := used.get("image"):
            require_range("strength", image["strength"], 0.01, 1.0)
            values[form.canvas_strength if image["mask"] else form.strength] = image["strength"]
        if control := used.get("control"):
            weight = Control("", control["type"], weight=control["weight"]).weights[0]
            values |= {form.control_type: control["type"], form.control_weight: _widened(form.control_weight, weight)}
        if reference := used.get("reference"):
            values[form.reference_scale] = _widened(form.reference_scale, Reference("", reference["scale"]).scale)
        if fitted := image or control:
            require_choice("the fit", fitted["fit"], FITS)
            values[form.fit] = fitted["fit"]
        return values


def _widened(slider: gr.Slider, value: float) -> Any:
    """The command line allows more than a slider usually offers."""
    return gr.update(value=value, minimum=min(slider.minimum, value), maximum=max(slider.maximum, value))
