"""Ray actors, each with a pipeline. One that dies is replaced, and its work is done again."""

import logging
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from hydit.errors import HyditError, InputError, StoppedError, first_line, require_at_most
from hydit.host.files import HOME_VARIABLE, home
from hydit.messages import Message, warn
from hydit.pipeline import Pipeline
from hydit.workers.local import PipelineInfo, RunMonitor, RunState, Value, Work, WorkersDiedError

log = logging.getLogger(__name__)


class Worker:
    """A pipeline in an actor. Its methods return a HyditError, and raise none, so that Ray's errors mean a death."""

    def __init__(self) -> None:
        self._current: tuple[str, RunMonitor] | None = None
        logging.getLogger("hydit").setLevel(logging.INFO)

    def load(self, folder: Path, hydit_home: Path, arguments: dict[str, Any]) -> tuple[int, PipelineInfo] | HyditError:
        """Load the pipeline, and return its description with the process id."""
        os.environ[HOME_VARIABLE] = str(hydit_home)
        try:
            os.chdir(folder)
        except OSError:
            return InputError(
                "a worker has no folder {folder}; run from one that is the same on every machine", folder=folder
            )
        try:
            self._pipeline = Pipeline(**arguments)
        except HyditError as error:
            return error
        return os.getpid(), PipelineInfo.of(self._pipeline)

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


POLL_SECONDS = 0.15
PATIENCE_SECONDS = 120  # Before saying that no worker is ready.
TRIES = 3
"""How often a worker may die on one piece of work, or while loading."""


def _resources(count: int, device: str | None) -> dict[str, int]:
    """Return what each worker reserves."""
    if device not in (None, "cpu", "cuda"):
        raise InputError(
            "--device {device} names one GPU, and Ray gives each worker its own; use CUDA_VISIBLE_DEVICES",
            device=device,
        )
    total = ray.cluster_resources()
    kind = "GPU" if device == "cuda" or (device is None and total.get("GPU")) else "CPU"
    require_at_most("--workers", count, int(total.get(kind, 0)), Message("the cluster has no more {kind}s", kind=kind))
    return {"num_cpus": 1, "num_gpus": int(kind == "GPU")}


class RayWorkerPool:
    """A worker has one piece of work at a time, so that its death is laid to that alone. Close it before Ray ends."""

    def __init__(self, count: int, arguments: dict[str, Any], warm_up: Work[None] | None = None) -> None:
        """`arguments` are a `Pipeline`'s. Each worker does `warm_up` before any other work."""
        self.count = count
        self._actor_class = ray.remote(Worker).options(max_concurrency=2, **_resources(count, arguments["device"]))
        self._arguments = arguments
        self._warm_up = warm_up
        self._info: PipelineInfo | None = None
        self._failure: HyditError | None = None
        self._ready: set[Any] = set()
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._loaders: list[threading.Thread] = []
        self._last_warning = time.monotonic()
        for _ in range(count):
            self._start_worker()

    def close(self) -> None:
        """Whatever still waits on a worker ends with a StoppedError."""
        self._failure = StoppedError("the workers have been stopped")
        for loader in self._loaders:
            loader.join()

    @property
    def is_ready(self) -> bool:
        return bool(self._ready) and self._failure is None

    @property
    def info(self) -> PipelineInfo:
        """Waits for the first worker to load."""
        while self._info is None:
            self._keep_waiting()
            time.sleep(POLL_SECONDS)
        return self._info

    def run(self, work: Work[Value], monitor: RunMonitor) -> Value:
        for _ in range(TRIES):
            actor = self._take_idle(monitor)
            try:
                return self._run_on(actor, work, monitor)
            except RayError as error:
                cause = first_line(error)
                warn("A worker died. Starting another.")
                self._ready.discard(actor)
                ray.kill(actor)
                self._start_worker()
            finally:
                if actor in self._ready:
                    self._idle.put(actor)
        raise WorkersDiedError("{tries} workers died on it: {cause}", tries=TRIES, cause=cause)

    def _take_idle(self, monitor: RunMonitor) -> Any:
        while True:
            monitor.check()
            self._keep_waiting()
            try:
                return self._idle.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue

    def _keep_waiting(self) -> None:
        if self._failure:
            raise self._failure
        if self._ready:
            self._last_warning = time.monotonic()
        elif time.monotonic() - self._last_warning > PATIENCE_SECONDS:
            self._last_warning = time.monotonic()
            warn("No worker is ready yet: they are loading, or the cluster has no GPU free.")

    def _run_on(self, actor: Any, work: Work[Value], monitor: RunMonitor) -> Value:
        token = uuid.uuid4().hex

        def follow() -> None:
            monitor.state = ray.get(actor.poll.remote(token, monitor.is_stopped)) or monitor.state

        value, monitor.state = self._result(actor.run.remote(token, work), follow)
        return value

    def _result(self, reply: Any, meanwhile: Callable[[], None] = lambda: None) -> Any:
        while not ray.wait([reply], timeout=POLL_SECONDS)[0]:
            if self._failure:
                raise self._failure
            meanwhile()
        result = ray.get(reply)
        if isinstance(result, HyditError):
            raise result
        return result

    def _start_worker(self) -> None:
        """A worker gets no work until it has loaded, so one that finds no machine holds nothing up."""
        loader = threading.Thread(target=self._load, daemon=True)
        loader.start()
        self._loaders.append(loader)

    def _load(self) -> None:
        for _ in range(TRIES):
            try:
                self._load_one()
                return
            except HyditError as error:
                self._failure = self._failure or error
                return
            except RayError as error:
                cause = first_line(getattr(error, "cause", None) or error)
                if isinstance(error, RayTaskError):
                    break
        message = Message("workers cannot load the model ({cause}); run `hydit doctor` on each machine", cause=cause)
        self._failure = self._failure or HyditError(message)

    def _load_one(self) -> None:
        actor = self._actor_class.remote()
        process, info = self._result(actor.load.remote(Path.cwd(), home(), self._arguments))
        log.info("Process %d: %s", process, info.description)
        self._info = self._info or info
        if self._warm_up:
            self._run_on(actor, self._warm_up, RunMonitor())
        self._ready.add(actor)
        self._idle.put(actor)
