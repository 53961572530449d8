"""Find the fastest precision and skipping that stay near enough on your weights, and save them as a preset."""

import argparse
import logging
import math
from typing import TYPE_CHECKING

from hydit.cli import options as shared
from hydit.cli.request_flags import add_prompts, add_request, make_request, read_prompts, seeded_requests
from hydit.errors import InputError, require_range
from hydit.host.files import require_writable
from hydit.request.settings import EIGHT_BIT_PRECISIONS, PRECISIONS, save_preset, saved_preset_path

if TYPE_CHECKING:
    from hydit.tools.tune import Trial

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tuning")
    psnr_help = "the least median PSNR from the exact pictures; 35 is hard to tell apart, and 25 can move a shape"
    group.add_argument("--min-psnr", type=float, required=True, metavar="DB", help=psnr_help)
    group.add_argument("--name", default="tuned", help="for --preset; it replaces one of that name (default: tuned)")
    try_help = "others to try (default: the 8-bit ones that the GPU has)"
    group.add_argument("--try-precisions", nargs="*", choices=PRECISIONS, help=try_help)
    add_prompts(add_request(parser))
    shared.add_pipeline(parser)


def _require_exact(options: argparse.Namespace) -> None:
    chosen = {
        "--preset": options.preset != "exact",
        "--precision": options.precision in EIGHT_BIT_PRECISIONS,
        "--evaluations": options.evaluations,
        "--cache-interval": options.cache_interval,
        "--guidance-interval": options.guidance_interval,
    }
    for flag, is_given in chosen.items():
        if is_given:
            raise InputError(f"{flag} would change the exact pictures that tuning compares with; drop it")


def _line(trial: "Trial", exact: "Trial") -> str:
    evaluations = trial.job.evaluations or "all"
    guided = "{}-{}".format(*trial.job.guidance_interval)
    start = f"{trial.preset.precision:>9}  {evaluations:>11}  {guided:>8}"
    if trial.fault:
        return f"{start}  failed: {trial.fault}"
    speed = f"{trial.seconds:7.2f}  {exact.seconds / trial.seconds:8.2f}"
    return f"{start}  {speed}  {trial.median_psnr:10.1f}  {trial.worst_psnr:9.1f}"


def run(options: argparse.Namespace) -> None:
    require_range("--min-psnr", options.min_psnr, 0.0, 200.0)
    _require_exact(options)
    request = make_request(options, "").opened()
    prompts = read_prompts(options)
    require_writable(saved_preset_path(options.name).parent, "$HYDIT_HOME")

    from hydit.components.precision import eight_bit_precisions, resolve_precision
    from hydit.host.devices import resolve_device
    from hydit.tools.tune import walk

    device = resolve_device(options.device)
    features = shared.find_model(options, request).family.features
    others = eight_bit_precisions(device, features) if options.try_precisions is None else options.try_precisions
    for precision in others:
        resolve_precision(shared.make_settings(options, precision=precision), device, features)
    pipeline = shared.load_pipeline(options)
    setup = str(pipeline)
    log.info("%s", setup)
    requests = seeded_requests(request, prompts or pipeline.config.defaults.prompts)

    print("Precision  Evaluations  Guidance  Seconds  Speed-up  Median, dB  Worst, dB")
    trials = []
    for trial in walk(pipeline, requests, others, options.min_psnr):
        trials.append(trial)
        print(_line(trial, trials[0]), flush=True)

    best = min((trial for trial in trials if trial.median_psnr >= options.min_psnr), key=lambda trial: trial.seconds)
    measured = {
        "on": setup,
        "prompts": len(requests),
        "steps": best.job.steps,
        "sampler": best.job.sampler,
        "guidance": best.job.guidance,
        "speedup": trials[0].seconds / best.seconds,
        "median_psnr": best.median_psnr if math.isfinite(best.median_psnr) else None,
    }
    path = save_preset(options.name, best.preset, measured)
    print(f"The fastest with at least {options.min_psnr:g} dB:\n{_line(best, trials[0])}")
    print(f"Saved as {path}. Use it with --preset {options.name}")
