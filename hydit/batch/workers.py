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
from hydit.pipeline import Pipeline
from hydit.request import Request

log = logging.getLogger(__name__)

PATIENCE = 120  # Seconds.
TRIES = 3
"""How often a worker may die on one row, or while loading."""


class Worker:
    def load(self, folder: Path, arguments: dict[str, Any]) -> str | HyditError:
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


def _share(count: int, device: str | None) -> dict[str, int]:
    """What each worker reserves."""
    if device not in (None, "cpu", "cuda"):
        raise InputError(
            f"--device {device} names one GPU, and Ray gives each worker its own; use CUDA_VISIBLE_DEVICES"
        )
    total = ray.cluster_resources()
    kind = "GPU" if device == "cuda" or (device is None and total.get("GPU")) else "CPU"
    if count > (there := int(total.get(kind, 0))):
        raise InputError(f"--workers is {count}, and the cluster has {there} {kind}s; ask for no more than that")
    return {"num_cpus": 1, "num_gpus": int(kind == "GPU")}


class Crew:
    """A worker has one row at a time, so that its death is laid to that row alone."""

    def __init__(self, count: int, arguments: dict[str, Any]) -> None:
        self._kind, self._arguments = ray.remote(Worker).options(**_share(count, arguments["device"])), arguments
        self._idle: list[Any] = []
        self._loading: dict[Any, Any] = {}
        self._busy: dict[Any, tuple[Any, Row, int]] = {}
        self._again: deque[tuple[Row, int]] = deque()
        self._count, self._lost_loading = count, 0
        for _ in range(count):
            self._hire()

    def _hire(self) -> None:
        """A worker gets no row until it has loaded, so one that finds no machine holds nothing up."""
        actor = self._kind.remote()
        self._loading[actor.load.remote(Path.cwd(), self._arguments)] = actor

    def __call__(self, rows: Iterator[Row]) -> Iterator[tuple[Row, Outcome]]:
        while True:
            if not self._again and (row := next(rows, None)):
                self._again.append((row, 1))
            if self._again and self._idle:
                yield from self._hand_out(*self._again.popleft())
            elif self._again or self._busy:
                replies, _ = ray.wait([*self._busy, *self._loading], timeout=PATIENCE)
                for reply in replies:
                    yield from self._collect(reply) if reply in self._busy else self._welcome(reply)
                if not (replies or self._busy or self._idle):
                    log.warning("No worker is ready yet: they are loading, or the cluster has no GPU free.")
            else:
                return

    def _hand_out(self, row: Row, tries: int) -> list[tuple[Row, Outcome]]:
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
            self._hire()
            if tries == TRIES:
                return [(row, f"{TRIES} workers died on it: {first_line(error)}")]
            self._again.append((row, tries + 1))
            return []
        self._idle.append(actor)
        return [(row, outcome)]

    def _welcome(self, reply: Any) -> list[tuple[Row, Outcome]]:
        actor = self._loading.pop(reply)
        try:
            greeting = ray.get(reply)
        except RayError as error:
            self._lost_loading += 1
            if isinstance(error, RayTaskError) or self._lost_loading == TRIES * self._count:
                cause = first_line(getattr(error, "cause", None) or error)
                raise HyditError(
                    f"workers cannot load the model ({cause}); run `hydit doctor` on each machine"
                ) from error
            self._hire()
            return []
        if isinstance(greeting, HyditError):
            raise greeting
        log.info("%s", greeting)
        self._idle.append(actor)
        self._lost_loading = 0
        return []
