"""A pipeline in a Ray actor. Its methods return a HyditError and never raise one, so that Ray's errors mean a death."""

import logging
import os
from pathlib import Path
from typing import Any

from hydit.errors import HyditError, InputError
from hydit.host.home import HOME_VARIABLE
from hydit.pipeline import Pipeline
from hydit.tools.workers.monitor import RunMonitor, RunState, Work
from hydit.tools.workers.offer import Offer


class Worker:
    def __init__(self) -> None:
        self._current: tuple[str, RunMonitor] | None = None
        logging.getLogger("hydit").setLevel(logging.INFO)

    def load(self, folder: Path, hydit_home: Path, arguments: dict[str, Any]) -> tuple[int, Offer] | HyditError:
        """With its process id."""
        os.environ[HOME_VARIABLE] = str(hydit_home)
        try:
            os.chdir(folder)
        except OSError:
            return InputError(f"a worker has no folder {folder}; run from one that is the same on every machine")
        try:
            self._pipeline = Pipeline(**arguments)
        except HyditError as error:
            return error
        return os.getpid(), Offer.of(self._pipeline)

    def run(self, token: str, work: Work[Any]) -> tuple[Any, RunState] | HyditError:
        monitor = RunMonitor()
        self._current = (token, monitor)
        try:
            return monitor.perform(work, self._pipeline), monitor.state
        except HyditError as error:
            return error

    def poll(self, token: str, stop: bool) -> RunState | None:
        """On another thread, beside `run`. None if that run has yet to begin."""
        current = self._current
        if current is None or current[0] != token:
            return None
        _, monitor = current
        monitor.is_stopped = stop
        return monitor.state
