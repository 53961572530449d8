"""Time hydit's backends against diffusers, in one run, at the model's own guidance."""

import argparse
import json
import logging
import math
import os
import platform
import shutil
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from hydit.catalog import FAMILIES, USUAL_FAMILY, family_named
from hydit.catalog.family import Family
from hydit.cli import options as shared
from hydit.errors import InputError, require_range
from hydit.host.installation import pip_install
from hydit.host.system import SHARED_MEMORY
from hydit.models.locate import locate
from hydit.request.table import MAX_STEPS
from hydit.tools.bench.rows import OURS, PACKAGES, PEERS, Row, parse_case

log = logging.getLogger(__name__)

LARGEST_ENCODER = 18e9  # Bytes, with the VAE.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rows",
        nargs="+",
        metavar="ROW",
        help=f"any of {', '.join((*OURS, *PEERS))}; hydit's take a precision, a preset, an attention, "
        "int8-attention, low-vram or untuned, as in trt+fp8, fa+turbo or trt+engine (default: all that run here, but "
        "cpu, cache-dit and torchao)",
    )
    parser.add_argument("--cpu", action="store_true", help="add the cpu row")
    cases_help = "[IMAGESx]HEIGHTxWIDTH[@STEPS] (default: one picture of the model's size)"
    parser.add_argument("--cases", nargs="+", metavar="CASE", help=cases_help)
    parser.add_argument("--edit", type=Path, metavar="PHOTO", help="time each case as an edit of this photo too")
    parser.add_argument("--infer-steps", type=int, default=50, metavar="N", help="default: 50")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="warm runs, for a median (default: 3)")
    whole_help = "time `hydit sample` and a stock diffusers script from start to exit, in fresh processes"
    parser.add_argument("--whole-command", action="store_true", help=whole_help)
    parser.add_argument("--json", action="store_true", help="print JSON, not Markdown")
    random_help = (
        "a full-size model of noise in memory or a temporary folder (7 GB for HunyuanDiT, up to 57 for the others)"
    )
    shared.add_model(parser).add_argument("--random-weights", action="store_true", help=random_help)
    parser.add_argument("--family", choices=FAMILIES, help=f"whose model --random-weights is (default: {USUAL_FAMILY})")
    shared.add_runtime(parser, with_mode=False)


def _place_for(family: Family) -> Path | None:
    """Return Linux's folder in memory, if a random model of this family fits there and leaves half of the host free."""
    import psutil

    shapes = family.released_checkpoint().arch.shapes().values()
    needed = 2 * sum(map(math.prod, shapes)) + LARGEST_ENCODER
    if SHARED_MEMORY and SHARED_MEMORY.is_dir():
        room = min(shutil.disk_usage(SHARED_MEMORY).free, psutil.virtual_memory().available / 2)
        return SHARED_MEMORY if needed < room else None
    return None


def run(options: argparse.Namespace) -> None:
    require_range("--repeats", options.repeats, 1, 100)
    if options.family and not options.random_weights:
        raise InputError("--family goes with --random-weights; name a model that you have with --model-root")
    if options.edit and options.whole_command:
        raise InputError("--whole-command times no edits; drop one of the two")
    cases = [parse_case(text, options.infer_steps) for text in options.cases or ()]
    for steps in (options.infer_steps, *(case.steps for case in cases)):
        require_range("the number of steps", steps, 2, MAX_STEPS)
    rows = list(map(Row.parse, options.rows or ()))
    settings = shared.make_settings(options, mode="auto")

    from hydit.backends.choose import require_runnable, runnable_modes
    from hydit.components.precision import eight_bit_precisions
    from hydit.host.devices import describe, resolve_device
    from hydit.tools.bench.contenders import is_diffusers_folder
    from hydit.tools.bench.run import Benchmark, command_report, markdown, report
    from hydit.tools.bench.whole_command import require_commands, time_commands

    device = resolve_device(options.device)
    if not rows:
        modes = runnable_modes(device)
        peers = ["diffusers"] if options.whole_command else ["diffusers", "compiled"]
        if not (options.random_weights or is_diffusers_folder(shared.model_files(options))):
            log.info("The rows of diffusers are left out, since it loads only its own folders.")
            peers = []
        rows = [Row.parse(text) for text in (*modes, *peers)]
    if options.cpu:
        rows.append(Row.parse("cpu"))
    for row in rows:
        require_runnable(row.kind, device)
        if row.kind in PACKAGES and not find_spec(PACKAGES[row.kind]):
            raise InputError(f"the row {row.kind} needs that package. Run: {pip_install(row.kind)}")
        if row.kind == "torchao" and "fp8" not in eight_bit_precisions(device, family_named(None).features):
            raise InputError(f"the row torchao needs a GPU with FP8, and this is {describe(device)}; leave it out")
    if options.whole_command:
        require_commands(rows)

    with tempfile.TemporaryDirectory(dir=_place_for(family_named(options.family))) as folder:
        if options.random_weights:
            log.info("Writing random weights ...")
            random_model = family_named(options.family).part("random_model")
            random_model.save_random_model(Path(folder) / "random", random_model.ModelSizes(), device)
        files = locate(Path(folder) / "random") if options.random_weights else shared.model_files(options)
        setup = {
            "hardware": f"{describe(device)}, {os.cpu_count()} {platform.machine()} cores",
            "weights": files.card.description or files.name,
        }
        cases = cases or [parse_case("{}x{}".format(*files.defaults.sizes[0]), options.infer_steps)]
        if options.edit:
            cases += [replace(case, edit=[options.edit]).opened() for case in cases]
            files.features.require_request(cases[-1])
        benchmark = Benchmark(files, settings, cases, options.repeats)
        if options.whole_command:
            results = command_report(setup, list(time_commands(benchmark, rows)))
        else:
            results = report(setup, list(benchmark.run(rows)))
    print(json.dumps(results, indent=1) if options.json else markdown(results))
