"""The History tab. The results folder is the history, so it survives a restart and includes the command line's."""

import math
from contextlib import suppress
from pathlib import Path

import gradio as gr

from hydit.errors import InputError
from hydit.pictures.png import numbered, read_settings
from hydit.web.status import QUIETLY, Updates, caption
from hydit.web.strings import Translator

PER_PAGE = 24


class HistoryTab:
    def __init__(self, results: Path, say: Translator, tab: gr.Tab) -> None:
        self._results = results
        self._say = say
        self._gallery = gr.Gallery(
            show_label=False,
            height="65vh",
            object_fit="contain",
            buttons=["download", "fullscreen"],
            interactive=False,
            elem_id="history",
        )
        with gr.Row(elem_id="pages"):
            newer = gr.Button(say("newer"), size="md", min_width=80)
            self._place = gr.Markdown()
            older = gr.Button(say("older"), size="md", min_width=80)
        self._prompt = gr.Textbox(label=say("prompt"), interactive=False, buttons=["copy"], elem_id="history-prompt")
        self.use = gr.Button(say("use_settings"), variant="primary", interactive=False)
        self._page = gr.State(0)
        self._shown = gr.State([])
        self.chosen = gr.State()

        choice = {self._prompt, self.use, self.chosen}
        outputs = {self._gallery, self._place, self._page, self._shown, *choice}
        tab.select(lambda: self._turn_to(0), outputs=outputs, **QUIETLY)
        newer.click(lambda page: self._turn_to(page - 1), self._page, outputs, **QUIETLY)
        older.click(lambda page: self._turn_to(page + 1), self._page, outputs, **QUIETLY)
        self._gallery.select(self._choose, self._shown, choice, **QUIETLY)

    def _turn_to(self, page: int) -> Updates:
        paths = [path for _, path in sorted(numbered(self._results).items(), reverse=True)]
        pages = max(1, math.ceil(len(paths) / PER_PAGE))
        page = min(max(page, 0), pages - 1)
        pictures = []
        shown = []
        for path in paths[page * PER_PAGE :][:PER_PAGE]:
            with suppress(InputError, KeyError):  # Another program's picture.
                settings = read_settings(path)
                pictures.append((str(path), caption(settings, self._say)))
                shown.append((path, settings["request"]["prompt"]))
        return {
            self._gallery: gr.update(value=pictures, selected_index=None),
            self._place: self._say("page", page=page + 1, pages=pages),
            self._page: page,
            self._shown: shown,
            self._prompt: "",
            self.use: gr.update(interactive=False),
        }

    def _choose(self, shown: list[tuple[Path, str]], event: gr.SelectData) -> Updates:
        path, prompt = shown[event.index]
        return {self._prompt: prompt, self.use: gr.update(interactive=True), self.chosen: path}
