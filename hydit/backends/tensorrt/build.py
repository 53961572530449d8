"""From signatures to plans in the engine folder, through Polygraphy."""

import logging
import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from dataclasses import asdict
from pathlib import Path

import torch

from hydit.backends.tensorrt.export import GraphSource
from hydit.backends.tensorrt.library import load_library
from hydit.backends.tensorrt.plans import TURING, TURING_TARGET, ProfileShapes
from hydit.backends.tensorrt.pool import Outcome, Task, pool_for
from hydit.backends.tensorrt.profiles import Ranges, named_sizes
from hydit.backends.tensorrt.signature import Signature
from hydit.backends.tensorrt.store import EngineSpec, Store, graph_code
from hydit.components.precision import DTYPES
from hydit.errors import EngineError, InputError
from hydit.host.activity import announce, report_progress
from hydit.host.files import require_writable
from hydit.host.installation import tensorrt_command
from hydit.stages.quantization import FORMATS

log = logging.getLogger(__name__)

Wanted = tuple[Signature, Ranges]

ROOM_FOR_WORKERS = 6e9  # Bytes of free GPU memory, for the contexts of as many as there may be.
POLL_SECONDS = 0.2

_started: dict[tuple[Path, str], Future[Outcome]] = {}
"""Tasks whose outcome nobody has taken yet, by folder and name. One builder may start what another waits for."""
_started_lock = threading.Lock()


def _profile_shapes(signature: Signature, ranges: Ranges) -> ProfileShapes:
    triple = list(map(named_sizes, (ranges.least, ranges.best, ranges.greatest)))
    return {port.name: [port.at(sizes) for sizes in triple] for port in signature.inputs + signature.weights}


