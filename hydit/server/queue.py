"""The one bounded queue in front of the GPUs. The page and both APIs wait in it, a batch at a time."""

import asyncio
import itertools
import logging
import secrets
import threading
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from hydit.errors import HyditError, StoppedError, first_line
from hydit.messages import Message
from hydit.workers.local import RunMonitor

log = logging.getLogger(__name__)

Value = TypeVar("Value")
POLL_SECONDS = 0.15


class QueueFullError(HyditError):
    """As many requests are waiting as may."""


class ShuttingDownError(HyditError):
    def __init__(self) -> None:
        super().__init__(Message("the server is shutting down; try again shortly"))


def new_id() -> str:
    return f"req_{secrets.token_hex(8)}"


class Ticket(RunMonitor, Generic[Value]):
    """One piece of work, from waiting to its result."""

    def __init__(
        self, work: "Callable[[Ticket], Any]", finish: Callable[[Any], Value], turns: int, customer: str | None
    ) -> None:
        super().__init__()
        self.customer = customer
        self.future: Future[Value] = Future()
        self.submitted = time.perf_counter()
        self.started: float | None = None
        self.ended: float | None = None
        self.turn = 0
        """Which of its turns it is at, from 0."""
        self.facts: dict[str, object] = {}
        """What the log says of it."""
        self.pictures = 0
        self.gpu_seconds = 0.0
        self._turns = turns
        self._stages: tuple[Callable[[Ticket], Any], Callable[[Any], Value]] | None = (work, finish)
        self._reason: HyditError = StoppedError("stopped")

    def run(self, queue_again: "Callable[[Ticket], None]", finishers: ThreadPoolExecutor) -> None:
        """Take one turn, and then go to the back of its customer's line if there are more."""
        stages = self._stages
        self._stages = None
        if stages is None or not (self.turn or self.future.set_running_or_notify_cancel()):
            return
        work, finish = stages
        self.started = self.started or time.perf_counter()
        try:
            self.check()
            made = work(self)
            self.check()
        except Exception as error:
            self._fail(error)
            return
        if self.turn + 1 == self._turns:
            finishers.submit(self._finish, finish, made)
        else:
            self.turn += 1
            self._stages = stages
            queue_again(self)

    def _finish(self, finish: Callable[[Any], Value], made: Any) -> None:
        try:
            value = finish(made)
        except Exception as error:
            self._fail(error)
        else:
            self.ended = time.perf_counter()
            self.future.set_result(value)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, HyditError):
            log.error("A request failed.", exc_info=not isinstance(error, OSError))
            error = HyditError(
                "the request failed: {error}", error=getattr(error, "strerror", None) or first_line(error)
            )
        traceback.clear_frames(error.__traceback__)  # They hold its pictures.
        self.ended = time.perf_counter()
        self.future.set_exception(error)

    def stop(self, reason: HyditError | None = None) -> None:
        """`result` raises `reason`, or else a StoppedError."""
        self._reason = reason or self._reason
        self.is_stopped = True
        if self.future.cancel():
            self._stages = None  # Its line keeps a cancelled ticket until its turn.

    async def waiting(self) -> AsyncIterator[None]:
        """Yields every so often until the work ends, holding no thread."""
        ended = asyncio.wrap_future(self.future)
        ended.add_done_callback(lambda future: future.cancelled() or future.exception())  # `result` reports it.
        while True:
            await asyncio.wait([ended], timeout=POLL_SECONDS)
            if ended.done():
                return
            yield

    def error(self) -> BaseException | None:
        """Waits for the end."""
        try:
            error = self.future.exception()
        except CancelledError:
            return self._reason
        return self._reason if isinstance(error, StoppedError) else error

    def result(self) -> Value:
        error = self.error()
        if error:
            raise error
        return self.future.result()


class Queue:
    """Each customer has a line, and the lines take turns.

    Each worker's work runs on one thread. Results are encoded and saved on others, while the next work runs.
    """

    def __init__(self, size: int, workers: int = 1) -> None:
        """`size` requests of each customer may wait behind those that run."""
        self.size = size
        self.is_closed = False
        self._workers = workers
        self._threads = ThreadPoolExecutor(workers, "hydit")
        self._finishers = ThreadPoolExecutor(workers, "hydit-finish")
        self._lock = threading.RLock()
        self._tickets: list[Ticket] = []
        self._lines: dict[str | None, deque[Ticket]] = defaultdict(deque)
        self._last_turns: dict[str | None, int] = defaultdict(int)
        self._turns = itertools.count(1)

    def open_tickets(self, customer: str | None = None) -> list[Ticket]:
        """Return a customer's, or else everyone's."""
        return [one for one in self._tickets if customer in (None, one.customer) and not one.future.done()]

    def require_room(self, customer: str | None = None) -> None:
        if self.is_closed:
            raise ShuttingDownError
        if len(self.open_tickets(customer)) >= self.size + self._workers:
            raise QueueFullError("the queue is full, with {size} waiting; try again shortly", size=self.size)

    def submit(
        self,
        work: Callable[[Ticket], Any],
        finish: Callable[[Any], Any] = lambda made: made,
        turns: int = 1,
        customer: str | None = None,
    ) -> Ticket:
        """`work` is called once in each turn, and `finish` is given its last result."""
        with self._lock:
            self.require_room(customer)
            ticket = Ticket(work, finish, turns, customer)
            self._tickets = [*self.open_tickets(), ticket]
            self._line_up(ticket)
        return ticket

    def _line_up(self, ticket: Ticket) -> None:
        with self._lock:
            self._lines[ticket.customer].append(ticket)
            self._threads.submit(self._serve_next)

    def _serve_next(self) -> None:
        """The turn goes to the customer who has been without one for longest."""
        with self._lock:
            customer = min((name for name, line in self._lines.items() if line), key=self._last_turns.__getitem__)
            ticket = self._lines[customer].popleft()
            if not ticket.future.cancelled():
                self._last_turns[customer] = next(self._turns)
        ticket.run(self._line_up, self._finishers)

    def ahead_of(self, ticket: Ticket) -> int:
        """Return about how many will run before it."""
        tickets = self.open_tickets()
        if ticket not in tickets or ticket.started is not None:
            return 0
        place = [one for one in tickets if one.customer == ticket.customer].index(ticket)
        others = Counter(one.customer for one in tickets if one.customer != ticket.customer)
        return place + sum(min(count, place + 1) for count in others.values())

    def close(self, stop_running: bool) -> None:
        """Refuse new work, and that which waits."""
        with self._lock:
            self.is_closed = True
        for ticket in reversed(self.open_tickets()):
            if stop_running or not ticket.future.running():
                ticket.stop(ShuttingDownError())
