"""Gradio's components and events, as this page sets them up. None keeps state in Gradio's session.

The page asks the server what has changed: often during a run, and now and then otherwise.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from hydit.web.translator import Translator

Updates = dict[Any, Any]
Values = Mapping[Any, Any]
"""For each of Gradio's components, its value."""

EVENT = "event"

QUIETLY: dict[str, Any] = {
    "api_visibility": "private",
    "show_progress": "hidden",  # Gradio's spinners would cover the status line.
    "queue": False,  # Each is one short request, so no stream can break.
    "preprocess": False,  # Gradio's checks would answer in a toast, in English, and would decode pictures.
}


def hidden_text(value: str = "") -> gr.Textbox:
    return gr.Textbox(value, visible=False)


def script(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _listen(triggers: Sequence[Any], function: Callable[..., Any] | None, **options: Any) -> Any:
    """`gr.on` takes no `then` or `failure` of another event, so a lone trigger is called by itself."""
    listen = triggers[0] if len(triggers) == 1 else partial(gr.on, triggers)
    return listen(function, trigger_mode="multiple", **options, **QUIETLY)


def in_browser(triggers: Sequence[Any], updates: Updates, condition: str = "true") -> None:
    """Give components these values without asking the server, if the JavaScript `condition` holds."""
    values = json.dumps(list(updates.values()))
    choose = f"{values}.map(value => {condition} ? value : {{__type__: 'update'}})"
    js = f"() => {choose}" if len(updates) > 1 else f"() => {choose}[0]"
    _listen(triggers, None, outputs=list(updates), js=js)


def on_values(
    triggers: Sequence[Any],
    handle: Callable[[Values], Updates],
    inputs: Collection[Any],
    outputs: Collection[Any],
    on_failure: Updates | None = None,
) -> None:
    """The values also have, under EVENT, what the page's own script sent with the event.

    `on_failure` is shown if the server fails or does not answer.
    """
    ordered = list(inputs)

    def call(event: gr.EventData, *values: Any) -> Updates:
        sent = event._data if isinstance(event._data, dict) else {}
        return handle({EVENT: sent, **dict(zip(ordered, values, strict=True))})

    event = _listen(triggers, call, inputs=ordered, outputs=set(outputs))
    if on_failure:
        in_browser([event.failure], on_failure)


def slider(label: str, low: float, high: float, value: float, step: float) -> gr.Slider:
    return gr.Slider(low, high, value, step=step, label=label, min_width=170, buttons=[])


def widened(control: gr.Slider, value: float) -> Any:
    """The command line allows more than a slider usually offers."""
    return gr.update(value=value, minimum=min(control.minimum, value), maximum=max(control.maximum, value))


def choice(label: str, choices: Any, value: str) -> gr.Dropdown:
    return gr.Dropdown(list(choices), value=value, label=label, min_width=140, filterable=False)


class Fold:
    """An accordion whose title says when what it hides changes the picture."""

    def __init__(self, title: str, say: Translator) -> None:
        self.accordion = gr.Accordion(title, open=False)
        self._titles = json.dumps([title, say("{title} · in use", title=title)])

    def mark_when(self, condition: str, inputs: Sequence[Any]) -> None:
        """`condition` is JavaScript, on the `values` of `inputs`. It is tested when they change."""
        label = f"(...values) => ({{__type__: 'update', label: {self._titles}[Number(Boolean({condition}))]}})"
        gr.on([control.change for control in inputs], None, inputs, self.accordion, js=label, **QUIETLY)


BUSY_SECONDS = 0.25
IDLE_SECONDS = 2.0
_AT_LOAD = """() => [
    sessionStorage.hyditVisitor ??= crypto.getRandomValues(new Uint32Array(4)).join('-'),
    `{"busy": ${sessionStorage.hyditBusy ?? '[]'}}`,
]"""
_KEEP_BUSY = "versions => { sessionStorage.hyditBusy = JSON.stringify(JSON.parse(versions).busy); return [] }"


class Part(NamedTuple):
    """Of the page, as it should be now."""

    name: str
    version: object
    """The part is sent again when this changes."""
    updates: Callable[[], Updates]
    is_busy: bool = False


class Poller:
    """The page itself holds the versions that it shows, so an answer that is lost is sent again."""

    def __init__(self) -> None:
        self.visitor = hidden_text()
        """An id that lasts as long as the browser's tab."""
        self._versions = hidden_text('{"busy": []}')
        """For each part, the version that is shown. `busy` names those whose runs go on, and outlives a reload."""
        self._when_lost: dict[str, Updates] = {}
        self._timer = gr.Timer(IDLE_SECONDS)
        self._sources: list[Callable[[Values], Sequence[Part]]] = []
        self._inputs: list[Any] = [self.visitor, self._versions]
        self._outputs: set[Any] = {self._versions, self._timer}
        self._actions: list[tuple[Sequence[Any], Callable[[Values], object], Collection[Any], Updates]] = []

    def watch(
        self,
        parts: Callable[[Values], Sequence[Part]],
        outputs: Collection[Any],
        lost: Mapping[str, Updates] | None = None,
        inputs: Collection[Any] = (),
    ) -> None:
        """`parts` is given the values of the visitor and of `inputs`.

        `lost` has what to show for a busy part that this server knows nothing of.
        """
        self._when_lost.update(lost or {})
        self._sources.append(parts)
        self._inputs += inputs
        self._outputs.update(outputs)

    def act(
        self,
        triggers: Sequence[Any],
        action: Callable[[Values], object],
        on_failure: Updates,
        inputs: Collection[Any] = (),
    ) -> None:
        """Do `action`, whose values include the visitor, and then show what has changed."""
        self._actions.append((triggers, action, inputs, on_failure))

    def connect(self, page: gr.Blocks) -> Any:
        """Once all the tabs are laid out. Returns the event after which a page that has loaded is up to date."""
        for triggers, action, inputs, on_failure in self._actions:
            on_values(triggers, partial(self._after, action), {*inputs, *self._inputs}, self._outputs, on_failure)
        identified = page.load(None, outputs=[self.visitor, self._versions], js=_AT_LOAD, **QUIETLY)
        self._versions.change(None, self._versions, js=_KEEP_BUSY, trigger_mode="always_last", **QUIETLY)
        self._timer.tick(self._poll, self._inputs, self._outputs, **QUIETLY)
        return identified.then(self._poll, self._inputs, self._outputs, **QUIETLY)

    def _poll(self, *values: Any) -> Updates:
        return self._changes(dict(zip(self._inputs, values, strict=True)))

    def _after(self, action: Callable[[Values], object], values: Values) -> Updates:
        action(values)
        return self._changes(values)

    def _changes(self, values: Values) -> Updates:
        parts = [part for source in self._sources for part in source(values)]
        seconds = BUSY_SECONDS if any(part.is_busy for part in parts) else IDLE_SECONDS
        parts.append(Part("poller", seconds, lambda: {self._timer: gr.update(value=seconds)}))
        before = json.loads(values[self._versions])
        now: dict[str, object] = {"busy": [part.name for part in parts if part.is_busy]}
        now |= {part.name: hashlib.sha256(ascii(part.version).encode()).hexdigest()[:12] for part in parts}
        if now == before:
            return gr.skip()
        updates: Updates = {self._versions: json.dumps(now)}
        for name in set(before["busy"]) - now.keys():
            updates |= self._when_lost.get(name, {})
        for part in parts:
            if now[part.name] != before.get(part.name):
                updates |= part.updates()
        return updates
