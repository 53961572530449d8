"""Upstream's `get_args`, for programs that were written against Tencent's repository."""

import argparse
from collections.abc import Sequence

from hydit.cli import sample
from hydit.cli.options import CommandParser
from hydit.families.hunyuandit import DEFAULTS
from hydit.models.locate import demo_root

_UPSTREAMS_DEFAULTS = {
    "prompt": DEFAULTS.prompts[0],
    "image_size": [1024, 1024],
    "size_cond": [1024, 1024],
    "seed": 42,
    "batch_size": 1,
    "infer_steps": DEFAULTS.steps,
    "cfg_scale": DEFAULTS.guidance,
    "sampler": DEFAULTS.sampler,
    "enhance": False,
    "lang": "zh",
}


def get_args(default_args: Sequence[str] | None = None) -> argparse.Namespace:
    """Return the flags of `sample_t2i.py`, from `default_args` or else from the command line."""
    parser = CommandParser()
    sample.add_arguments(parser)
    parser.add_argument("--server_name", default="127.0.0.1")
    parser.add_argument("--server_port", type=int, default=7860)
    parser.add_argument("--output_img_path", default="results")
    args = parser.parse_args(default_args)
    for name, value in _UPSTREAMS_DEFAULTS.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    args.model_root = str(demo_root(args.demo) if args.demo else args.model_root)
    args.lora_ckpt = args.lora
    return args
