"""Slow, one-time work, such as building engines: saying what it is, showing how far it is, and stopping it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hydit.messages import Message

activity = logging.getLogger("hydit.activity")
"""The page shows its latest line to whoever is waiting."""

Watcher = Callable[[int, int], object]
"""Is told how many parts of the present task are done, and of how many. An exception from it stops the work."""

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


class _Stopping(BaseException):
    """Carries a watcher's exception past all that would take it for a backend's failure, and try another."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def announce(template: str, /, **values: object) -> None:
    """Say what slow work begins. The arguments are those of a `Message`."""
    activity.info(Message(template, **values))


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    except _Stopping as stopping:
        raise stopping.error from None
    finally:
        _watcher.reset(token)


def report_progress(done: int, total: int) -> None:
    """Call it often, and only where the work can be left and begun again."""
    watcher = _watcher.get()
    try:
        if watcher:
            watcher(done, total)
    except Exception as error:
        raise _Stopping(error) from None
