"""Worker processes that build side by side. They last as long as there is work.

They are not multiprocessing's, which would run the user's script again in each.
"""

import atexit
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

from hydit.backends.tensorrt.library import installed_flavors
from hydit.backends.tensorrt.store import GRAPHS
from hydit.backends.tensorrt.worker import PRELOAD, Outcome, Task
from hydit.request.settings import Settings

MAX_WORKERS = 8
MEMORY_FOR_A_WORKER = 4e9  # Of the host's total. One takes about 1 GB, and the model loads meanwhile.
_CRASHES = (-signal.SIGSEGV, -signal.SIGABRT)


def worker_count() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0))
    return max(1, min(MAX_WORKERS, cores, int(memory / MEMORY_FOR_A_WORKER)))


class _Worker:
    def __init__(self, gpu: str, *arguments: str) -> None:
        # The standard library stays first. ComfyUI puts a folder with a `logging.py` at the head of its path.
        path = [sysconfig.get_path("stdlib"), *sys.path]
        environment = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": gpu,
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(path),
        }
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hydit.backends.tensorrt.worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            env=environment,
            bufsize=0,
        )
        atexit.register(self._process.kill)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def perform(self, task: Task) -> Outcome:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(asdict(task)).encode() + b"\n")
        answer = self._process.stdout.readline()
        if answer.endswith(b"\n"):
            return Outcome(**json.loads(answer))
        status = self._process.wait()
        self._printed.seek(0)
        last_words = self._printed.read().decode(errors="replace").strip().splitlines()[-3:]
        error = "\n  ".join([f"the process that builds {task.graph_name} ended with status {status}", *last_words])
        return Outcome(error=error, build_failed=status in _CRASHES)

    def stop(self) -> None:
        with self._process, self._printed:
            self._process.kill()
        atexit.unregister(self._process.kill)


class WorkerPool:
    """`gpu` is the workers' CUDA_VISIBLE_DEVICES."""

    def __init__(self, gpu: str) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Task, Future[Outcome]]] = deque()
        self._workers = 0
        self._spare: _Worker | None = None

    def start_spare(self) -> None:
        """Have a worker import all that exporting needs, before there is a task. The next task goes to it."""
        with self._lock:
            self._spare = self._spare or _Worker(self._gpu, PRELOAD)

    def submit(self, task: Task) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        with self._lock:
            self._waiting.append((task, future))
            if self._workers < worker_count():
                self._workers += 1
                first = self._waiting.popleft()
                threading.Thread(target=self._serve, args=(self._spare, first), daemon=True).start()
                self._spare = None
        return future

    def _next(self) -> tuple[Task, Future[Outcome]] | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._workers -= 1
            return None

    def _serve(self, worker: _Worker | None, first: tuple[Task, Future[Outcome]]) -> None:
        for task, future in itertools.chain([first], iter(self._next, None)):
            try:
                if worker and not worker.is_alive:
                    worker.stop()
                    worker = None
                worker = worker or _Worker(self._gpu)
                future.set_result(worker.perform(task))
            except Exception as error:
                future.set_exception(error)
        if worker:
            worker.stop()


@cache
def pool_for(gpu_index: int | None) -> WorkerPool:
    """Its workers see this GPU alone, or none."""
    if gpu_index is None:
        return WorkerPool("")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return WorkerPool(visible.split(",")[gpu_index] if visible else str(gpu_index))


def anticipate_first_run(settings: Settings) -> None:
    """Call it before importing PyTorch. A first run waits longest for the decoder's export, which is mostly imports."""
    gpu = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", settings.device or "cuda")
    is_first_run = not (Path(settings.engine_dir) / GRAPHS).exists()
    if settings.mode == "trt" and gpu and is_first_run and installed_flavors():
        with suppress(IndexError):  # There is no such GPU, as the run is about to say.
            pool_for(int(gpu[1] or 0)).start_spare()
