"""What an operator sees of each request: an id, a line in the log, and Prometheus's counters."""

import logging
import re
import shlex
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hydit.server.customers import CUSTOMER
from hydit.server.queue import Queue, Ticket, new_id
from hydit.server.replies import status_of

log = logging.getLogger(__name__)


SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)


class Metrics:
    def __init__(self, queue: Queue, is_ready: Callable[[], bool]) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self._pictures = Counter("hydit_pictures", "Pictures made.", registry=registry)
        labels = ("customer", "model")
        self._customers_pictures = Counter("hydit_customer_pictures", "Pictures delivered.", labels, registry=registry)
        self._gpu = Counter("hydit_customer_gpu_seconds", "Time that a worker was held.", labels, registry=registry)
        self._requests = Counter("hydit_requests", "Requests answered.", ("route", "status"), registry=registry)
        self._waits = Histogram("hydit_wait_seconds", "Time in the queue.", buckets=SECONDS, registry=registry)
        self._runs = Histogram(
            "hydit_run_seconds", "Time from the queue to the result.", buckets=SECONDS, registry=registry
        )
        open_requests = Gauge("hydit_queue_open", "Requests that wait or run.", registry=registry)
        open_requests.set_function(lambda: len(queue.open_tickets()))
        Gauge("hydit_queue_size", "Requests of each customer that may wait.", registry=registry).set(queue.size)
        Gauge("hydit_ready", "1 if /readyz says so.", registry=registry).set_function(is_ready)

    def count_picture(self, ticket: Ticket, model: str) -> None:
        ticket.pictures += 1
        self._pictures.inc()
        self._customers_pictures.labels(ticket.customer or "", model).inc()

    def count_gpu_seconds(self, ticket: Ticket, model: str, seconds: float) -> None:
        ticket.gpu_seconds += seconds
        self._gpu.labels(ticket.customer or "", model).inc(seconds)

    def seen_by(self, customer: str | None) -> Any:
        """Return a collector of the metrics without other customers', or of them all."""
        families = list(self.registry.collect())
        for family in families if customer else ():
            family.samples = [one for one in family.samples if one.labels.get("customer", customer) == customer]
        return SimpleNamespace(collect=lambda: families)

    def record(
        self, request_id: str, route: str, status: int, since: float, customer: str | None, ticket: Ticket | None
    ) -> None:
        """`route` is one of a few fixed names, and `since` is when the request came."""
        now = time.perf_counter()
        times = f"total={now - since:.3f}s"
        self._requests.labels(route, status).inc()
        if ticket and ticket.started:
            waited = ticket.started - ticket.submitted
            ran = (ticket.ended or now) - ticket.started
            self._waits.observe(waited)
            self._runs.observe(ran)
            times += f" wait={waited:.3f}s run={ran:.3f}s"
        facts = dict(ticket.facts) if ticket else {}
        if ticket and facts:
            facts |= {"pictures": ticket.pictures, "gpu": f"{ticket.gpu_seconds:.3f}s"}
        for name, value in (facts | ({"customer": customer} if customer else {})).items():
            times += f" {name}={shlex.quote(str(value))}"
        clock = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        log.info("%s id=%s route=%s status=%d %s", clock, request_id, route, status, times)

    def follow(self, route: str, customer: str | None, submit: Callable[[], Ticket]) -> Ticket:
        """Count a request of Gradio's, whose HTTP status says nothing of the result."""
        since = time.perf_counter()
        try:
            ticket = submit()
        except Exception as error:
            self.record(new_id(), route, status_of(error), since, customer, None)
            raise
        ticket.future.add_done_callback(
            lambda _: self.record(new_id(), route, status_of(ticket.error()), since, customer, ticket)
        )
        return ticket


TICKET = "hydit.ticket"
"""The key under which a route leaves its ticket in the request's scope."""
STATUS = "hydit.status"
"""The same for the outcome of a stream, whose own status was sent before it was known."""
_PLAIN_ID = re.compile(r"[!-~]{1,200}")  # With no space, it cannot pass for other fields of the log.
POLLED = ("/livez", "/readyz", "/health", "/metrics")
_ROUTES = (
    "/v1/images/generations",
    "/v1/images/edits",
    "/v1/models",
    "/v1/loras",
    "/results",
    "/openapi.json",
    "/login",
    *POLLED,
)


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
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else new_id()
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
                self._metrics.record(
                    request_id, route, scope.get(STATUS, status), since, scope.get(CUSTOMER), scope.get(TICKET)
                )
