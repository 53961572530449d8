"""The page and the routes as one application, and the loop that serves it."""

import logging
import os
import socket
import tempfile
from pathlib import Path
from types import FrameType

import gradio as gr
import uvicorn
from fastapi import FastAPI

from hydit.server.auth import AuthMiddleware, Credentials
from hydit.server.listener import address
from hydit.server.openai_api import routes
from hydit.server.replies import HttpError
from hydit.server.service import GenerationService
from hydit.web.locale import LocaleMiddleware
from hydit.web.page import build_page, theme

log = logging.getLogger(__name__)

MAX_UPLOAD = "200mb"


def application(service: GenerationService, language: str, credentials: Credentials | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(routes(service))
    app.exception_handler(HttpError)(lambda _, error: error.response())
    app.add_middleware(LocaleMiddleware, language=language)
    if credentials:
        app.add_middleware(AuthMiddleware, credentials=credentials)
    return gr.mount_gradio_app(
        app,
        build_page(service, language),
        "/",
        allowed_paths=[str(service.results)],
        max_file_size=MAX_UPLOAD,
        theme=theme(),
        css_paths=Path(__file__).with_name("page.css"),
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
    )


class Server(uvicorn.Server):
    def __init__(self, service: GenerationService, language: str, credentials: Credentials | None) -> None:
        app = application(service, language, credentials)
        # An open page holds a connection for as long as it lives, so a shutdown cannot wait for it.
        super().__init__(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
        self._queue = service.queue

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own would raise the signal again afterwards, and so leave the cache behind."""
        self._queue.stop_all()
        logging.getLogger("uvicorn.error").disabled = True  # It would report each connection that is cut.
        self.should_exit = True


def serve(service: GenerationService, listener: socket.socket, language: str, credentials: Credentials | None) -> None:
    # Gradio serves whatever is in its cache, and by default every Gradio program on the machine shares one.
    with tempfile.TemporaryDirectory(prefix="hydit-") as cache:
        os.environ["GRADIO_TEMP_DIR"] = cache
        server = Server(service, language, credentials)
        log.info("%s", service.description)
        print(f"Serving on {address(listener)}", flush=True)
        server.run([listener])
