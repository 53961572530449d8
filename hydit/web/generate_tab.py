"""The Generate tab: the form, and the pictures that come of it."""

from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from hydit.errors import InputError
from hydit.models.locate import ModelFiles
from hydit.request.recipe import read_recipe
from hydit.server.queue import Ticket
from hydit.server.service import GenerationService
from hydit.web.controls import EVENT, QUIETLY, Part, Poller, Updates, Values, in_browser, on_values
from hydit.web.form import PICTURE_SIZE, Form
from hydit.web.picture_inputs import STARTS
from hydit.web.restore import Restorer
from hydit.web.status import Run, Runs, Status, UploadGate
from hydit.web.translator import Translator
from hydit.web.uploads import Uploads
from hydit.web.viewer import as_files, named_file, picture_area, preview_html, results_html

# It is read at the press, from the picture that is shown then.
_SHOWN_SEED = """(seed, count) => {
    const shown = document.querySelector('#gallery figure:not([hidden])')?.dataset.seed
    return [Number(shown ?? seed), document.querySelector('#gallery .thumbnails') ? 1 : count]
}"""
USUAL_ENLARGEMENT = 2
EXAMPLES = 6
EXAMPLE_PHOTO = Path(__file__).with_name("red_circle.png")


def _example_prompts(files: ModelFiles) -> list[str]:
    """Return a prompt for each button, or nothing for one that the model has none for."""
    return [*files.defaults.prompts, *[""] * EXAMPLES][:EXAMPLES]


def _edits(files: ModelFiles) -> bool:
    return "edit" in files.features.fields


