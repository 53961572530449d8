"""The Compare tab: two backends or presets on one seed."""

import math
from collections.abc import AsyncIterator
from dataclasses import replace

import gradio as gr
from PIL import Image

from hydit.pictures.metrics import psnr
from hydit.request.presets import PRESETS
from hydit.request.request import settled_seed
from hydit.server.queue import Ticket
from hydit.server.service import GenerationService, SavedPicture
from hydit.web.form import Form, Values
from hydit.web.status import QUIETLY, Status, Updates, caption
from hydit.web.strings import Translator


class CompareTab:
    def __init__(self, service: GenerationService, say: Translator, form: Form) -> None:
        self._service = service
        self._say = say
        self._form = form
        gr.Markdown(say("compare_hint"))
        self.prompt = gr.Textbox(label=say("prompt"), placeholder=say("prompt_hint"), elem_id="compare-prompt")
        self.prompt.input(None, self.prompt, form.prompt, js="text => text", **QUIETLY)
        with gr.Row():
            self._sides = [self._side("left", "exact"), self._side("right", "turbo")]
        with gr.Row():
            start = gr.Button(say("compare"), variant="primary", scale=3, min_width=120, elem_id="compare")
            stop = gr.Button(say("stop"), min_width=80)
        self._status = Status(service.queue, say, "compare-status")
        self._slider = gr.ImageSlider(
            show_label=False, interactive=False, format="png", max_height=560, elem_id="slider"
        )
        inputs = form.controls() | {control for side in self._sides for control in side}
        start.click(self._compare, inputs, {self._status.html, self._slider}, **QUIETLY)
        stop.click(self._status.stop, **QUIETLY)

    def _side(self, side: str, preset: str) -> tuple[gr.Dropdown, gr.Dropdown]:
        say = self._say
        service = self._service
        look = {"min_width": 140, "filterable": False}
        backend = gr.Dropdown(service.backends, value=service.backend, label=f"{say(side)} · {say('backend')}", **look)
        return backend, gr.Dropdown(say.choices(PRESETS), value=preset, label=f"{say(side)} · {say('preset')}", **look)

    async def _compare(self, values: Values, visitor: gr.Request) -> AsyncIterator[Updates]:
        def submit() -> Ticket:
            order = self._form.to_request(values)
            request = replace(order.request, seed=settled_seed(order.request.seed), images=1)
            sides = []
            for backend, preset in self._sides:
                sides.append(replace(order, request=request, backend=values[backend], preset=values[preset]))
            return self._service.submit(*sides, preview=True)

        async for updates in self._status.follow(visitor, submit, self._show):
            yield updates

    def _show(self, made: list[SavedPicture]) -> Updates:
        say = self._say
        left, right = made
        decibels = psnr(Image.open(left.path), Image.open(right.path))
        lines = [f"{say('left')}: {caption(left.settings, say)}", f"{say('right')}: {caption(right.settings, say)}"]
        lines.append(say("verdict", psnr=decibels) if math.isfinite(decibels) else say("identical"))
        return self._status.note("\n".join(lines)) | {self._slider: (str(left.path), str(right.path))}
