"""Speed against error, for the settings that the presets were chosen from: python -m demo.curve

Errors are measured on the demo model. Speeds are measured on --timed-model, since the demo is too small to keep a
GPU busy. Plotting needs matplotlib.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from demo.evaluate import draw_held_out
from hydit import Pipeline
from hydit.families.hunyuandit import PRESETS
from hydit.host.files import default_engine_dir
from hydit.pictures.metrics import psnr
from hydit.request.settings import Preset

STEPS = 50
PRECISIONS = {False: "fp16", True: "fp8"}
INTERVALS = ((1, (0, 1000)), (1, (500, 1000)), (2, (200, 900)), (3, (0, 1000)), (3, (200, 900)), (5, (600, 900)))
"""Cache intervals, each with a guidance interval. The first is the exact run."""
POINTS = [Preset(eight_bit, *cut) for eight_bit in PRECISIONS for cut in INTERVALS]


def _options(interval: int, guided: tuple[int, int]) -> dict[str, Any]:
    return {"steps": STEPS, "cache_interval": interval, "guidance_interval": guided}


def errors(settings: dict[str, Any]) -> list[float]:
    """The median PSNR of each point from the first, over 128 pictures."""
    runs = []
    for precision in PRECISIONS.values():
        pipeline = Pipeline(demo=True, precision=precision, **settings)
        runs += [[image for _, image in draw_held_out(pipeline, "English", 4, **_options(*cut))] for cut in INTERVALS]
    return [statistics.median(map(psnr, runs[0], run)) for run in runs]


def speeds(model: Path, settings: dict[str, Any]) -> list[float]:
    """Of sampling, as ratios to the first point."""
    seconds = []
    for precision in PRECISIONS.values():
        pipeline = Pipeline(model, precision=precision, **settings)
        seconds += [pipeline("", **_options(*cut)).seconds["sample"] for cut in INTERVALS]
    return [seconds[0] / value for value in seconds]


def _label(point: Preset) -> str:
    names = "".join(f"{name}: " for name, preset in PRESETS.items() if replace(preset, skipping=None) == point)
    return "{}{}, {}-{}".format(names, point.cache_interval, *point.guidance_interval)


def plot(speed_ups: list[float], decibels: list[float], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure((7, 4), layout="tight").add_subplot(xlabel="Speed-up over exact", ylabel="Median PSNR from exact, dB")
    places = dict(list(zip(POINTS, zip(speed_ups, decibels, strict=True), strict=True))[1:])
    for eight_bit, precision in PRECISIONS.items():
        own = [place for point, place in places.items() if point.eight_bit == eight_bit]
        axes.scatter(*zip(*own, strict=True), label=precision, marker="os"[eight_bit])
    for point, place in places.items():
        weight = "bold" if ":" in _label(point) else None
        offset = (4, 5 if point.eight_bit else -12)
        axes.annotate(_label(point), place, offset, textcoords="offset points", weight=weight, size=8)
    axes.legend(title="Labels: cache interval, guidance interval")
    axes.margins(0.16, 0.1)
    axes.grid(alpha=0.3)
    axes.figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timed-model", type=Path, required=True, help="a full-size model; random weights will do")
    parser.add_argument("--infer-mode", default="fa")
    parser.add_argument("--engine-dir", default=default_engine_dir())
    parser.add_argument("--plot", type=Path, default=Path("docs/curve.png"))
    options = parser.parse_args()
    settings = {"mode": options.infer_mode, "engine_dir": options.engine_dir}
    decibels = errors(settings)
    speed_ups = speeds(options.timed_model, settings)
    for point, speed_up, error in zip(POINTS, speed_ups, decibels, strict=True):
        print(f"{PRECISIONS[point.eight_bit]:5}{_label(point):>20} {speed_up:5.2f} times {error:5.1f} dB")
    plot(speed_ups, decibels, options.plot)


if __name__ == "__main__":
    main()
