"""The form outlives a reload, which Gradio also does by itself after a lost connection."""

from collections.abc import Collection
from typing import Any

import gradio as gr

from hydit.web.events import QUIETLY


def remember(controls: Collection[Any], loaded: Any) -> None:
    """The browser's tab keeps the values. They come back after the event `loaded`."""
    ordered = sorted(controls, key=lambda control: control._id)
    count = len(ordered)
    key = f"hyditForm{count}"  # Another version's form has other controls.
    save = f"""(...values) => {{
        if (window.hyditRecalled) sessionStorage.{key} = JSON.stringify(values.slice(0, {count}))
        return []
    }}"""
    recall = f"""(...values) => {{
        window.hyditRecalled = true
        return sessionStorage.{key} ? JSON.parse(sessionStorage.{key}) : values.slice(0, {count})
    }}"""
    gr.on([control.change for control in ordered], None, ordered, js=save, trigger_mode="always_last", **QUIETLY)
    loaded.then(None, ordered, ordered, js=recall, **QUIETLY)
