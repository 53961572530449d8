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

from hydit.web.api import routes
from hydit.web.auth import Credentials, Guard
from hydit.web.listener import address
from hydit.web.locale import Locale
from hydit.web.page import build_page, theme
from hydit.web.replies import Refusal
from hydit.web.studio import Studio

log = logging.getLogger(__name__)

MAX_UPLOAD = "200mb"


def application(studio: Studio, language: str, credentials: Credentials | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(routes(studio))
    app.exception_handler(Refusal)(lambda _, refusal: refusal.response())
    app.add_middleware(Locale, language=language)
    if credentials:
        app.add_middleware(Guard, credentials=credentials)
    return gr.mount_gradio_app(
        app,
        build_page(studio, language),
        "/",
        allowed_paths=[str(studio.results)],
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
    def __init__(self, studio: Studio, language: str, credentials: Credentials | None) -> None:
        app = application(studio, language, credentials)
        # An open page holds a connection for as long as it lives, so a shutdown cannot wait for it.
        super().__init__(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
        self._queue = studio.queue

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own would raise the signal again afterwards, and so leave the cache behind."""
        self._queue.stop_all()
        logging.getLogger("uvicorn.error").disabled = True  # It would report each connection that is cut.
        self.should_exit = True


def serve(studio: Studio, listener: socket.socket, language: str, credentials: Credentials | None) -> None:
    # Gradio serves whatever is in its cache, and by default every Gradio program on the machine shares one.
    with tempfile.TemporaryDirectory(prefix="hydit-") as cache:
        os.environ["GRADIO_TEMP_DIR"] = cache
        server = Server(studio, language, credentials)
        log.info("%s", studio.description)
        print(f"Serving on {address(listener)}", flush=True)
        server.run([listener])
