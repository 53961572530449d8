"""The line that says how a run is going, and pictures' captions. All that it shows is escaped."""

from collections.abc import Mapping
from html import escape
from typing import Any

import gradio as gr

from hydit.request.presets import ALL_TIMESTEPS, PRESETS, Preset
from hydit.request.settings import EIGHT_BIT_PRECISIONS
from hydit.web.events import Updates
from hydit.web.strings import Translator


def paragraphs(*lines: str, kind: str = "") -> str:
    return "".join(f'<p class="{kind}">{escape(line)}</p>' for line in lines)


def caption(settings: Mapping[str, Any], say: Translator) -> str:
    """It names whatever ran otherwise than the preset's name would suggest."""
    request = settings["request"]
    preset = PRESETS.get(settings["preset"], Preset())
    speed = [say.preset(settings["preset"])]
    if settings["precision"] in EIGHT_BIT_PRECISIONS:
        speed.append(settings["precision"])
    if request["cache_interval"] != preset.cache_interval:
        speed.append(say("ran_cache", interval=request["cache_interval"]))
    low, high = request["guidance_interval"] or ALL_TIMESTEPS
    if (low, high) != preset.guidance_interval:
        speed.append(say("ran_guidance", low=low, high=high))
    if (request.get("evaluations") or request["steps"]) < request["steps"]:
        speed.append(say("ran_evaluations", count=request["evaluations"]))
    parts = [say("seed_was", seed=request["seed"]), str(settings["backend"]), " + ".join(speed)]
    if "seconds" in settings:
        parts.append(say("seconds", seconds=settings["seconds"]))
    return " · ".join(parts)


class Status:
    def __init__(self, name: str) -> None:
        self.html = gr.HTML(elem_id=name, elem_classes="status", padding=False)

    def note(self, line: str, *warnings: str) -> Updates:
        return {self.html: paragraphs(line) + paragraphs(*warnings, kind="warning")}

    def fault(self, line: str) -> Updates:
        return {self.html: paragraphs(line, kind="fault")}
