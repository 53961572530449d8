"""Speed against error, for the settings that the presets were chosen from: python -m demo.curve

Errors are measured on the demo model. Speeds are measured on --timed-model, since the demo is too small to keep a
GPU busy. Plotting needs matplotlib.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from demo.evaluate import LANGUAGES, draw_held_out, percent_right
from hydit import Pipeline
from hydit.presets import PRESETS
from hydit.settings import DEFAULT_ENGINE_DIR
from hydit.verification.metrics import psnr

STEPS = 50
PRECISIONS = ("fp16", "fp8")
SHORT_CUTS = ((1, 0), (1, 500), (2, 0), (3, 600), (5, 700))
"""Cache intervals, each with the timestep below which guidance stops. The first is no short cut."""


def _options(interval: int, low: int) -> dict[str, Any]:
    return {"steps": STEPS, "cache_interval": interval, "guidance_interval": (low, 1000)}


def errors(settings: dict[str, Any]) -> list[tuple[float, float]]:
    """Median PSNR from the first setting, and the checker's score."""
    runs = []
    for precision in PRECISIONS:
        pipeline = Pipeline(demo=True, precision=precision, **settings)
        for cut in SHORT_CUTS:
            runs.append([pair for name in LANGUAGES for pair in draw_held_out(pipeline, name, 4, **_options(*cut))])
    medians = (statistics.median(psnr(a[1], b[1]) for a, b in zip(runs[0], run, strict=True)) for run in runs)
    return list(zip(medians, map(percent_right, runs), strict=True))


def speeds(model: Path, settings: dict[str, Any]) -> list[float]:
    """Of sampling, as ratios to the first setting."""
    seconds = []
    for precision in PRECISIONS:
        pipeline = Pipeline(model, precision=precision, **settings)
        seconds += [pipeline("", **_options(*cut)).seconds["sample"] for cut in SHORT_CUTS]
    return [seconds[0] / value for value in seconds]


def plot(rows: list[tuple[str, int, int, float, float, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    presets = {(one.eight_bit, one.cache_interval, one.guidance_interval[0]): name for name, one in PRESETS.items()}
    axes = Figure((7, 4), layout="tight").add_subplot(xlabel="Speed-up over exact", ylabel="Median PSNR from exact, dB")
    for precision in PRECISIONS:
        points = [row for row in rows[1:] if row[0] == precision]
        axes.scatter([row[3] for row in points], [row[4] for row in points], label=precision)
        for _, interval, low, speed, decibels, _ in points:
            name = presets.get((precision == "fp8", interval, low))
            label = f"{name + ': ' if name else ''}{interval}, {low}"
            axes.annotate(label, (speed, decibels), (5, 4), textcoords="offset points", weight="bold" if name else None)
    axes.legend(title="Labels: cache interval, lowest guided timestep")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.figure.savefig(path, dpi=100)


def report(scores: list[tuple[float, float]], speed_ups: list[float], path: Path) -> None:
    names = [(precision, *cut) for precision in PRECISIONS for cut in SHORT_CUTS]
    rows = [(*name, speed, *score) for name, speed, score in zip(names, speed_ups, scores, strict=True)]
    print("| Precision | Cache interval | Guided from | Speed-up | PSNR, dB | Right, % |\n|---|--:|--:|--:|--:|--:|")
    for row in rows:
        print("| {} | {} | {} | {:.2f} | {:.1f} | {:.1f} |".format(*row))
    plot(rows, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timed-model", type=Path, required=True, help="a full-size model; random weights will do")
    parser.add_argument("--infer-mode", default="fa")
    parser.add_argument("--engine-dir", default=DEFAULT_ENGINE_DIR)
    parser.add_argument("--plot", type=Path, default=Path("docs/curve.png"))
    options = parser.parse_args()
    settings = {"mode": options.infer_mode, "engine_dir": options.engine_dir}
    report(errors(settings), speeds(options.timed_model, settings), options.plot)


if __name__ == "__main__":
    main()
