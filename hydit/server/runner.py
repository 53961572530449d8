"""The loop that serves an application: its guards, its readiness, and how it ends."""

import asyncio
import logging
import signal
import socket
import threading
import time
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hydit.server import limits
from hydit.server.access import Accounts, OriginMiddleware, SignedLinks, address
from hydit.server.customers import Credentials, CustomerRouter, customer_names
from hydit.server.metrics import AccessLogMiddleware
from hydit.server.queue import ShuttingDownError
from hydit.server.replies import HttpError, public
from hydit.server.service import GenerationService

log = logging.getLogger(__name__)

LAST_ANSWER_SECONDS = 30  # For a client to take its picture, once the server has nothing else to do but exit.


class Doors(NamedTuple):
    """Who may come in."""

    accounts: Sequence[Credentials] = ()
    monitor: Credentials | None = None
    host_names: Sequence[str] = ()
    origins: Sequence[str] = ()


class Server(uvicorn.Server):
    def __init__(
        self,
        service: GenerationService,
        make_app: Callable[[GenerationService], Any],
        doors: Doors,
        say: Callable[[object], str] = public,
    ) -> None:
        """`make_app` gives the application of one customer's service, and `say` words a refusal in its language."""
        self.services = service.for_customers(customer_names(doors.accounts))
        links = SignedLinks({name: own.results for name, own in self.services.items()})
        accounts = Accounts(doors.accounts, links, doors.monitor)
        origins = doors.origins
        app: ASGIApp = CustomerRouter({name: make_app(own) for name, own in self.services.items()})
        app = limits.JsonLimitMiddleware(app)
        if doors.accounts:
            app = accounts.identifying(limits.BodyLimitMiddleware(accounts.guarding(app, say)))
        else:
            app = limits.BodyLimitMiddleware(app)
        app = OriginMiddleware(app, doors.host_names, bool(doors.accounts), origins)
        if origins:  # It answers preflights by itself, and they carry no password.
            shown = ["x-request-id", "retry-after"]
            app = CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=shown)
        app = AccessLogMiddleware(app, service.metrics, self._count_open)
        # An open page holds a connection for as long as it lives, so a shutdown cannot wait for it.
        super().__init__(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
        self.failure: BaseException | None = None
        self._queue = service.queue
        self._starting = service.start()
        self.on_ready: Callable[[], object] = lambda: None
        """It is called once, when a worker has warmed up."""
        self._has_started = False
        self._signals: list[int] = []
        self._open_requests = 0
        self._idle_since: float | None = None
        self._silent_since: dict[Any, tuple[object, float]] = {}

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own would cut requests short, and raise the signal again afterwards."""
        self._signals.append(sig)

    async def on_tick(self, counter: int) -> bool:
        self._close_silent_connections()
        if not self._has_started and self._starting.future.done():
            self._report_start()
        if (self._signals or self.failure) and self._has_drained():
            logging.getLogger("uvicorn.error").disabled = True  # It would report each connection that is cut.
            self.should_exit = True
        return await super().on_tick(counter)

    def _count_open(self, change: int) -> None:
        self._open_requests += change

    def _report_start(self) -> None:
        self._has_started = True
        error = self._starting.error()
        if error is None:
            self.on_ready()
        elif not isinstance(error, ShuttingDownError):
            self.failure = error

    def _has_drained(self) -> bool:
        """One SIGTERM, or Windows' Ctrl-Break, lets running requests finish. Ctrl-C or a second signal stops them."""
        is_urgent = len(self._signals) != 1 or signal.SIGINT in self._signals
        if not self._queue.is_closed and not is_urgent:
            log.info("Finishing what runs, and refusing the rest.")
        self._queue.close(stop_running=is_urgent or not self._starting.future.done())
        if self._queue.open_tickets():
            return False
        self._idle_since = self._idle_since or time.monotonic()
        idle = time.monotonic() - self._idle_since
        return not self._open_requests or idle > (1 if is_urgent else LAST_ANSWER_SECONDS)

    def _close_silent_connections(self) -> None:
        """Uvicorn waits for ever for the rest of a request's headers, or of a body that has been refused."""
        now = time.monotonic()
        silent = {}
        for connection in list(self.server_state.connections):
            cycle = getattr(connection, "cycle", None)
            if cycle is None or cycle.response_complete:
                last_cycle, since = self._silent_since.get(connection, (cycle, now))
                silent[connection] = (cycle, since if last_cycle is cycle else now)
                if now - silent[connection][1] > limits.STALL_SECONDS:
                    connection.transport.close()
        self._silent_since = silent


async def _still_loading(scope: Scope, receive: Receive, send: Send) -> None:
    is_live = scope["path"] == "/livez"
    reply = JSONResponse({"status": "ok"}) if is_live else HttpError(503, "the model is loading").response()
    await reply(scope, receive, send)


@contextmanager
def answering_meanwhile(listener: socket.socket) -> Iterator[None]:
    """Answer /livez, and refuse all else with 503, while the model downloads and loads."""
    server = uvicorn.Server(uvicorn.Config(_still_loading, log_level="error", lifespan="off", ws="none"))

    def answer(copy: socket.socket) -> None:
        # Windows' usual loop would tie the socket to itself for good, and the real server could not take it over.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(server.serve([copy]))

    thread = threading.Thread(target=answer, args=(listener.dup(),), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def serve(server: Server, service: GenerationService, listener: socket.socket, opens_browser: bool = False) -> None:
    def announce() -> None:
        url = address(listener)
        print(f"Serving on {url}", flush=True)
        if opens_browser:
            own_url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
            threading.Thread(target=webbrowser.open, args=(own_url,), daemon=True).start()

    log.info("%s", service.info.description)
    server.on_ready = announce
    try:
        server.run([listener])
    finally:
        service.queue.close(stop_running=True)
    if server.failure:
        raise server.failure
