"""From a PNG's settings back to the form's values."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from hydit.errors import InputError, require_choice, require_range
from hydit.model.precision import resolve_precision
from hydit.pictures.png import read_settings
from hydit.request.lora import Lora
from hydit.request.presets import PRESETS
from hydit.request.request import Request
from hydit.request.table import FITS, Control, Reference
from hydit.server.service import GenerationService
from hydit.web.form import LORA_ROWS, Form
from hydit.web.status import Status
from hydit.web.strings import Translator


class Restorer:
    def __init__(self, service: GenerationService, form: Form, status: Status, say: Translator) -> None:
        self._service = service
        self._form = form
        self._status = status
        self._say = say
        pictures = {form.control, form.image, form.canvas, form.reference}
        self.outputs = form.controls() - pictures | {status.html}

    def __call__(self, path: str | Path) -> dict[Any, Any]:
        try:
            settings = read_settings(path)
            # A record holds no pictures, and one that named a file must not have it opened.
            request = Request(**settings["request"] | {"image": None, "mask": None})
            lacking: list[str] = []
            values = self._request(request, settings["preset"])
            values |= self._models(settings, request, lacking)
            values |= self._pictures(settings["pictures_used"], lacking)
        except (InputError, KeyError, TypeError, AttributeError):  # Anyone can write anything into a PNG.
            return self._status.fault(self._say("not_ours"))
        notes = [self._say("not_restored", what=", ".join(lacking))] if lacking else []
        return values | self._status.note(self._say("restored"), *notes)

    def _request(self, request: Request, preset_name: str) -> dict[Any, Any]:
        form = self._form
        preset = PRESETS[preset_name]
        job = request.resolve(self._service.files.defaults, preset)
        same = ("prompt", "negative", "sampler", "seed", "images", "steps")
        return {getattr(form, name): getattr(job, name) for name in same} | {
            form.guidance: _widened(form.guidance, job.guidance),
            form.height: job.size[0],
            form.width: job.size[1],
            form.size: form.size_name(*job.size),
            form.preset: preset_name,
            form.cache_interval: 0 if job.cache_interval == preset.cache_interval else job.cache_interval,
            form.evaluations: job.evaluations or 0,
            form.own_interval: job.guidance_interval != preset.guidance_interval,
            form.low: job.guidance_interval[0],
            form.high: job.guidance_interval[1],
        }

    def _models(self, settings: dict[str, Any], request: Request, lacking: list[str]) -> dict[Any, Any]:
        form = self._form
        service = self._service
        values = {}
        if settings["backend"] in service.backends:
            values[form.backend] = settings["backend"]
        else:
            lacking.append(str(settings["backend"]))
        checkpoint = service.checkpoint_of(settings["model"])
        if checkpoint:
            values[form.checkpoint] = checkpoint
        else:
            lacking.append(str(settings["model"]))
        here = resolve_precision(replace(service.settings, preset=settings["preset"]), service.pipeline.device)
        if settings["precision"] != here:
            lacking.append(str(settings["precision"]))
        loras: list[tuple[str, float]] = []
        known = service.loras()
        for name, strength in map(Lora.of, request.loras):
            found = name if name in known else Path(name).stem
            if len(loras) < LORA_ROWS and found in known:
                loras.append((found, strength))
            else:
                lacking.append(name)
        for (name_box, slider), (name, strength) in zip(form.loras, loras + [("", 1.0)] * LORA_ROWS, strict=False):
            values |= {name_box: name, slider: _widened(slider, strength)}
        return values

    def _pictures(self, used: dict[str, Any], lacking: list[str]) -> dict[Any, Any]:
        """How each picture was used. The pictures themselves are not in the file."""
        form = self._form
        values = {}
        if used:
            lacking.append(self._say("input_pictures"))
        image = used.get("image")
        control = used.get("control")
        reference = used.get("reference")
        if image:
            require_range("strength", image["strength"], 0.01, 1.0)
            values[form.canvas_strength if image["mask"] else form.strength] = image["strength"]
        if control:
            weight = Control("", control["type"], weight=control["weight"]).weights[0]
            values |= {form.control_type: control["type"], form.control_weight: _widened(form.control_weight, weight)}
        if reference:
            values[form.reference_scale] = _widened(form.reference_scale, Reference("", reference["scale"]).scale)
        fitted = image or control
        if fitted:
            require_choice("the fit", fitted["fit"], FITS)
            values[form.fit] = fitted["fit"]
        return values


def _widened(slider: gr.Slider, value: float) -> Any:
    """The command line allows more than a slider usually offers."""
    return gr.update(value=value, minimum=min(slider.minimum, value), maximum=max(slider.maximum, value))
