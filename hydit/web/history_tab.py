"""The History tab. The results folder is the history, so it survives a restart and includes the command line's.

Each picture has its own prompt and buttons, so there is no choice of one that could be out of date.
"""

import math
from contextlib import suppress
from functools import lru_cache, partial
from html import escape
from pathlib import Path

import gradio as gr

from hydit.errors import InputError
from hydit.host.files import remove_file
from hydit.pictures.png import file_version, numbered, read_settings, read_size
from hydit.server.service import GenerationService
from hydit.web.controls import EVENT, QUIETLY, Part, Poller, Updates, Values, on_values
from hydit.web.status import UNANSWERED, caption, paragraphs
from hydit.web.translator import Translator
from hydit.web.uploads import Uploads
from hydit.web.viewer import ShownPicture, buttons, named_file, picture_area, send_buttons

PER_PAGE = 24
_TO_THE_TOP = "() => { document.getElementById('search').scrollIntoView({block: 'center'}); return [] }"
_NOT_OURS = (InputError, OSError, KeyError, TypeError, ValueError, AttributeError)


@lru_cache(maxsize=100_000)
def _prompts(path: Path, version: str) -> str:
    """Return what a search looks in."""
    with suppress(*_NOT_OURS):
        request = read_settings(path)["request"]
        return f"{request['prompt']} {request.get('original_prompt') or ''}".casefold()
    return ""


class HistoryTab:
    def __init__(
        self, service: GenerationService, say: Translator, poller: Poller, uploads: Uploads, tab: gr.Tab
    ) -> None:
        assert service.results
        self._service = service
        self._results = service.results
        self._uploads = uploads
        self._say = say
        self._search = gr.Textbox(label=say("Search the prompts"), elem_id="search")
        self.cards = picture_area("history")
        with gr.Row(elem_id="pages"):
            newer = gr.Button(say("Newer"), size="md", min_width=80)
            self._place = gr.Markdown()
            older = gr.Button(say("Older"), size="md", min_width=80)
        self._page = gr.Number(0, visible=False)

        outputs = {self.cards, self._place, self._page}
        place = [self._search, self._page]
        first_page = [tab.select, self._search.change]
        gr.on(first_page, self._turn_to, self._search, outputs, trigger_mode="always_last", **QUIETLY)
        for button, step in ((newer, -1), (older, 1)):
            turned = button.click(partial(self._turn_by, step), place, outputs, **QUIETLY)
            turned.then(None, js=_TO_THE_TOP, **QUIETLY)
        poller.watch(self._parts, outputs, inputs=place)
        on_values([self.cards.delete], self._delete, place, outputs, {self._place: say.message(UNANSWERED)})

    def _parts(self, values: Values) -> list[Part]:
        saved = self._service.saved
        return [Part("history", saved, partial(self._turn_by, 0, values[self._search], values[self._page]))] * bool(
            saved
        )

    def _turn_by(self, step: int, search: str | None, page: float | None) -> Updates:
        return self._turn_to(search, int(page or 0) + step)

    def _delete(self, values: Values) -> Updates:
        fault = ""
        try:
            path = named_file(values[EVENT], self._results, self._uploads)
            read_settings(path)  # Only hydit's own pictures are shown, so no other is deleted.
            remove_file(path)
        except (InputError, OSError) as error:
            fault = paragraphs(self._say("That did not work: {cause}", cause=error), kind="fault")
        updates = self._turn_to(values[self._search], int(values[self._page]))
        return updates | {self.cards: fault + updates[self.cards]}

    def _turn_to(self, search: str | None, page: int = 0) -> Updates:
        say = self._say
        words = (search or "").casefold().split()
        paths = [path for _, path in sorted(numbered(self._results).items(), reverse=True)]
        paths = [path for path in paths if all(word in _prompts(path, file_version(path)) for word in words)]
        pages = max(1, math.ceil(len(paths) / PER_PAGE))
        page = min(max(page, 0), pages - 1)
        cards = []
        for path in paths[page * PER_PAGE :][:PER_PAGE]:
            with suppress(*_NOT_OURS):
                cards.append(self._card(ShownPicture(path, read_settings(path), file_version(path))))
        nothing = say("No prompt has those words.") if words else say("There are no pictures yet.")
        html = f'<div class="cards">{"".join(cards)}</div>' if cards else paragraphs(nothing)
        return {
            self.cards: html,
            self._place: say("Page {page} of {pages}", page=page + 1, pages=pages),
            self._page: page,
        }

    def _card(self, picture: ShownPicture) -> str:
        say = self._say
        request = picture.settings["request"]
        height, width = read_size(picture.path)
        size = say("{height} high, {width} wide · {steps} steps", height=height, width=width, steps=request["steps"])
        facts = paragraphs(size, caption(picture.settings, say), kind="facts")
        question = escape(say("Delete this picture for good?"))
        delete = f'<button data-action="delete" data-question="{question}">{escape(say("Delete"))}</button>'
        actions = buttons({"restore": say("Use these settings")}) + send_buttons(say) + delete
        return (
            f'<figure {picture.attributes}><a href="{picture.url}" target="_blank">'
            f'<img src="{picture.url}" alt="" loading="lazy"></a>'
            f'<figcaption><p class="prompt">{escape(request["prompt"])}</p>{facts}</figcaption>'
            f'<div class="actions">{actions}</div></figure>'
        )
