"""The Generate tab: the form, and the pictures that come of it."""

from collections.abc import AsyncIterator

import gradio as gr

from hydit.server.queue import Ticket
from hydit.server.service import GenerationService, SavedPicture
from hydit.web.form import Form, Values
from hydit.web.restore import Restorer
from hydit.web.status import QUIETLY, Status, Updates, caption
from hydit.web.strings import Translator


class GenerateTab:
    def __init__(self, service: GenerationService, say: Translator) -> None:
        self._service = service
        self._say = say
        # Three parts, which the style sheet puts in two columns, or on a phone with the pictures in the middle.
        with gr.Column(elem_id="desk"):
            with gr.Column(elem_id="asking"):
                form = Form(service, say)
                with gr.Row():
                    start = gr.Button(say("generate"), variant="primary", scale=3, min_width=120, elem_id="generate")
                    stop = gr.Button(say("stop"), min_width=80, elem_id="stop")
            with gr.Column(elem_id="answer"):
                self._status = Status(service.queue, say, "status")
                self._gallery = gr.Gallery(
                    label=say("results"),
                    preview=True,
                    format="png",
                    object_fit="contain",
                    buttons=["download", "fullscreen"],
                    interactive=False,
                    elem_id="gallery",
                )
                dropped = gr.File(label=say("restore"), height=170, elem_id="restore")
            with gr.Column(elem_id="settings"):
                examples = [[prompt] for prompt in service.files.defaults.prompts[:6]]
                gr.Examples(examples, form.prompt, label=say("examples"), api_visibility="private")
                form.lay_out_settings()

        self.form = form
        self._seeds = gr.State([])
        self._chosen = gr.State(0)
        self.restore = Restorer(service, form, self._status, say)
        outputs = {self._status.html, self._gallery, self._seeds, self._chosen}
        gr.on([start.click, form.prompt.submit], self._generate, form.controls(), outputs, **QUIETLY)
        stop.click(self._status.stop, **QUIETLY)
        self._gallery.select(self._choose, outputs=self._chosen, **QUIETLY)
        form.reuse.click(self._reuse, [self._seeds, self._chosen], form.seed, **QUIETLY)
        dropped.upload(
            lambda path: {**self.restore(path), dropped: None}, dropped, {*self.restore.outputs, dropped}, **QUIETLY
        )

    async def _generate(self, values: Values, visitor: gr.Request) -> AsyncIterator[Updates]:
        def submit() -> Ticket:
            return self._service.submit(self.form.to_request(values), preview=True)

        async for updates in self._status.follow(visitor, submit, self._show, self._preview):
            yield updates

    def _preview(self, ticket: Ticket) -> Updates:
        image = ticket.preview
        if image is None:
            return {}
        ticket.preview = None  # Each is sent once.
        return {self._gallery: gr.update(value=[(image, self._say("preview"))], selected_index=0)}

    def _show(self, made: list[SavedPicture]) -> Updates:
        pictures = [(str(one.path), caption(one.settings, self._say)) for one in made]
        seeds = [one.settings["request"]["seed"] for one in made]
        return {self._gallery: gr.update(value=pictures, selected_index=0), self._seeds: seeds, self._chosen: 0}

    @staticmethod
    def _choose(event: gr.SelectData) -> int:
        return event.index

    @staticmethod
    def _reuse(seeds: list[int], chosen: int) -> int:
        return seeds[chosen % len(seeds)] if seeds else gr.skip()