class Builder:
    """`device` is None on a host with no GPU, where only TensorRT-RTX can build."""

    def __init__(self, folder: Path, device: torch.device | None, kept_free: float = 0) -> None:
        self.library = load_library()
        self.store = Store(folder)
        self.device = device
        self.built = 0
        """How many new engines it has waited for."""
        self.kept_free = kept_free
        """The bytes of the GPU that are free, and that the job will need."""
        capability = torch.cuda.get_device_capability(device) if device else None
        if self.library.is_rtx:
            self.target = TURING_TARGET if capability == TURING else "Ampere and later"
        elif capability:
            self.target = f"{torch.cuda.get_device_name(device)}, compute capability {capability[0]}.{capability[1]}"
        else:
            raise InputError(
                "{library} builds on the GPU that will run the engines, and PyTorch sees none. TensorRT-RTX needs "
                "no GPU to build: {command}",
                library=self.library.title,
                command=tensorrt_command("rtx"),
            )
        self.float32_matmuls = self.target != TURING_TARGET

    def spec(self, signature: Signature, ranges: Ranges) -> EngineSpec:
        types = {port.dtype for port in signature.weights}
        names = {form.dtype: form.name for form in FORMATS.values()}  # 8 bits first, since biases never are.
        names |= {dtype: name for name, dtype in DTYPES.items()}
        return EngineSpec(
            stage=signature.stage.name,
            precision=next(name for dtype, name in names.items() if dtype in types),
            ports=[str(port) for port in signature.ports],
            profiles=str(ranges),
            source=signature.source,
            graph=graph_code(signature.stage.function.__module__),
            library=self.library.title,
            target=self.target,
            platform=self.library.platform,
        )

    def graph_source(self, signature: Signature) -> GraphSource:
        return GraphSource.of(signature, self.float32_matmuls)

    def is_built(self, signature: Signature, ranges: Ranges) -> bool:
        return self.store.damage(self.spec(signature, ranges).name) is None

    def has_room_on_gpu(self) -> bool:
        """Return whether workers can use the GPU beside the model."""
        if self.device is None:
            return False
        free, _ = torch.cuda.mem_get_info(self.device)
        return free - self.kept_free > ROOM_FOR_WORKERS

    def start_export(self, source: GraphSource) -> None:
        """Have a worker store the graph, if the folder lacks it."""
        if self.store.read_graph(source.name) is None:
            self._submit(source.name, Task(str(self.store.folder.absolute()), source.name, asdict(source)))

    def start(self, wanted: Iterable[Wanted]) -> None:
        """Have workers build what the folder lacks, and return at once."""
        engines = {self.spec(*engine).name: engine for engine in wanted}
        unstarted = [engine for name, engine in engines.items() if self._key(name) not in _started]
        self._start([engine for engine in unstarted if not self.is_built(*engine)])

    def ensure(self, wanted: Iterable[Wanted]) -> int:
        """Build what the folder lacks, side by side, and return how many engines that was."""
        engines = {self.spec(*engine).name: engine for engine in wanted}
        self.start(engines.values())
        self._wait_for(engines)
        return sum(self._finish(*engine) for engine in engines.values())

    def wait_for_gpu(self) -> None:
        """Plain TensorRT times its tactics on the GPU, so nothing else of this process's should run there meanwhile."""
        if not self.library.is_rtx:
            self._wait_for([name for folder, name in list(_started) if folder == self.store.folder.absolute()])

    def _key(self, name: str) -> tuple[Path, str]:
        return self.store.folder.absolute(), name

    def _start(self, engines: list[Wanted]) -> None:
        if not engines:
            return
        for engine in engines:
            self.store.require_not_newer(self.spec(*engine).name)
        require_writable(self.store.folder, "--engine-dir")
        stages = dict.fromkeys(signature.stage.name for signature, _ in engines)
        announce("Building engines for {command} ...", command=", ".join(stages))
        may_compile = self.library.is_rtx and self.has_room_on_gpu()
        for signature, ranges in sorted(engines, key=lambda engine: engine[0].stage.is_light):
            spec = self.spec(signature, ranges)
            source = self.graph_source(signature)
            task = Task(
                folder=str(self.store.folder.absolute()),
                graph_name=source.name,
                graph=asdict(source),
                spec=asdict(spec),
                shapes=_profile_shapes(signature, ranges),
                compile_kernels=may_compile and not signature.stage.is_light,  # Others are not worth a CUDA context.
                sees_gpu=may_compile or not self.library.is_rtx,
            )
            self._submit(spec.name, task)

    def _submit(self, name: str, task: Task) -> None:
        with _started_lock, torch.cuda.device(self.device or -1):
            if self._key(name) not in _started:
                pool = pool_for(torch.cuda.current_device() if self.device else None)
                _started[self._key(name)] = pool.submit(task)
                _started.setdefault(self._key(task.graph_name), _started[self._key(name)])  # It exports that too.

    def _wait_for(self, names: Iterable[str]) -> None:
        """If the watcher stops this, the workers go on, and a later call takes their engines."""
        futures = set(filter(None, (_started.get(self._key(name)) for name in names)))
        pending = futures
        while pending:
            report_progress(len(futures) - len(pending), len(futures))
            _, pending = wait(pending, timeout=POLL_SECONDS)

    def _finish(self, signature: Signature, ranges: Ranges) -> bool:
        """Wait for the engine if it was started, and say whether it is new."""
        spec = self.spec(signature, ranges)
        future = _started.get(self._key(spec.name))
        if future is None:
            return False
        outcome = future.result()
        _started.pop(self._key(spec.name), None)
        for level, message in outcome.log:
            log.log(level, "%s", message)
        if not self.is_built(signature, ranges):
            if outcome.error is None:  # It was started long ago, and has been removed since.
                return bool(self.ensure([(signature, ranges)]))
            raise EngineError(outcome.error)
        if outcome.built:
            self.built += 1
            size = self.store.manifest(spec.name).size
            log.info("Built %s (%s): %.1f MB in %.1f s", spec.stage, ranges, size / 1e6, outcome.seconds)
        return outcome.built
