"""How far a piece of work on a pipeline has come, and the means to stop it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from PIL import Image

from hydit.errors import HyditError, StoppedError, first_line
from hydit.host.activity import activity, watching
from hydit.pipeline import Pipeline

log = logging.getLogger(__name__)

Value = TypeVar("Value")
Work = Callable[[Pipeline, "RunMonitor"], Value]
"""For a Ray worker, it must pickle."""


@dataclass
class RunState:
    part: int = 0
    """Which of the work's requests is running."""
    steps: tuple[int, int] | None = None
    preview: Image.Image | None = None
    previews: int = 0
    """How many there have been."""
    activity: str = ""
    """The last word on loading, calibrating or building engines."""
    warnings: list[str] = field(default_factory=list)


class RunMonitor(logging.Handler):
    """It hears what hydit logs on the thread that does the work."""

    def __init__(self) -> None:
        super().__init__()
        self.state = RunState()
        self.is_stopped = False
        self._thread: int | None = None

    def perform(self, work: Work[Value], pipeline: Pipeline) -> Value:
        """Raises nothing but a HyditError."""
        logger = logging.getLogger("hydit")
        self._thread = threading.get_ident()
        logger.addHandler(self)
        try:
            with watching(lambda *_: self.check()):
                return work(pipeline, self)
        except HyditError:
            raise
        except Exception as error:
            log.exception("A request failed.")
            raise HyditError(f"the request failed: {first_line(error)}") from None
        finally:
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread != self._thread:
            return
        if record.levelno == logging.WARNING and record.getMessage() not in self.state.warnings:
            self.state.warnings.append(record.getMessage())
        elif record.name == activity.name:
            self.state.activity = record.getMessage()

    def advance(self, done: int, total: int) -> None:
        self.state.steps = (done, total)
        self.check()

    def show(self, preview: Image.Image) -> None:
        self.state.preview = preview
        self.state.previews += 1

    def check(self) -> None:
        if self.is_stopped:
            raise StoppedError("stopped")
