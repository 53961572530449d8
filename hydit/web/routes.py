"""Which of Gradio's routes are open. Among the others are some that relay any URL, take uploads or write files."""

import json
import re
from collections.abc import Iterator
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from hydit.server.limits import replaying
from hydit.server.replies import HttpError
from hydit.web.uploads import Uploads

_PAGE = r"|config/?|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+"
_FILE = r"file=([A-Za-z]:\\|(?:[A-Za-z]:)?/)[^/\\].*"
"""A path on this machine, and so neither a URL nor another host's share."""
_API = rf"info/?|app_id/?|openapi\.json|{_FILE}|upload_progress|queue/data|heartbeat/[\w-]+|call/(v2/)?generate/[\w-]+"
_OPEN = {
    "GET": re.compile(rf"/({_PAGE}|gradio_api/({_API}))"),
    "HEAD": re.compile(rf"/(|gradio_api/{_FILE})"),
    "POST": re.compile(r"/gradio_api/(upload|run/predict|queue/join|cancel|reset/?|(api|run|call(/v2)?)/generate/?)"),
}
"""Those that the page and the clients of `/generate` use."""


def _file_paths(value: Any) -> Iterator[object]:
    if isinstance(value, dict) and "path" in value:
        yield value["path"]
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _file_paths(member)


def _named_files(body: bytes) -> list[object]:
    """Gradio copies any argument that is shaped like one of its files, and downloads one whose path is a URL."""
    try:
        return list(_file_paths(json.loads(body)))
    except (ValueError, RecursionError):
        return []  # Gradio refuses it.


class GradioRoutesMiddleware:
    def __init__(self, app: ASGIApp, uploads: Uploads) -> None:
        self._app = app
        self._uploads = uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        method = scope.get("method", "")
        app = self._app
        if not (method in _OPEN and _OPEN[method].fullmatch(scope["path"])):
            app = HttpError(404, f"{method} {scope['path'][:80]}: Not Found").response()
        elif method == "POST" and scope["path"] != "/gradio_api/upload":
            body = await Request(scope, receive).body()
            receive = replaying(body, receive)
            if not all("://" not in str(path) and self._uploads.holds(path) for path in _named_files(body)):
                message = "a file is given as a URL or a path, and the server opens neither; send its bytes"
                app = HttpError(400, message).response()
        await app(scope, receive, send)
