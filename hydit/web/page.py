"""The page: its tabs, what passes between them, and its look."""

from html import escape

import gradio as gr

from hydit.pictures.reading import register_formats
from hydit.server.service import GenerationService
from hydit.web.compare_tab import CompareTab
from hydit.web.endpoint import add_endpoint
from hydit.web.generate_tab import GenerateTab
from hydit.web.history_tab import HistoryTab
from hydit.web.status import QUIETLY
from hydit.web.strings import Translator
from hydit.web.system_tab import SystemTab

CACHE_SECONDS = 600, 6 * 3600  # How often Gradio's copies of uploads and pictures are cleared, and at what age.


def theme() -> gr.Theme:
    """With the system's fonts, so that the page loads nothing from other hosts."""
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    return gr.themes.Default(primary_hue="indigo", neutral_hue="slate", **fonts)


def build_page(service: GenerationService, language: str) -> gr.Blocks:
    say = Translator(language)
    register_formats()  # Gradio opens uploads too.
    with gr.Blocks(title=say("title"), analytics_enabled=False, delete_cache=CACHE_SECONDS) as page:
        gr.HTML(f"<h1>hydit</h1><p>{escape(service.description)}</p>", elem_id="heading", padding=False)
        with gr.Tabs() as tabs:
            with gr.Tab(say("generate"), id="generate"):
                generate = GenerateTab(service, say)
            with gr.Tab(say("compare")) as tab:
                compare = CompareTab(service, say, generate.form)
            tab.select(None, generate.form.prompt, compare.prompt, js="text => text", **QUIETLY)
            with gr.Tab(say("history")) as tab:
                history = HistoryTab(service.results, say, tab)
            with gr.Tab(say("system")) as tab:
                SystemTab(service, say, tab)
        history.use.click(
            lambda path: {**generate.restore(path), tabs: gr.Tabs(selected="generate")},
            history.chosen,
            {*generate.restore.outputs, tabs},
            **QUIETLY,
        )
        page.load(generate.form.refreshed_choices, outputs=set(generate.form.refreshed_choices()), **QUIETLY)
        add_endpoint(service)
    return page.queue(default_concurrency_limit=None)  # Requests pass straight through to the service's queue.
