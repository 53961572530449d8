"""The page, mounted on the API's application."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.exceptions import HTTPException

from hydit.host.scratch import scratch_folder
from hydit.server.application import refuse_as_openai
from hydit.server.limits import MAX_UPLOAD
from hydit.server.service import GenerationService
from hydit.web.locale import LocaleMiddleware
from hydit.web.page import build_page, theme

SHARED_MEMORY = Path("/dev/shm")


@contextmanager
def page_cache(service: GenerationService) -> Iterator[None]:
    """Gradio serves whatever is in its cache, and by default every Gradio program on the machine shares one."""
    with scratch_folder("hydit-page-", None if service.results else SHARED_MEMORY) as folder:
        (folder / "cache").mkdir()
        os.environ["GRADIO_TEMP_DIR"] = str(folder / "cache")
        yield


def mount_page(app: FastAPI, service: GenerationService, language: str) -> None:
    app.add_middleware(LocaleMiddleware, language=language)
    gr.mount_gradio_app(
        app,
        build_page(service, language),
        "/",
        allowed_paths=[str(service.results)] if service.results else [],
        max_file_size=MAX_UPLOAD,
        theme=theme(),
        css_paths=Path(__file__).with_name("page.css"),
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
    )
    mount: Any = app.routes[-1]
    mount.app.add_exception_handler(HTTPException, refuse_as_openai)  # Every unknown path ends there.
