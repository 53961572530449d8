"""The controls that describe a picture, and the request that their values make."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from hydit.errors import InputError
from hydit.host.home import home
from hydit.request.lora import Lora
from hydit.request.presets import ALL_TIMESTEPS, PRESETS
from hydit.request.request import Request
from hydit.request.sizes import MAX_IMAGES, MAX_SIDE, MIN_SIDE, PIXELS_PER_TOKEN
from hydit.request.table import (
    CONTROL_TYPES,
    FITS,
    MAX_CACHE_INTERVAL,
    MAX_STEPS,
    SAMPLERS,
    USUAL_STRENGTH,
    Control,
    Reference,
)
from hydit.server.service import GenerationRequest, GenerationService
from hydit.web.status import QUIETLY
from hydit.web.strings import Translator
from hydit.weights.catalogue import LORAS

LORA_ROWS = 4
FREE_SIZE = "free_size"
PICTURE_SIZE = "picture_size"
Values = Mapping[Any, Any]
"""For each of Gradio's components, its value."""


def _slider(label: str, low: float, high: float, value: float, step: float) -> gr.Slider:
    return gr.Slider(low, high, value, step=step, label=label, min_width=170, buttons=[])


def _choice(label: str, choices: Any, value: str) -> gr.Dropdown:
    return gr.Dropdown(list(choices), value=value, label=label, min_width=140, filterable=False)


def _upload(label: str, name: str) -> gr.Image:
    """The file as it came, so that the page reads pictures as the command line does."""
    sources = ["upload", "clipboard"]
    return gr.Image(label=label, type="filepath", image_mode=None, sources=sources, height=220, elem_id=name)


