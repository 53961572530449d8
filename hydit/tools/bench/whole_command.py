"""Timing a command from its start to its exit, in fresh processes, beside a stock diffusers script."""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydit.catalog.layout import variant_of
from hydit.components.precision import working_dtype
from hydit.errors import HyditError, InputError
from hydit.host.devices import resolve_device
from hydit.models.locate import ModelFiles
from hydit.request.request import Job
from hydit.request.settings import SETTING_FLAGS, Settings
from hydit.tools.bench.contenders import require_diffusers_folder, stock_call
from hydit.tools.bench.rows import OURS, Row
from hydit.tools.bench.run import Benchmark, describe_case

log = logging.getLogger(__name__)


def require_commands(rows: Sequence[Row]) -> None:
    for row in rows:
        if row.kind not in (*OURS, "diffusers"):
            raise InputError(f"--whole-command has no row {row.kind}; its peer is the row diffusers")


def time_commands(benchmark: Benchmark, rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """The first run of each fills the caches of bytecode, kernels and engines."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        if not os.access(sys.prefix, os.W_OK):  # Or the libraries would be compiled again by every process.
            environment.setdefault("PYTHONPYCACHEPREFIX", f"{folder}/bytecode")
        for request in benchmark.cases:
            job = request.resolve(benchmark.files.defaults)
            for row in rows:
                if row.kind == "diffusers":
                    command = _stock_command(benchmark.files, benchmark.settings, job, folder)
                else:
                    command = _hydit_command(benchmark.files, benchmark.settings_of(row), job, folder)
                first = _seconds(command, environment)
                later = statistics.median(_seconds(command, environment) for _ in range(benchmark.repeats))
                log.info("%s: %.1f s for the whole command", row.label, later)
                yield {"row": row.label, "case": describe_case(job), "first_seconds": first, "command_seconds": later}


def _hydit_command(files: ModelFiles, settings: Settings, job: Job, results: str) -> list[object]:
    command: list[object] = ["-m", "hydit", "sample", "--model-root", files.root, "--results-dir", results]
    command += ["--image-size", *job.size, "--infer-steps", job.steps, "--batch-size", job.images]
    if not files.own_dit:
        command += ["--dit-weight", files.dit]
    if files.load_key:
        command += ["--load-key", files.load_key]
    if settings.low_vram is not None:
        command.append("--low-vram" if settings.low_vram else "--no-low-vram")
    if settings.max_vram:
        command += ["--max-vram", settings.max_vram]
    for name, flag in SETTING_FLAGS.items():
        if getattr(settings, name) is not None:
            command += [f"--{flag}", getattr(settings, name)]
    return command


def _stock_command(files: ModelFiles, settings: Settings, job: Job, results: str) -> list[object]:
    require_diffusers_folder(files)
    if "Modular" in files.family.stock_pipeline:
        raise InputError(f"--whole-command has no stock script for {files.family.name}; leave out the row diffusers")
    device = resolve_device(settings.device)
    given = {
        "class": files.family.stock_pipeline,
        "folder": str(files.root),
        "variant": variant_of(files.dit),
        "device": str(device),
        "dtype": str(working_dtype("auto", device, files.family.features)).removeprefix("torch."),
        "results": results,
        "arguments": stock_call(files.family, job) | {"prompt": files.defaults.prompts[0]},
    }
    return [Path(__file__).with_name("stock_script.py"), json.dumps(given)]


def _seconds(command: list[object], environment: dict[str, str]) -> float:
    start = time.perf_counter()
    reply = subprocess.run([sys.executable, *map(str, command)], env=environment, capture_output=True, check=False)
    if reply.returncode:
        last_line = reply.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HyditError(f"a timed command failed with status {reply.returncode}: {last_line}")
    return time.perf_counter() - start
