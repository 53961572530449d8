"""Gradio's components, as this page sets them up."""

import json
from collections.abc import Sequence
from typing import Any

import gradio as gr

from hydit.web.events import QUIETLY
from hydit.web.strings import Translator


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
        self._titles = json.dumps([title, say("in_use", title=title)])

    def mark_when(self, condition: str, inputs: Sequence[Any], triggers: Sequence[Any] = ()) -> None:
        """`condition` is JavaScript, on the `values` of `inputs`. It is tested when they change, or on `triggers`."""
        script = f"(...values) => ({{__type__: 'update', label: {self._titles}[Number(Boolean({condition}))]}})"
        gr.on(triggers or [control.change for control in inputs], None, inputs, self.accordion, js=script, **QUIETLY)