class Form:
    def __init__(self, service: GenerationService, say: Translator) -> None:
        self._service = service
        self._say = say
        self._defaults = service.files.defaults
        self.prompt = gr.Textbox(label=say("prompt"), placeholder=say("prompt_hint"), lines=2, elem_id="prompt")

    def lay_out_settings(self) -> None:
        say = self._say
        defaults = self._defaults
        self.negative = gr.Textbox(defaults.negative, label=say("negative"))
        self._lay_out_size()
        with gr.Row():
            self.steps = _slider(say("steps"), 1, MAX_STEPS, defaults.steps, 1)
            self.guidance = _slider(say("guidance"), 0, 30, defaults.guidance, 0.1)
        with gr.Row():
            self.sampler = _choice(say("sampler"), SAMPLERS, defaults.sampler)
            self.preset = _choice(say("preset"), say.choices(PRESETS), self._service.settings.preset)
            self.backend = _choice(say("backend"), self._service.backends, self._service.backend)
        with gr.Row(elem_id="seeds"):
            self.seed = gr.Number(-1, label=say("seed"), precision=0, min_width=150, scale=3)
            random = gr.Button(say("random_seed"), size="md", min_width=70)
            self.reuse = gr.Button(say("reuse_seed"), size="md", min_width=70)
        random.click(lambda: -1, outputs=self.seed, **QUIETLY)
        self._lay_out_models()
        self._lay_out_pictures()
        with gr.Accordion(say("short_cuts"), open=False):
            self.cache_interval = _slider(say("cache_interval"), 0, MAX_CACHE_INTERVAL, 0, 1)
            self.evaluations = _slider(say("evaluations"), 0, MAX_STEPS, 0, 1)
            self.own_interval = gr.Checkbox(label=say("own_interval"))
            self.low = _slider(say("low"), *ALL_TIMESTEPS, ALL_TIMESTEPS[0], 1)
            self.high = _slider(say("high"), *ALL_TIMESTEPS, ALL_TIMESTEPS[1], 1)

    def _lay_out_size(self) -> None:
        say = self._say
        height, width = self._defaults.sizes[0]
        trained = {f"{size[0]} x {size[1]}": size for size in self._defaults.sizes}
        with gr.Row():
            choices = [*((name, name) for name in trained), *say.choices((FREE_SIZE, PICTURE_SIZE))]
            self.size = _choice(say("size"), choices, self.size_name(height, width))
            self.images = _slider(say("images"), 1, MAX_IMAGES, 1, 1)
        with gr.Row():
            self.height = _slider(say("height"), MIN_SIDE, MAX_SIDE, height, PIXELS_PER_TOKEN)
            self.width = _slider(say("width"), MIN_SIDE, MAX_SIDE, width, PIXELS_PER_TOKEN)
        sides = [self.height, self.width]
        self.size.input(lambda name: trained.get(name, gr.skip()), self.size, sides, **QUIETLY)
        typed = [side.input for side in sides]
        gr.on(typed, self.size_name, sides, self.size, preprocess=False, trigger_mode="always_last", **QUIETLY)

    def size_name(self, height: int, width: int) -> str:
        return f"{height} x {width}" if (height, width) in self._defaults.sizes else FREE_SIZE

    def _lay_out_models(self) -> None:
        say = self._say
        with gr.Accordion(say("checkpoint"), open=False):
            self.checkpoint = _choice(say("checkpoint"), self._service.checkpoints(), self._service.files.name)
        self.checkpoint.input(self._model_defaults, self.checkpoint, [self.steps, self.guidance], **QUIETLY)
        self.loras: list[tuple[gr.Dropdown, gr.Slider]] = []
        with gr.Accordion(say("loras"), open=False):
            gr.Markdown(say("lora_hint", folder=f"`{home().name}/{LORAS}`"))
            for number in range(1, LORA_ROWS + 1):
                with gr.Row():
                    name = _choice(say("lora", number=number), self._lora_choices(), "")
                    self.loras.append((name, _slider(say("strength"), -2, 2, 1, 0.05)))

    def _lora_choices(self) -> list[tuple[str, str]]:
        return [(self._say("none"), ""), *((name, name) for name in self._service.loras())]

    def _model_defaults(self, checkpoint: str) -> tuple[int, float]:
        try:
            defaults = self._service.model(checkpoint).defaults
        except InputError:
            return gr.skip()  # Generating says what is wrong with it.
        return defaults.steps, defaults.guidance

    def refreshed_choices(self) -> Values:
        """Files that were added since the server started appear when the page is loaded again."""
        updates = {name: gr.update(choices=self._lora_choices()) for name, _ in self.loras}
        return updates | {self.checkpoint: gr.update(choices=self._service.checkpoints())}

    def _lay_out_pictures(self) -> None:
        say = self._say
        with gr.Accordion(say("controlnet"), open=False):
            self.control = _upload(say("control_image"), "control")
            with gr.Row():
                self.control_type = _choice(say("control_type"), say.choices(CONTROL_TYPES), CONTROL_TYPES[0])
                self.control_weight = _slider(say("strength"), 0, 2, 1, 0.05)
        with gr.Accordion(say("image_to_image"), open=False):
            self.image = _upload(say("image"), "image")
            self.strength = _slider(say("strength"), 0.01, 1, USUAL_STRENGTH, 0.01)
            self.fit = _choice(say("fit"), say.choices(FITS), "crop")
        with gr.Accordion(say("inpainting"), open=False):
            self.canvas = gr.ImageEditor(
                label=say("canvas"),
                type="pil",
                format="png",
                brush=gr.Brush(colors=["#ff4fd8"], color_mode="fixed"),
                sources=["upload", "clipboard"],
                transforms=[],
                layers=False,
                elem_id="canvas",
            )
            self.canvas_strength = _slider(say("strength"), 0.01, 1, 1, 0.01)
        with gr.Accordion(say("reference"), open=False):
            gr.Markdown(say("reference_hint"))
            self.reference = _upload(say("reference"), "reference")
            self.reference_scale = _slider(say("strength"), 0, 2, 1, 0.05)
        uploads = [self.control.upload, self.image.upload, self.canvas.upload]
        gr.on(uploads, lambda: PICTURE_SIZE, outputs=self.size, **QUIETLY)

    def controls(self) -> set[Any]:
        found = {value for value in vars(self).values() if isinstance(value, gr.components.Component)}
        found.discard(self.reuse)
        for row in self.loras:
            found.update(row)
        return found

    def to_request(self, values: Values) -> GenerationRequest:
        control = values[self.control]
        reference = values[self.reference]
        start = self._start(values)
        follows_picture = values[self.size] == PICTURE_SIZE and (control or start)
        request = Request(
            values[self.prompt] or "",
            negative=values[self.negative] or "",
            size=None if follows_picture else (values[self.height], values[self.width]),
            seed=-1 if values[self.seed] is None else values[self.seed],
            cache_interval=values[self.cache_interval] or None,
            evaluations=values[self.evaluations] or None,
            guidance_interval=(values[self.low], values[self.high]) if values[self.own_interval] else None,
            loras=[Lora(values[name], values[strength]) for name, strength in self.loras if values[name]],
            control=control and Control(control, values[self.control_type], weight=values[self.control_weight]),
            reference=reference and Reference(reference, values[self.reference_scale]),
            steps=values[self.steps],
            guidance=values[self.guidance],
            sampler=values[self.sampler],
            images=values[self.images],
            fit=values[self.fit],
            **start,
        )
        return GenerationRequest(request, values[self.backend], values[self.preset], values[self.checkpoint])

    def _start(self, values: Values) -> dict[str, Any]:
        image = values[self.image]
        canvas = values[self.canvas] or {}
        if not canvas.get("background"):
            return {"image": image, "strength": values[self.strength]} if image else {}
        if image:
            raise InputError(self._say("two_starts"))
        mask = canvas["layers"][0].getchannel("A") if canvas["layers"] else None
        if mask is None or not mask.getbbox():
            raise InputError(self._say("nothing_painted"))
        return {"image": canvas["background"], "mask": mask, "strength": values[self.canvas_strength]}
