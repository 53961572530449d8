"""The page: its tabs, what passes between them, and its look."""

from html import escape

import gradio as gr

from hydit.web.compare_tab import CompareTab
from hydit.web.endpoint import add_endpoint
from hydit.web.generate_tab import GenerateTab
from hydit.web.history_tab import HistoryTab
from hydit.web.status import QUIETLY
from hydit.web.strings import Words
from hydit.web.studio import Studio
from hydit.web.system_tab import SystemTab

CACHE_SECONDS = 600, 6 * 3600  # How often Gradio's copies of uploads and pictures are cleared, and at what age.


def theme() -> gr.Theme:
    """With the system's fonts, so that the page loads nothing from other hosts."""
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    return gr.themes.Default(primary_hue="indigo", neutral_hue="slate", **fonts)


def build_page(studio: Studio, language: str) -> gr.Blocks:
    say = Words(language)
    with gr.Blocks(title=say("title"), analytics_enabled=False, delete_cache=CACHE_SECONDS) as page:
        gr.HTML(f"<h1>hydit</h1><p>{escape(studio.description)}</p>", elem_id="heading", padding=False)
        with gr.Tabs() as tabs:
            with gr.Tab(say("generate"), id="generate"):
                generate = GenerateTab(studio, say)
            with gr.Tab(say("compare")) as tab:
                compare = CompareTab(studio, say, generate.form)
            tab.select(None, generate.form.prompt, compare.prompt, js="text => text", **QUIETLY)
            with gr.Tab(say("history")) as tab:
                history = HistoryTab(studio.results, say, tab)
            with gr.Tab(say("system")) as tab:
                SystemTab(studio, say, tab)
        history.use.click(
            lambda path: {**generate.restore(path), tabs: gr.Tabs(selected="generate")},
            history.chosen,
            {*generate.restore.outputs, tabs},
            **QUIETLY,
        )
        page.load(generate.form.shelf, outputs=set(generate.form.shelf()), **QUIETLY)
        add_endpoint(studio)
    return page.queue(default_concurrency_limit=None)  # Requests pass straight through to the studio's queue.
