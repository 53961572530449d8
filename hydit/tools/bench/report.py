"""Measurements as speed-ups over a peer from the same run, and as Markdown."""

from collections.abc import Sequence
from typing import Any

from hydit.pictures.metrics import psnr
from hydit.tools.bench.rows import PEERS, in_sixteen_bits
from hydit.tools.bench.run import Measurement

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
