"""Timing every row on every case, with its peak memory, and reporting speed-ups over a peer from the same run."""

import itertools
import logging
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pynvml
import torch
from PIL import Image

from hydit.host.devices import resolve_device
from hydit.host.imports import collect_garbage, exempt_from_collection
from hydit.models.locate import ModelFiles
from hydit.pictures.metrics import psnr
from hydit.pipeline import Pipeline
from hydit.request.request import Job, Request
from hydit.request.settings import Settings
from hydit.request.sizes import token_count
from hydit.tools.bench.contenders import DiffusersContender, HyditContender, Timed
from hydit.tools.bench.rows import PEERS, Row, in_sixteen_bits

log = logging.getLogger(__name__)


class PeakMemory:
    """Polls while it is entered, which may be more than once. `gigabytes` stays None on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.gigabytes: float | None = None
        self._handle = None
        if device.type == "cuda":
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            torch.cuda.mem_get_info(device)  # Makes the context, which lists this process.

    def __enter__(self) -> None:
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def sample(self) -> None:
        if self._handle is not None:
            self.gigabytes = max(self.gigabytes or 0, self._used() / 1e9)

    def _used(self) -> int:
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return process.usedGpuMemory
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle).used  # Containers hide the process; this overstates.

    def _poll(self) -> None:
        while not self._done.wait(0.01):
            self.sample()


FIRST_STEPS = 12  # Enough to meet every kind of step that a preset has.


@dataclass(frozen=True)
class Measurement:
    row: str
    case: str
    first_seconds: float
    """To load, do all one-time work that no cache holds, and make a first, short picture."""
    warm_seconds: float
    """From a new prompt to saved PNGs."""
    step_ms: float
    images_per_second: float
    tflops: float | None
    peak_gb: float | None
    """The most that the process has held since this row began."""
    library: str
    note: str
    dtype: str
    image: Image.Image
    """The first picture of the first warm run, whose prompt and seed are the same in every row."""


@dataclass(frozen=True)
class Benchmark:
    files: ModelFiles
    settings: Settings
    cases: Sequence[Request]
    repeats: int

    def run(self, rows: Sequence[Row]) -> Iterator[Measurement]:
        for row in rows:
            yield from self._measure(row)
            collect_garbage()
            torch.cuda.empty_cache()

    def _contender(self, row: Row, device: torch.device) -> HyditContender | DiffusersContender:
        if row.kind in PEERS:
            return DiffusersContender(self.files, device, row.kind, self.settings.precision)
        dit_weight = None if self.files.own_dit else self.files.dit
        settings = vars(self.settings_of(row))
        return HyditContender(
            Pipeline(self.files.root, dit_weight=dit_weight, load_key=self.files.load_key, **settings)
        )

    def settings_of(self, row: Row) -> Settings:
        """Return the settings for one of hydit's rows."""
        settings: dict[str, Any] = vars(self.settings) | row.settings
        settings["mode"] = "torch" if row.kind == "cpu" else row.kind
        if row.kind == "cpu":
            settings["device"] = "cpu"
        if settings.pop("untuned", False):  # A folder of its own has none of the sizes that `hydit build` fixed.
            settings["engine_dir"] = Path(self.settings.engine_dir) / "untuned"
            settings["profiles"] = "dynamic"
        return Settings(**settings)

    def _measure(self, row: Row) -> Iterator[Measurement]:
        device = resolve_device("cpu" if row.kind == "cpu" else self.settings.device)
        arch = self.files.read_checkpoint().arch
        # Each is new to every cache. All have one length, since a compiled peer would compile again for another.
        prompts = (f"{self.files.defaults.prompts[0]} {count}" for count in itertools.count(1000))
        start = time.perf_counter()
        memory = PeakMemory(device)
        with memory:
            contender = self._contender(row, device)
        for request in self.cases:
            job = request.resolve(self.files.defaults)
            with memory:
                _run_once(contender, replace(request, prompt=next(prompts), steps=min(job.steps, FIRST_STEPS)))
            first = time.perf_counter() - start
            _run_once(contender, replace(request, prompt=next(prompts), steps=2))  # Later prompts record graphs.
            exempt_from_collection()  # A peer's compiler leaves many objects, and every row is spared alike.
            runs = [_run_once(contender, replace(request, prompt=next(prompts))) for _ in range(self.repeats)]
            memory.sample()  # Polling could disturb the timed runs, and PyTorch still holds their peak.

            warm = statistics.median(seconds for seconds, _ in runs)
            step = statistics.median(timed.step_seconds for _, timed in runs)
            _, example = runs[0]
            reference = self.files.family.reference_tokens(job, self.files.defaults)
            flops = arch.step_flops(job.batch, token_count(job.size) + reference)
            case = describe_case(job)
            log.info("%s, %s: %.1f ms a step, %.2f s in all", row.label, case, 1000 * step, warm)
            yield Measurement(
                row=row.label,
                case=case,
                first_seconds=first,
                warm_seconds=warm,
                step_ms=1000 * step,
                images_per_second=job.images / warm,
                tflops=flops / step / 1e12 if example.whole_steps else None,
                peak_gb=memory.gigabytes,
                library=contender.library,
                note=example.note,
                dtype=str(contender.dtype).removeprefix("torch."),
                image=example.pictures[0].image,
            )
            start = time.perf_counter()


