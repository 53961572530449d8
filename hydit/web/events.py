"""What the page's events share. None keeps state in Gradio's session, which a reload or a restart would lose."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import gradio as gr

Updates = dict[Any, Any]
Values = Mapping[Any, Any]
"""For each of Gradio's components, its value."""

QUIETLY: dict[str, Any] = {
    "api_visibility": "private",
    "show_progress": "hidden",  # Gradio's spinners would cover the status line.
    "queue": False,  # Each is one short request, so no stream can break.
    "preprocess": False,  # Gradio's checks would answer in a toast, in English, and would decode pictures.
}


def hidden_text(value: str = "") -> gr.Textbox:
    return gr.Textbox(value, visible=False)


def on_values(
    triggers: Sequence[Any], handle: Callable[[Values], Updates], inputs: Collection[Any], outputs: Collection[Any]
) -> None:
    """An upload's value is its path. Given the upload itself, Gradio would fail on one that has expired."""
    uploads = [component for component in inputs if isinstance(component, gr.Image)]
    others = [component for component in inputs if component not in uploads]

    def call(paths: str, *values: Any) -> Updates:
        return handle(dict(zip([*uploads, *others], [*json.loads(paths), *values[len(uploads) :]], strict=True)))

    count = len(uploads)
    move_paths = f"""(_, ...values) => [
        JSON.stringify(values.slice(0, {count}).map(upload => upload?.path ?? null)),
        ...values.map((value, index) => index < {count} ? null : value),
    ]"""
    carried = [hidden_text(), *uploads, *others]
    gr.on(triggers, call, carried, set(outputs), js=move_paths, trigger_mode="multiple", **QUIETLY)
