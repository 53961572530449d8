"""The HTTP status of each outcome. Gradio's callers are logged under them too."""

from hydit.errors import InputError, StoppedError
from hydit.server.queue import QueueFullError, ShuttingDownError

HUNG_UP = 499  # nginx's status for a client that left.
_STATUSES = {InputError: 400, QueueFullError: 429, StoppedError: HUNG_UP, ShuttingDownError: 503}


def status_of(error: BaseException | None) -> int:
    if error is None:
        return 200
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
