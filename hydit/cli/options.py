"""Flags that several commands share, and the records that they become."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydit.errors import InputError
from hydit.request import MAX_IMAGES, MAX_SIDE, MIN_SIDE, SAMPLERS, Request, Size, require_size
from hydit.settings import ATTENTIONS, DEFAULT_ENGINE_DIR, MODES, NOISE_SCHEDULES, PRECISIONS, PREDICTIONS
from hydit.weights.layout import LOAD_KEYS
from hydit.weights.locate import DEFAULT_ROOT, ModelFiles, locate

if TYPE_CHECKING:
    from hydit.pipeline import Pipeline

Parser = argparse.ArgumentParser


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def pair(values: Sequence[int], flag: str) -> Size:
    if len(values) > 2:
        raise InputError(f"{flag} has {len(values)} numbers; give a height and a width, or one number for a square")
    return values[0], values[-1]


def size(values: Sequence[int], flag: str) -> Size:
    require_size(result := pair(values, flag))
    return result


def add_model(parser: Parser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model-root",
        default=DEFAULT_ROOT,
        metavar="DIR|ID",
        help="a folder in upstream's or diffusers' layout, or a hub id (default: ckpts, downloading v1.2 if empty)",
    )
    group.add_argument("--dit-weight", type=Path, metavar="PATH", help="a .pt, .safetensors or training checkpoint")
    group.add_argument("--load-key", choices=LOAD_KEYS, help="which of upstream's DiTs (default: the first found)")


def model_files(options: argparse.Namespace, fetch: bool = True) -> ModelFiles:
    return locate(options.model_root, options.dit_weight, options.load_key, fetch)


def add_engine_dir(parser: Parser | argparse._ArgumentGroup) -> None:
    help_text = f"where engines are kept (default: {DEFAULT_ENGINE_DIR})"
    parser.add_argument("--engine-dir", type=Path, default=DEFAULT_ENGINE_DIR, metavar="DIR", help=help_text)


def add_runtime(parser: Parser, with_mode: bool = True) -> None:
    group = parser.add_argument_group("running")
    if with_mode:
        group.add_argument("--infer-mode", choices=MODES, default="auto", help="the backend (default: auto)")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    group.add_argument("--precision", choices=PRECISIONS, help="default: fp16 on a GPU, fp32 on the CPU")
    group.add_argument(
        "--trt-attention",
        choices=ATTENTIONS,
        default="auto",
        help="self-attention inside the engine, or split out to PyTorch's fastest kernel (default: the faster)",
    )
    add_engine_dir(group)


def add_schedule(parser: Parser) -> None:
    group = parser.add_argument_group("noise schedule (default: the model's)")
    group.add_argument("--beta-start", type=float, metavar="X")
    group.add_argument("--beta-end", type=float, metavar="X", help="0.018 for v1.2; upstream's script used 0.02")
    group.add_argument("--noise-schedule", choices=NOISE_SCHEDULES)
    group.add_argument("--predict-type", choices=PREDICTIONS)


def load_pipeline(options: argparse.Namespace, **overrides: Any) -> "Pipeline":
    from hydit.pipeline import Pipeline

    schedule = given(
        beta_start=options.beta_start,
        beta_end=options.beta_end,
        beta_schedule=options.noise_schedule,
        prediction_type=options.predict_type,
    )
    arguments = {
        "model_root": options.model_root,
        "dit_weight": options.dit_weight,
        "load_key": options.load_key,
        "schedule": schedule,
        "mode": getattr(options, "infer_mode", None),
        "device": options.device,
        "precision": options.precision,
        "engine_dir": options.engine_dir,
        "attention": options.trt_attention,
    }
    return Pipeline(**{**arguments, **overrides})


def add_request(parser: Parser) -> argparse._ArgumentGroup:
    """All but the prompt, which each command takes in its own way."""
    group = parser.add_argument_group("picture")
    group.add_argument("--negative", metavar="TEXT", help="what to avoid; '' for nothing (default: the model's)")
    group.add_argument(
        "--image-size",
        type=int,
        nargs="+",
        metavar="N",
        help=f"height and width, multiples of 16 from {MIN_SIDE} to {MAX_SIDE} (default: 1024 1024)",
    )
    group.add_argument("--seed", type=int, default=42, metavar="N", help="-1 for a random one (default: 42)")
    group.add_argument("--batch-size", type=int, default=1, metavar="N", help=f"pictures, up to {MAX_IMAGES}")
    group.add_argument("--infer-steps", type=int, metavar="N", help="default: 25 for a distilled repository, else 100")
    group.add_argument("--cfg-scale", type=float, metavar="X", help="guidance, off at 1 or less (default: 6)")
    group.add_argument("--sampler", choices=SAMPLERS, help="default: ddpm")
    group.add_argument(
        "--size-cond", type=int, nargs="+", default=[1024], metavar="N", help="v1.0 and v1.1's source size condition"
    )
    return group


def make_request(options: argparse.Namespace, prompt: str) -> Request:
    return Request(
        prompt,
        negative=options.negative,
        size=options.image_size and pair(options.image_size, "--image-size"),
        steps=options.infer_steps,
        guidance=options.cfg_scale,
        sampler=options.sampler,
        seed=options.seed,
        images=options.batch_size,
        size_cond=pair(options.size_cond, "--size-cond"),
    )