class GenerateTab:
    def __init__(self, service: GenerationService, say: Translator, poller: Poller, uploads: Uploads) -> None:
        self._service = service
        self._say = say
        self._poller = poller
        self._runs = Runs(service, say, "page")
        self._uploads = uploads
        # Three parts, which the style sheet puts in two columns, or on a phone with the pictures in the middle.
        with gr.Column(elem_id="desk"):
            with gr.Column(elem_id="asking"):
                form = Form(service, say, uploads)
                with gr.Row():
                    start = gr.Button(say("Generate"), variant="primary", scale=3, min_width=120, elem_id="generate")
                    stop = gr.Button(say("Stop"), min_width=80, elem_id="stop")
                self._lay_out_examples(form)
            with gr.Column(elem_id="answer"):
                self._notice = Status("notice", comes_into_view=True)
                self._status = Status("status")
                self._gallery = picture_area("gallery")
                self._dropped = gr.File(
                    label=say("Drop a picture to restore its settings"), height=170, elem_id="restore"
                )
            with gr.Column(elem_id="settings"):
                form.lay_out_settings()

        self.form = form
        self._restore = Restorer(service, form, self._notice, say)
        self.outputs = form.controls() | {self._notice.html, *form.pictures.accordions.values()}
        """Those of `on_button`."""
        presses = [start.click, form.prompt.submit]
        gr.on(presses, None, form.prompt, form.spent_prompt, js="text => text", **QUIETLY)
        in_browser(presses, {self._notice.html: ""})
        self._gate = UploadGate(presses, self._status, say)
        failed = self._status.unanswered(say)
        poller.act([self._gate.passed], self._generate, failed, {*form.controls(), self._gate.outcome})
        poller.act([stop.click], lambda values: self._runs.stop(values[poller.visitor]), failed)
        poller.watch(
            self._parts, {self._status.html, self._notice.html, self._gallery}, {"status": self._status.lost(say)}
        )
        poller.watch(form.choices, [*form.menus_of_files, *form.notes_on_files], inputs=form.menus_of_files)
        form.checkpoint.change(
            self._examples_of,
            form.checkpoint,
            [*self._examples, self._edit_example],
            trigger_mode="always_last",
            **QUIETLY,
        )
        form.reuse.click(None, [form.seed, form.images], [form.seed, form.images], js=_SHOWN_SEED, **QUIETLY)
        dropped = self._dropped
        self.on_failure = self._notice.unanswered(say)
        on_values(
            [dropped.upload], self._on_drop, {*form.controls(), dropped}, {*self.outputs, dropped}, self.on_failure
        )
        on_values([self._edit_example.click], self._on_edit_example, form.controls(), self.outputs, self.on_failure)
        on_values([self._gallery.click], self.on_button, form.controls(), self.outputs, self.on_failure)

    def on_button(self, values: Values) -> Updates:
        """Restore a shown picture's settings, or send the picture to a part of the form."""
        try:
            path = named_file(values[EVENT], self._service.results, self._uploads)
            action = values[EVENT].get("action")
            return self._restore(path, values) if action == "restore" else self._send(path, str(action), values)
        except InputError as error:
            return self._notice.fault(self._say("That did not work: {cause}", cause=error))

    def _on_drop(self, values: Values) -> Updates:
        return self._restore(Path(values[self._dropped]["path"]), values) | {self._dropped: None}

    def _on_edit_example(self, values: Values) -> Updates:
        form = self.form
        prompt = self._say("make the circle green")
        sent = self._send(EXAMPLE_PHOTO, "edit", values)
        return sent | {form.prompt: prompt, form.spent_prompt: prompt}

    def _send(self, path: Path, field: str, values: Values) -> Updates:
        """A model that takes no instructions edits by image to image."""
        form = self.form
        inputs = form.pictures
        if field not in self._service.checkpoints.files(values[form.checkpoint]).features.fields & inputs.boxes.keys():
            field = "image"
        updates: Updates = {inputs.boxes[other].html: "" for other in (*STARTS, "edit")}
        updates[inputs.boxes[field].html] = self._uploads.box_with(path)
        updates[inputs.accordions[field]] = gr.update(open=True)
        updates[form.size] = PICTURE_SIZE
        if (values[form.prompt] or "").strip() in ("", (values[form.spent_prompt] or "").strip()):
            prompt = "" if field == "edit" else read_recipe(path).request.prompt
            updates |= {form.prompt: prompt, form.spent_prompt: prompt}
        updates[inputs.hires] = max(values[inputs.hires] or 1, USUAL_ENLARGEMENT) if field == "hires" else 1
        title = inputs.accordions[field].label
        return updates | self._notice.note(self._say("The picture is now under {title}.", title=title), shows=field)

    def _lay_out_examples(self, form: Form) -> None:
        self._examples = []
        with gr.Row(elem_id="examples"):
            for prompt in _example_prompts(self._service.files):
                example = gr.Button(prompt, size="sm", min_width=0, scale=0, visible=bool(prompt))
                example.click(None, example, form.prompt, js="text => text", **QUIETLY)
                self._examples.append(example)
            self._edit_example = gr.Button(
                self._say("An edit: make the circle green"),
                size="sm",
                min_width=0,
                scale=0,
                visible=_edits(self._service.files),
            )

    def _examples_of(self, checkpoint: str) -> Any:
        try:
            files = self._service.checkpoints.files(checkpoint)
        except InputError:
            return gr.skip()
        prompts = (gr.update(value=prompt, visible=bool(prompt)) for prompt in _example_prompts(files))
        return [*prompts, gr.update(visible=_edits(files))]

    def _generate(self, values: Values) -> None:
        def submit() -> Ticket:
            self._gate.require_arrived(values)
            finish = partial(as_files, uploads=self._uploads)
            return self._service.submit(self.form.to_request(values), preview=True, finish=finish)

        self._runs.start(values[self._poller.visitor], submit)

    def _parts(self, values: Values) -> list[Part]:
        run = self._runs.of(values[self._poller.visitor])
        if run is None:
            return []
        is_open = run.is_open  # Read first, so that a run which ends meanwhile is asked about again.
        line = self._runs.status(run)
        parts = [Part("status", (run.id, line), lambda: {self._status.html: line}, is_open), self._pictures(run)]
        if success := run.last_success:  # What was said before a picture came is not about that.
            parts.append(Part("notice", success.id, lambda: {self._notice.html: ""}))
        return parts

    def _pictures(self, run: Run) -> Part:
        """A preview stands only while its run goes on. Then the last finished pictures come back."""
        state = run.ticket.state if run.ticket and run.is_open and not run.ticket.is_stopped else None
        if state and (preview := state.preview):
            return Part("gallery", (run.id, state.previews), lambda: {self._gallery: preview_html(preview, self._say)})
        success = run.last_success
        html = results_html([one for one in success.result if one.is_there] if success else [], self._say)
        return Part("gallery", html, lambda: {self._gallery: html})
