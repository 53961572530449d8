"""Flags for adapters and for pictures that go into a run."""

import argparse
from pathlib import Path
from typing import Any

from hydit.errors import InputError
from hydit.inputs import CONTROL_TYPES, EDGES, FITS, Control, Reference, parse_weights
from hydit.request import USUAL_STRENGTH


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("adapters and input pictures (see docs/adapters.md)")
    lora_help = "a file, a PEFT folder, or a name in ckpts/t2i/lora; repeatable"
    group.add_argument("--lora", "--lora-ckpt", action="append", metavar="PATH[:STRENGTH]", help=lora_help)
    group.add_argument("--image", type=Path, metavar="FILE", help="a picture to start from")
    strength_help = f"how much of --image changes, up to 1 (default: {USUAL_STRENGTH}, or 1 with --mask)"
    group.add_argument("--strength", type=float, metavar="X", help=strength_help)
    group.add_argument("--mask", type=Path, metavar="FILE", help="white where --image is repainted")
    group.add_argument("--fit", choices=FITS, default="resize", help="how pictures meet --image-size (default: resize)")
    group.add_argument("--condition-image-path", type=Path, metavar="FILE", help="a picture for a ControlNet to follow")
    group.add_argument("--control-type", choices=CONTROL_TYPES, help="default: canny")
    group.add_argument("--control-weight", metavar="X", help="one number, or 19 between commas (default: 1)")
    edges_help = "make canny edges from the picture, or take it as given (default: tell from its looks)"
    group.add_argument("--control-edges", choices=EDGES, help=edges_help)
    group.add_argument("--controlnet", type=Path, metavar="PATH", help="a file or folder (default: the one in ckpts)")
    group.add_argument("--ref-image-path", type=Path, metavar="FILE", help="a picture for the IP-Adapter to take after")
    group.add_argument("--i-scale", type=float, metavar="X", help="the weight of that picture (default: 1)")
    group.add_argument("--ip-adapter", type=Path, metavar="DIR", help="its folder (default: the one in ckpts)")


def _given(options: argparse.Namespace, picture: str, **flags: str) -> dict[str, Any] | None:
    """For each field, the value of its flag if that was given. None if the picture was not."""
    values = {field: getattr(options, flag.replace("-", "_")) for field, flag in {"image": picture, **flags}.items()}
    values = {field: value for field, value in values.items() if value is not None}
    if values and "image" not in values:
        raise InputError(f"--{flags[next(iter(values))]} needs a picture; give --{picture} too")
    return values or None


def request_fields(options: argparse.Namespace) -> dict[str, Any]:
    control = _given(
        options,
        "condition-image-path",
        type="control-type",
        weight="control-weight",
        edges="control-edges",
        model="controlnet",
    )
    if control and "weight" in control:
        control["weight"] = parse_weights(control["weight"])
    reference = _given(options, "ref-image-path", scale="i-scale", model="ip-adapter")
    return {
        "loras": options.lora or (),
        "control": control and Control(**control),
        "reference": reference and Reference(**reference),
        **{name: getattr(options, name) for name in ("image", "strength", "mask", "fit")},
    }
