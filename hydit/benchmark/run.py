"""Timing every row on every case, one after another on one device."""

import gc
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from hydit.benchmark.contenders import Made, Ours, Stock
from hydit.benchmark.memory import PeakMemory
from hydit.benchmark.rows import PEERS, Row
from hydit.devices import resolve_device
from hydit.pipeline import Pipeline
from hydit.request import Request, token_count
from hydit.settings import Settings
from hydit.weights.checkpoint import read_checkpoint
from hydit.weights.locate import ModelFiles

log = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Benchmark:
    files: ModelFiles
    settings: Settings
    cases: Sequence[Request]
    repeats: int

    def run(self, rows: Sequence[Row]) -> Iterator[Measurement]:
        for row in rows:
            yield from self._measure(row)
            gc.collect()
            torch.cuda.empty_cache()

    def _contender(self, row: Row, device: torch.device) -> Ours | Stock:
        if row.kind in PEERS:
            return Stock(self.files, device, compiled=row.kind == "compiled")
        settings: dict[str, Any] = (
            vars(self.settings) | row.settings | {"mode": "torch" if row.kind == "cpu" else row.kind}
        )
        if settings.pop("untuned", False):  # A folder of its own has none of the sizes that `hydit build` fixed.
            settings["engine_dir"] = Path(self.settings.engine_dir) / "untuned"
            settings["profiles"] = "dynamic"
        model: dict[str, Any] = {
            "dit_weight": None if self.files.own_dit else self.files.dit,
            "load_key": self.files.load_key,
        }
        return Ours(Pipeline(self.files.root, **model, **{**settings, "device": str(device)}))

    def _measure(self, row: Row) -> list[Measurement]:
        device = resolve_device("cpu" if row.kind == "cpu" else self.settings.device)
        arch, prompt = read_checkpoint(self.files.dit, self.files.load_key).arch, self.files.defaults.prompts[0]
        measurements, start, made_so_far = [], time.perf_counter(), 0
        with (memory := PeakMemory(device)):
            contender = self._contender(row, device)
        with tempfile.TemporaryDirectory() as folder:

            def timed(request: Request) -> tuple[float, Made]:
                nonlocal made_so_far
                made_so_far += 1
                begun = time.perf_counter()
                made = contender(replace(request, prompt=prompt + "," * made_so_far))  # New to every cache.
                for picture in made.pictures:
                    picture.save(folder)
                return time.perf_counter() - begun, made

            for request in self.cases:
                job = request.resolve(self.files.defaults)
                with memory:
                    timed(replace(request, steps=min(job.steps, FIRST_STEPS)))
                first = time.perf_counter() - start
                seconds, runs = zip(*(timed(request) for _ in range(self.repeats)), strict=True)
                memory.sample()  # Polling could disturb the timed runs, and PyTorch still holds their peak.
                warm, step = statistics.median(seconds), statistics.median(run.step_seconds for run in runs)
                flops = arch.step_flops(2 * job.images, token_count(job.size))
                case = f"{job.images} x {job.size[0]}x{job.size[1]}, {job.steps} steps"
                log.info("%s, %s: %.1f ms a step, %.2f s in all", row.label, case, 1000 * step, warm)
                measurements.append(
                    Measurement(
                        row=row.label,
                        case=case,
                        first_seconds=first,
                        warm_seconds=warm,
                        step_ms=1000 * step,
                        images_per_second=job.images / warm,
                        tflops=flops / step / 1e12 if runs[0].whole_steps else None,
                        peak_gb=memory.gigabytes,
                        library=contender.library,
                        note=runs[0].note,
                    )
                )
                start = time.perf_counter()
        return measurements
