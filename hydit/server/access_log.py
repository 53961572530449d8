"""An id, a log line and a count for each HTTP request."""

import time
from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hydit.server.metrics import Metrics
from hydit.server.queue import new_id

TICKET = "hydit.ticket"
"""The key under which a route leaves its ticket in the request's scope."""
STATUS = "hydit.status"
"""The same for the outcome of a stream, whose own status was sent before it was known."""
POLLED = ("/livez", "/readyz", "/health", "/metrics")
_ROUTES = ("/v1/images/generations", "/v1/images/edits", "/v1/models", "/results", "/openapi.json", "/login", *POLLED)


class AccessLogMiddleware:
    """The page's own traffic and the routes that are polled are left out, unless they are refused."""

    def __init__(self, app: ASGIApp, metrics: Metrics, count_open: Callable[[int], None]) -> None:
        """`count_open` is given 1 as a request of the API begins, and -1 when its answer has been sent."""
        self._app = app
        self._metrics = metrics
        self._count_open = count_open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = new_id()
        since = time.perf_counter()
        route = next((route for route in _ROUTES if scope["path"].startswith(route)), "other")
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).append("x-request-id", request_id)
            await send(message)

        is_api = route not in ("other", *POLLED)
        self._count_open(is_api)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._count_open(-is_api)
            if is_api or (status >= 400 and route != "/readyz"):
                self._metrics.record(request_id, route, scope.get(STATUS, status), since, scope.get(TICKET))
