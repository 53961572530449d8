"""The Compare tab: two backends or presets on one seed."""

import math
from dataclasses import replace
from typing import NamedTuple

import gradio as gr

from hydit.messages import Message
from hydit.pictures.metrics import psnr
from hydit.request.request import settled_seed
from hydit.request.settings import ShortCuts, preset_names
from hydit.server.queue import Ticket
from hydit.server.service import GenerationService, MadePicture
from hydit.web.controls import QUIETLY, Part, Poller, Values, choice
from hydit.web.form import Form
from hydit.web.status import Runs, Status, UploadGate, caption
from hydit.web.translator import Translator
from hydit.web.uploads import Uploads
from hydit.web.viewer import ShownPicture, as_files

SIDES = (Message("Left"), Message("Right"))


class _Comparison(NamedTuple):
    pictures: list[ShownPicture]
    decibels: float


class CompareTab:
    def __init__(
        self, service: GenerationService, say: Translator, poller: Poller, uploads: Uploads, form: Form
    ) -> None:
        self._service = service
        self._say = say
        self._poller = poller
        self._uploads = uploads
        self._form = form
        self._runs = Runs(service, say, "page")
        gr.Markdown(
            say("One seed, two ways. The other settings are the Generate tab's, without its caching and guidance.")
        )
        self.prompt = gr.Textbox(
            label=say("Prompt"),
            placeholder=say("Describe the picture, in English or Chinese"),
            elem_id="compare-prompt",
        )
        gr.on([self.prompt.blur, self.prompt.submit], None, self.prompt, form.prompt, js="text => text", **QUIETLY)
        with gr.Row():
            self._sides = [self._side(side, preset) for side, preset in zip(SIDES, ("exact", "turbo"), strict=True)]
        with gr.Row():
            start = gr.Button(say("Compare"), variant="primary", scale=3, min_width=120, elem_id="compare")
            stop = gr.Button(say("Stop"), min_width=80, elem_id="compare-stop")
        self._status = Status("compare-status")
        self._slider = gr.ImageSlider(
            show_label=False, interactive=False, format="png", max_height=560, elem_id="slider"
        )
        self.choices = [control for side in self._sides for control in side]
        self._gate = UploadGate([start.click, self.prompt.submit], self._status, say)
        failed = self._status.unanswered(say)
        inputs = {*form.controls(), *self.choices, self.prompt, self._gate.outcome}
        poller.act([self._gate.passed], self._compare, failed, inputs)
        poller.act([stop.click], lambda values: self._runs.stop(values[poller.visitor]), failed)
        poller.watch(self._parts, {self._status.html, self._slider}, {"compare-status": self._status.lost(say)})

    def _side(self, side: str, preset: str) -> tuple[gr.Dropdown, gr.Dropdown]:
        say = self._say
        service = self._service
        backend = choice(f"{say.message(side)} · {say('Backend')}", service.backends, service.info.settings.mode)
        return backend, choice(f"{say.message(side)} · {say('Speed')}", say.choices(preset_names()), preset)

    def _compare(self, values: Values) -> None:
        def submit() -> Ticket:
            self._gate.require_arrived(values)
            order = self._form.to_request({**values, self._form.prompt: values[self.prompt]})
            presets_own: dict = dict.fromkeys(ShortCuts._fields)  # The form's would override both sides' alike.
            request = replace(order.request, seed=settled_seed(order.request.seed), images=1, **presets_own)
            sides = []
            for backend, preset in self._sides:
                sides.append(replace(order, request=request, backend=values[backend], preset=values[preset]))
            return self._service.submit(*sides, preview=True, finish=self._measure)

        self._runs.start(values[self._poller.visitor], submit)

    def _measure(self, made: list[MadePicture]) -> _Comparison:
        left, right = made
        return _Comparison(as_files(made, self._uploads), psnr(left.picture.image, right.picture.image))

    def _parts(self, values: Values) -> list[Part]:
        run = self._runs.of(values[self._poller.visitor])
        if run is None:
            return []
        is_open = run.is_open
        side = self._say.message(SIDES[run.ticket.turn]) if run.ticket else ""
        line = self._runs.status(run, f"{side} · ", self._verdict)
        # Only beside the line that says what they are.
        shown = run.result.pictures if run.last_success is run else []
        files = tuple(str(one.path) for one in shown) if shown and all(one.is_there for one in shown) else None
        return [
            Part("compare-status", (run.id, line), lambda: {self._status.html: line}, is_open),
            Part("slider", (run.id, files), lambda: {self._slider: files}),
        ]

    def _verdict(self, comparison: _Comparison) -> str:
        say = self._say
        pairs = zip(SIDES, comparison.pictures, strict=True)
        lines = [f"{say.message(side)}: {caption(picture.settings, say)}" for side, picture in pairs]
        decibels = comparison.decibels
        lines.append(
            say("PSNR {psnr:.1f} dB. Higher is closer: above 35, the two are hard to tell apart.", psnr=decibels)
            if math.isfinite(decibels)
            else f"{say('The pictures are identical.')} {self._why_identical(*comparison.pictures)}"
        )
        return "\n".join(lines)

    def _why_identical(self, left: ShownPicture, right: ShownPicture) -> str:
        say = self._say

        def differ_in(*names: str) -> bool:
            return any(left.settings.get(name) != right.settings.get(name) for name in names)

        if differ_in("backend", "precision", "attention", "request"):
            return say("The two sides worked differently, but by too little to change a pixel.")
        if not differ_in("preset"):
            return say("Both sides ran the same backend at the same speed.")
        return say(
            "With this model and these settings, on this machine, {left} and {right} do the same work.",
            left=say.choice(left.settings["preset"]),
            right=say.choice(right.settings["preset"]),
        )