def describe_case(job: Job) -> str:
    return f"{job.images} x {job.size[0]}x{job.size[1]}, {job.steps} steps{', an edit' if job.edit else ''}"


def _run_once(contender: HyditContender | DiffusersContender, request: Request) -> tuple[float, Timed]:
    """Run a request, and also return the seconds from the prompt to saved PNGs."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        timed = contender(request)
        for picture in timed.pictures:
            picture.save(folder)
        return time.perf_counter() - start, timed


_COLUMNS = {
    "first_seconds": ("First, s", ".1f"),
    "warm_seconds": ("Warm, s", ".2f"),
    "step_ms": ("Step, ms", ".1f"),
    "images_per_second": ("Images/s", ".2f"),
    "tflops": ("TFLOP/s", ".4g"),
    "peak_gb": ("Peak, GB", ".1f"),
    "command_seconds": ("Command, s", ".2f"),
    "command_speedup": ("Command speed-up", ".2f"),
    "step_speedup": ("Step speed-up", ".2f"),
    "speedup": ("Picture speed-up", ".2f"),
    "psnr": ("PSNR from 16 bits, dB", ".1f"),
}


def _peer(labels: Sequence[str]) -> str:
    """Compiled diffusers if it ran, or else eager diffusers, or else the last row."""
    return next((label for label in (PEERS["compiled"], PEERS["diffusers"]) if label in labels), labels[-1])


def command_report(setup: dict[str, str], rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    peer = _peer([row["row"] for row in rows])
    seconds = {row["case"]: row["command_seconds"] for row in rows if row["row"] == peer}
    rows = [row | {"command_speedup": seconds[row["case"]] / row["command_seconds"]} for row in rows]
    return {**setup, "peer": peer, "rows": rows}


def report(setup: dict[str, str], measurements: Sequence[Measurement]) -> dict[str, Any]:
    peer = _peer([measurement.row for measurement in measurements])
    peers = {measurement.case: measurement for measurement in measurements if measurement.row == peer}
    # In diffusers, a seed's noise depends on the type, so only pictures of one type can be compared.
    images = {(one.row, one.case, one.dtype): one.image for one in measurements}
    rows = []
    for measurement in measurements:
        row = {name: value for name, value in vars(measurement).items() if name != "image"}
        wide = images.get((in_sixteen_bits(measurement.row) or "", measurement.case, measurement.dtype))
        row["psnr"] = wide and psnr(measurement.image, wide)
        row["step_speedup"] = peers[measurement.case].step_ms / measurement.step_ms
        row["speedup"] = peers[measurement.case].warm_seconds / measurement.warm_seconds
        rows.append(row)
    libraries = dict.fromkeys(name for measurement in measurements for name in measurement.library.split(", "))
    return {**setup, "libraries": ", ".join(libraries), "peer": peer, "rows": rows}


def markdown(results: dict[str, Any]) -> str:
    lines = [f"- {name.capitalize()}: {value}" for name, value in results.items() if name != "rows"]
    for case in dict.fromkeys(row["case"] for row in results["rows"]):
        rows = [row for row in results["rows"] if row["case"] == case]
        columns = {key: column for key, column in _COLUMNS.items() if any(row.get(key) for row in rows)}
        lines += ["", f"| {case} | {' | '.join(title for title, _ in columns.values())} |"]
        lines.append("|---|" + "--:|" * len(columns))
        for row in rows:
            cells = ("" if row[key] is None else format(row[key], form) for key, (_, form) in columns.items())
            lines.append(f"| {row['row']} | {' | '.join(cells)} |")
        notes = [f"- {row['row']}: {row['note']}" for row in rows if row.get("note")]
        if notes:
            lines += ["", *notes]
    return "\n".join(lines)
