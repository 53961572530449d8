"""Limits on every request's body: its size, the time that it takes to come, and the memory of all bodies together."""

import asyncio
import re
import time
from collections import Counter
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hydit.server.customers import CUSTOMER
from hydit.server.replies import HUNG_UP, HttpError

MB = 1_000_000
MAX_UPLOAD = 200 * MB
IN_MEMORY = 300 * MB
"""For the bodies of all of one customer's requests that are being read, or that wait for their answer."""
ARRIVING = 2 * (MAX_UPLOAD + MB)
"""For the page's uploads that are on their way."""
MAX_JSON_MARKS = 100_000  # A body of nothing but empty lists would take 30 times its size once parsed.
MAX_WIDE_TEXT = MB  # One emoji makes Python store every character of its string in four bytes.
STALL_SECONDS = 30.0
BODY_SECONDS = 600.0


@dataclass(frozen=True)
class _Limit:
    size: int
    goes_to_disk: bool = False


_LIMITS = {
    "/v1/images/": _Limit(100 * MB),
    "/gradio_api/upload": _Limit(MAX_UPLOAD + MB, goes_to_disk=True),
    "/gradio_api/": _Limit(10 * MB),
    "/": _Limit(MB),
}
"""By the start of the path. The first that fits applies."""


_TAKES_FORMS = "/gradio_api/upload"
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_WIDE = re.compile(rb"[\x80-\xff]|\\u(?!00)")


def require_modest_json(data: bytes | bytearray) -> None:
    """Refuse a body that would take far more time or memory to parse than its size suggests."""
    if sum(data.count(mark) for mark in (b",", b"[", b"{", b'"')) > MAX_JSON_MARKS:
        raise HttpError(413, f"the body has more than {MAX_JSON_MARKS:,} commas, brackets and quotes; send less")
    spans = (match.span() for match in _JSON_STRING.finditer(data))
    if sum(end - start for start, end in spans if _WIDE.search(data, start, end)) > MAX_WIDE_TEXT:
        raise HttpError(413, f"the body has more than {MAX_WIDE_TEXT:,} bytes of text; send less")


class JsonLimitMiddleware:
    """Gradio parses a body as JSON whatever its stated type, so each is read and judged first."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD") or scope["path"].startswith("/v1/images/"):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        is_form = request.headers.get("content-type", "").startswith("multipart/form-data")
        if is_form and scope["path"].startswith(_TAKES_FORMS):
            return await self._app(scope, receive, send)
        body = await request.body()
        require_modest_json(body)
        await self._app(scope, replaying(body, receive), send)


def replaying(body: bytes, receive: Receive) -> Receive:
    """Return what gives an application a body that has already been read."""
    unread = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


class BodyLimitMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.held: Counter[tuple[str | None, bool]] = Counter()
        """The bytes of open requests, by their customer and by whether they go to disk."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = _Exchange(self, scope, receive, send)
        try:
            exchange.require_room(int(Headers(scope=scope).get("content-length", 0)))
            await self._app(scope, exchange.receive, exchange.send)
        except HttpError as error:
            exchange.refusal = error
        except Exception:
            if not (exchange.refusal or exchange.was_cut):  # Each framework has its own error for a body that ends.
                raise
        finally:
            self.held[exchange.account] -= exchange.held
        if exchange.was_cut:
            exchange.refusal = HttpError(HUNG_UP, "the client left")
        if exchange.refusal and not exchange.has_answered:
            await exchange.refusal.response()(scope, receive, send)


class _Exchange:
    """To the application, a body that is refused looks like a client that left. Its answer to that is dropped."""

    def __init__(self, owner: BodyLimitMiddleware, scope: Scope, receive: Receive, send: Send) -> None:
        self.refusal: HttpError | None = None
        self.was_cut = False
        self.has_answered = False
        self.held = 0
        self._owner = owner
        self._receive = receive
        self._send = send
        self._limit = next((limit for start, limit in _LIMITS.items() if scope["path"].startswith(start)), _LIMITS["/"])
        self.account = (scope.get(CUSTOMER), self._limit.goes_to_disk)
        self._is_whole = False
        self._deadline = time.monotonic() + BODY_SECONDS

    def require_room(self, more: int) -> None:
        if self.held + more > self._limit.size:
            raise HttpError(413, f"the body is past the limit of {self._limit.size:,} bytes; send less")
        room = ARRIVING if self._limit.goes_to_disk else IN_MEMORY
        if self.held + more > MB and self._owner.held[self.account] + more > room:
            raise HttpError(429, "the server holds as many large requests as it can; try again shortly")

    async def receive(self) -> Message:
        if self._is_whole:
            return await self._receive()
        if self.refusal is None:
            try:
                return await self._next_part()
            except TimeoutError:
                self.refusal = HttpError(408, "the body stopped coming; send the request again")
            except HttpError as error:
                self.refusal = error
        return {"type": "http.disconnect"}

    async def _next_part(self) -> Message:
        async with asyncio.timeout(min(STALL_SECONDS, self._deadline - time.monotonic())):
            message = await self._receive()
        size = len(message.get("body", b""))
        self.require_room(size)
        self.held += size
        self._owner.held[self.account] += size
        self.was_cut = message["type"] == "http.disconnect"
        self._is_whole = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if self.has_answered or not (self.refusal or self.was_cut):
            self.has_answered = True
            await self._send(message)
