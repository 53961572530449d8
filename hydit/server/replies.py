"""The HTTP status of each outcome, and refusals as OpenAI's clients read them. No visitor sees the server's folders."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import Receive, Scope, Send

from hydit.errors import InputError, StoppedError
from hydit.host.files import home
from hydit.messages import Message, PathText, as_message
from hydit.server.content_filter import FlaggedError
from hydit.server.queue import QueueFullError, ShuttingDownError

_FOLDERS = re.compile(r"(?<![\w/:.~-])/(?:[^\s/,;:()]+/)+")
_WINDOWS_FOLDERS = re.compile(r'(?<![\w\\])(?:[A-Za-z]:|\\)\\{1,3}(?:[^\\/:*?"<>|\n]+\\{1,2})+')
"""They lie on a drive or a share, and a `repr` doubles their backslashes."""


def _without_folders(text: str) -> str:
    if isinstance(text, PathText):
        return Path(text).name if Path(text).is_absolute() else text
    for known in (home().absolute(), Path.cwd()):  # These may have spaces in them.
        if known.name:
            text = text.replace(f"{known}{os.sep}", "")
    return _FOLDERS.sub("", _WINDOWS_FOLDERS.sub("", text))


def public(message: object, gettext: Callable[[str], str] = str) -> str:
    """A file goes by its name, even in the words of another library."""
    return as_message(message).translated(gettext, _without_folders)


WRONG_PASSWORD = Message("The user or the password is wrong. Reload the page to try again.")
HUNG_UP = 499  # nginx's status for a client that left.
_STATUSES = {InputError: 400, QueueFullError: 429, StoppedError: HUNG_UP, ShuttingDownError: 503}


def status_of(error: BaseException | None) -> int:
    if error is None:
        return 200
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


_RETRY = {"Retry-After": "5"}
_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="hydit", charset="UTF-8"'},
    408: {"Connection": "close"},
    429: _RETRY,
    503: _RETRY,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class HttpError(Exception):
    def __init__(self, status: int, message: object, param: str | None = None) -> None:
        """`param` is the field at fault."""
        super().__init__(message)
        self.status = status
        self.param = param
        self.kind = _TYPES.get(status, "invalid_request_error")
        self.code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        refusal = error if isinstance(error, HttpError) else cls(status_of(error), public(error))
        if isinstance(error, FlaggedError):
            refusal.kind = "image_generation_user_error"
            refusal.code = "moderation_blocked"
        return refusal

    def body(self) -> dict[str, Any]:
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": self.kind, "param": self.param, "code": self.code}}

    def response(self, for_browsers: str | None = None) -> JSONResponse:
        # The same request would fail in the same way, and OpenAI's clients would send it twice more.
        headers = _HEADERS.get(self.status, {"X-Should-Retry": "false"})
        return Refusal(self.body(), self.status, headers, for_browsers)


class Refusal(JSONResponse):
    """A browser that asks for a page gets the message as plain text."""

    def __init__(
        self, body: dict[str, Any], status: int, headers: Mapping[str, str] | None, for_browsers: str | None = None
    ) -> None:
        super().__init__(body, status, headers)
        self._text = PlainTextResponse(for_browsers or body["error"]["message"], status, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_for_a_page = Headers(scope=scope).get("accept", "").startswith("text/html")
        is_api = scope["path"].startswith("/v1/")
        await (self._text if is_for_a_page and not is_api else super().__call__)(scope, receive, send)
