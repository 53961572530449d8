"""The page: its tabs, its look and its cache of uploads, mounted on the API's application."""

import json
from collections.abc import Collection
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hydit.errors import InputError
from hydit.messages import Message
from hydit.server.application import api_application, refuse_as_openai
from hydit.server.limits import MAX_UPLOAD
from hydit.server.service import GenerationService
from hydit.web.cache import CACHE_BYTES, CACHE_BYTES_WITHOUT_SAVING, UploadCleanupMiddleware
from hydit.web.compare_tab import CompareTab
from hydit.web.controls import QUIETLY, Poller, Updates, Values, on_values, script
from hydit.web.endpoint import add_endpoint
from hydit.web.generate_tab import GenerateTab
from hydit.web.history_tab import HistoryTab
from hydit.web.picture_inputs import preview_route
from hydit.web.routes import GradioRoutesMiddleware
from hydit.web.system_tab import SystemTab
from hydit.web.translator import Translator
from hydit.web.uploads import Uploads


def remember(controls: Collection[Any], loaded: Any) -> None:
    """The browser's tab keeps the values. They come back after `loaded`, but for any that has been changed by then."""
    ordered = sorted(controls, key=lambda control: control._id)
    count = len(ordered)
    key = f"hyditForm{count}"  # Another version's form has other controls.
    save = f"""(...values) => {{
        if (window.hyditRecalled) sessionStorage.{key} = JSON.stringify(values.slice(0, {count}))
        return []
    }}"""
    recall = f"""(...values) => {{
        window.hyditRecalled = true
        const first = {json.dumps([control.value or "" for control in ordered])}
        const saved = JSON.parse(sessionStorage.{key} ?? 'null')
        const isUntouched = index => (values[index] || '') === first[index]
        return first.map((_, index) => saved && isUntouched(index) ? saved[index] : {{__type__: 'update'}})
    }}"""
    gr.on([control.change for control in ordered], None, ordered, js=save, trigger_mode="always_last", **QUIETLY)
    loaded.then(None, ordered, ordered, js=recall, **QUIETLY)


# How often Gradio's copies of uploads and pictures are cleared, and at what age, in seconds.
CACHE_LIFE = 600, 6 * 3600
CACHE_LIFE_WITHOUT_SAVING = 60, 600
KEPT_SESSIONS = 16  # Gradio keeps the last inputs of each, and nothing here needs them.


def theme() -> gr.Theme:
    """Return a theme with the system's fonts, so that the page loads nothing from other hosts."""
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    colours = {"body_text_color_subdued": "*neutral_600", "body_text_color_subdued_dark": "*neutral_300"}
    return gr.themes.Default(primary_hue="indigo", neutral_hue="slate", **fonts).set(**colours)


def _heading(service: GenerationService, say: Translator, checkpoint: str | None) -> str:
    try:
        files = service.checkpoints.files(checkpoint)
    except InputError:
        return gr.skip()
    description = files.own_dit and files.card.description
    model = f"{files.name} ({say.message(Message(description))})" if description else files.name
    return f"<h1>hydit</h1><p>{escape(model)} · {escape(say.message(service.info.device))}</p>"


def _connect_history(history: HistoryTab, generate: GenerateTab, tabs: gr.Tabs) -> None:
    def on_button(values: Values) -> Updates:
        return generate.on_button(values) | {tabs: gr.Tabs(selected="generate")}

    on_values(
        [history.cards.click], on_button, generate.form.controls(), {*generate.outputs, tabs}, generate.on_failure
    )


def build_page(service: GenerationService, language: str) -> tuple[gr.Blocks, Uploads]:
    say = Translator(language)
    life = CACHE_LIFE if service.results else CACHE_LIFE_WITHOUT_SAVING
    with gr.Blocks(title=say("hydit: text to image, fast"), analytics_enabled=False, delete_cache=life) as page:
        heading = gr.HTML(_heading(service, say, None), elem_id="heading", padding=False)
        poller = Poller()
        uploads = Uploads(page, service.customer if service.has_neighbours else None)
        with gr.Tabs() as tabs:
            with gr.Tab(say("Generate"), id="generate"):
                generate = GenerateTab(service, say, poller, uploads)
            form = generate.form
            with gr.Tab(say("Compare")) as tab:
                compare = CompareTab(service, say, poller, uploads, form)
            tab.select(None, form.prompt, compare.prompt, js="text => text", **QUIETLY)
            if service.results:
                with gr.Tab(say("History")) as tab:
                    _connect_history(HistoryTab(service, say, poller, uploads, tab), generate, tabs)
            with gr.Tab(say("System")) as tab:
                SystemTab(service, say, poller, tab)
        form.checkpoint.change(
            lambda name: _heading(service, say, name), form.checkpoint, heading, trigger_mode="always_last", **QUIETLY
        )
        remember({*form.controls(), *compare.choices}, poller.connect(page))
        add_endpoint(service, uploads)
    page.state_session_capacity = KEPT_SESSIONS
    for block in page.blocks.values():
        block.GRADIO_CACHE = str(uploads.folder)
    page.queue(default_concurrency_limit=None)  # Requests pass straight through to the service's queue.
    return page, uploads


class LocaleMiddleware:
    """Edits the first response, since a script in Gradio's `head` argument runs after the language is chosen."""

    def __init__(self, app: ASGIApp, language: str) -> None:
        self._app = app
        self._language = {"zh": "zh-CN"}.get(language, language)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope.get("method"), scope.get("path")) != ("GET", "/"):
            return await self._app(scope, receive, send)
        messages: list[Any] = []

        async def keep(message: Any) -> None:
            messages.append(message)

        uncompressed = [header for header in scope["headers"] if header[0] != b"accept-encoding"]
        await self._app({**scope, "headers": uncompressed}, receive, keep)
        tag = f"<script>Object.defineProperty(navigator, 'language', {{value: '{self._language}'}})</script>"
        html = b"".join(message.get("body", b"") for message in messages).decode()
        html = html.replace('lang="en"', f'lang="{self._language}"', 1).replace("<head>", f"<head>{tag}", 1)
        await HTMLResponse(html, messages[0]["status"])(scope, receive, send)


def page_application(service: GenerationService, language: str) -> FastAPI:
    """Return the API's application, with the page on it."""
    app = api_application(service)
    page, uploads = build_page(service, language)
    app.add_middleware(LocaleMiddleware, language=language)
    limit = CACHE_BYTES if service.results else CACHE_BYTES_WITHOUT_SAVING
    app.add_middleware(UploadCleanupMiddleware, folder=uploads.folder, limit=limit)
    app.add_api_route("/preview", preview_route(Translator(language), uploads), include_in_schema=False)
    gr.mount_gradio_app(
        app,
        page,
        "/",
        allowed_paths=[str(service.results)] if service.results else [],
        max_file_size=MAX_UPLOAD,
        theme=theme(),
        css_paths=Path(__file__).with_name("page.css"),
        head=f"<script>{script('dropdown.js')}</script>",
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
    )
    mount: Any = app.routes[-1]
    mount.app.uploaded_file_dir = str(uploads.folder)
    mount.app.add_middleware(GradioRoutesMiddleware, uploads=uploads)
    mount.app.add_exception_handler(HTTPException, refuse_as_openai)  # Every unknown path ends there.
    return app
