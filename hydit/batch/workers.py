"""Rows spread over Ray actors, each with a pipeline. Pictures come back to the driver, which alone writes files."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from hydit.batch.plan import Row
from hydit.batch.run import Outcome, attempt
from hydit.errors import HyditError, InputError, first_line
from hydit.host.home import HOME_VARIABLE, home
from hydit.pipeline import Pipeline
from hydit.request.request import Request

log = logging.getLogger(__name__)

WAIT_SECONDS = 120  # Seconds.
TRIES = 3
"""How often a worker may die on one row, or while loading."""


class Worker:
    def load(self, folder: Path, hydit_home: Path, arguments: dict[str, Any]) -> str | HyditError:
        os.environ[HOME_VARIABLE] = str(hydit_home)
        try:
            os.chdir(folder)
        except OSError:
            return InputError(f"a worker has no folder {folder}; run from one that is the same on every machine")
        try:
            self._pipeline = Pipeline(**arguments)
        except HyditError as error:
            return error
        return f"Process {os.getpid()}: {self._pipeline}"

    def make(self, request: Request) -> Outcome:
        return attempt(self._pipeline, request)


def _resources(count: int, device: str | None) -> dict[str, int]:
    """What each worker reserves."""
    if device not in (None, "cpu", "cuda"):
        raise InputError(
            f"--device {device} names one GPU, and Ray gives each worker its own; use CUDA_VISIBLE_DEVICES"
        )
    total = ray.cluster_resources()
    kind = "GPU" if device == "cuda" or (device is None and total.get("GPU")) else "CPU"
    there = int(total.get(kind, 0))
    if count > there:
        raise InputError(f"--workers is {count}, and the cluster has {there} {kind}s; ask for no more than that")
    return {"num_cpus": 1, "num_gpus": int(kind == "GPU")}


class RayWorkerPool:
    """A worker has one row at a time, so that its death is laid to that row alone."""

    def __init__(self, count: int, arguments: dict[str, Any]) -> None:
        self._actor_class = ray.remote(Worker).options(**_resources(count, arguments["device"]))
        self._arguments = arguments
        self._idle: list[Any] = []
        self._loading: dict[Any, Any] = {}
        self._busy: dict[Any, tuple[Any, Row, int]] = {}
        self._pending: deque[tuple[Row, int]] = deque()
        self._count = count
        self._lost_loading = 0
        for _ in range(count):
            self._start_worker()

    def _start_worker(self) -> None:
        """A worker gets no row until it has loaded, so one that finds no machine holds nothing up."""
        actor = self._actor_class.remote()
        self._loading[actor.load.remote(Path.cwd(), home(), self._arguments)] = actor

    def __call__(self, rows: Iterator[Row]) -> Iterator[tuple[Row, Outcome]]:
        while True:
            row = None if self._pending else next(rows, None)
            if row:
                self._pending.append((row, 1))
            if self._pending and self._idle:
                yield from self._dispatch(*self._pending.popleft())
            elif self._pending or self._busy:
                replies, _ = ray.wait([*self._busy, *self._loading], timeout=WAIT_SECONDS)
                for reply in replies:
                    if reply in self._busy:
                        yield from self._collect(reply)
                    else:
                        self._finish_loading(reply)
                if not (replies or self._busy or self._idle):
                    log.warning("No worker is ready yet: they are loading, or the cluster has no GPU free.")
            else:
                return

    def _dispatch(self, row: Row, tries: int) -> list[tuple[Row, Outcome]]:
        try:
            request = row.request.opened()  # So that workers need not see the pictures' files.
        except InputError as error:
            return [(row, str(error))]
        actor = self._idle.pop()
        self._busy[actor.make.remote(request)] = actor, row, tries
        return []

    def _collect(self, reply: Any) -> list[tuple[Row, Outcome]]:
        actor, row, tries = self._busy.pop(reply)
        try:
            outcome = ray.get(reply)
        except RayError as error:
            log.warning("A worker died on line %d. Starting another.", row.line)
            ray.kill(actor)
            self._start_worker()
            if tries == TRIES:
                return [(row, f"{TRIES} workers died on it: {first_line(error)}")]
            self._pending.append((row, tries + 1))
            return []
        self._idle.append(actor)
        return [(row, outcome)]

    def _finish_loading(self, reply: Any) -> None:
        actor = self._loading.pop(reply)
        try:
            description = ray.get(reply)
        except RayError as error:
            self._lost_loading += 1
            if isinstance(error, RayTaskError) or self._lost_loading == TRIES * self._count:
                cause = first_line(getattr(error, "cause", None) or error)
                raise HyditError(
                    f"workers cannot load the model ({cause}); run `hydit doctor` on each machine"
                ) from error
            self._start_worker()
            return
        if isinstance(description, HyditError):
            raise description
        log.info("%s", description)
        self._idle.append(actor)
        self._lost_loading = 0
