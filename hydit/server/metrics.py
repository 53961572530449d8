"""What an operator sees of each request: a line in the log, and Prometheus's counters."""

import logging
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from hydit.server.queue import Queue, Ticket, new_id
from hydit.server.statuses import status_of

log = logging.getLogger(__name__)

SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)


class Metrics:
    def __init__(self, queue: Queue, is_ready: Callable[[], bool]) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self.pictures = Counter("hydit_pictures", "Pictures made.", registry=registry)
        self._requests = Counter("hydit_requests", "Requests answered.", ("route", "status"), registry=registry)
        self._waits = Histogram("hydit_wait_seconds", "Time in the queue.", buckets=SECONDS, registry=registry)
        self._runs = Histogram(
            "hydit_run_seconds", "Time from the queue to the result.", buckets=SECONDS, registry=registry
        )
        open_requests = Gauge("hydit_queue_open", "Requests that wait or run.", registry=registry)
        open_requests.set_function(lambda: len(queue.open_tickets()))
        Gauge("hydit_queue_size", "Requests that may wait.", registry=registry).set(queue.size)
        Gauge("hydit_ready", "1 if /readyz says so.", registry=registry).set_function(is_ready)

    def record(self, request_id: str, route: str, status: int, since: float, ticket: Ticket | None = None) -> None:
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
        clock = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        log.info("%s id=%s route=%s status=%d %s", clock, request_id, route, status, times)

    def follow(self, route: str, submit: Callable[[], Ticket]) -> Ticket:
        """For Gradio's callers, whose HTTP status says nothing of the result."""
        since = time.perf_counter()
        try:
            ticket = submit()
        except Exception as error:
            self.record(new_id(), route, status_of(error), since)
            raise
        ticket.future.add_done_callback(
            lambda _: self.record(new_id(), route, status_of(ticket.error()), since, ticket)
        )
        return ticket
