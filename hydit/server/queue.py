"""The one bounded queue in front of the GPU. The page and both APIs wait in it, first come, first served."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from PIL import Image

from hydit.errors import HyditError, first_line
from hydit.host.activity import activity

log = logging.getLogger(__name__)

Value = TypeVar("Value")
POLL_SECONDS = 0.15


class QueueFullError(HyditError):
    """As many requests are waiting as may."""


class StoppedError(HyditError):
    """The visitor asked for no more."""


class Ticket(logging.Handler, Generic[Value]):
    """One piece of work, and how far it has come. It hears what hydit logs while the work runs."""

    def __init__(self, work: "Callable[[Ticket[Value]], Value]", worker: ThreadPoolExecutor) -> None:
        super().__init__()
        self.steps: tuple[int, int] | None = None
        self.preview: Image.Image | None = None
        self.activity = ""
        """The last word on loading, calibrating or building engines."""
        self.warnings: list[str] = []
        self._stopped = False
        self.future = worker.submit(self._run, work)

    def _run(self, work: "Callable[[Ticket[Value]], Value]") -> Value:
        logger = logging.getLogger("hydit")
        logger.addHandler(self)
        try:
            return work(self)
        except HyditError:
            raise
        except Exception as error:
            log.exception("A request failed.")
            raise HyditError(f"the request failed: {first_line(error)}") from None
        finally:
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self.warnings.append(record.getMessage())
        elif record.name == activity.name:
            self.activity = record.getMessage()

    def advance(self, done: int, total: int) -> None:
        self.steps = done, total
        self.check()

    def show(self, preview: Image.Image) -> None:
        self.preview = preview

    def check(self) -> None:
        if self._stopped:
            raise StoppedError("stopped")

    def stop(self) -> None:
        self._stopped = True
        self.future.cancel()

    async def waiting(self) -> AsyncIterator[None]:
        """Yields every so often until the work ends, holding no thread."""
        ended = asyncio.wrap_future(self.future)
        ended.add_done_callback(lambda future: future.cancelled() or future.exception())  # `result` reports it.
        while True:
            await asyncio.wait([ended], timeout=POLL_SECONDS)
            if ended.done():
                return
            yield

    def result(self) -> Value:
        if self.future.cancelled():
            raise StoppedError("stopped")
        return self.future.result()


class Queue:
    """All work runs on one thread, so engines and CUDA graphs never meet another."""

    def __init__(self, size: int) -> None:
        """`size` requests may wait behind the one that runs."""
        self.size = size
        self._worker = ThreadPoolExecutor(1, "hydit")
        self._lock = threading.Lock()
        self._tickets: list[Ticket] = []

    def open_tickets(self) -> list[Ticket]:
        return [ticket for ticket in self._tickets if not ticket.future.done()]

    def submit(self, work: Callable[[Ticket[Value]], Value]) -> Ticket[Value]:
        with self._lock:
            ahead = self.open_tickets()
            if len(ahead) > self.size:
                raise QueueFullError(f"the queue is full, with {self.size} waiting; try again shortly")
            ticket = Ticket(work, self._worker)
            self._tickets = [*ahead, ticket]
        return ticket

    def ahead_of(self, ticket: Ticket) -> int:
        tickets = self.open_tickets()
        return tickets.index(ticket) if ticket in tickets else 0

    def stop_all(self) -> None:
        for ticket in reversed(self.open_tickets()):
            ticket.stop()
