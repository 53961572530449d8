"""Flags that several commands share, and the records that they become."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydit.cli import pictures
from hydit.errors import InputError
from hydit.presets import PRESETS
from hydit.request import MAX_IMAGES, MAX_SIDE, MIN_SIDE, SAMPLERS, Request, Size, require_size
from hydit.settings import (
    ATTENTIONS,
    DECODERS,
    DEFAULT_ENGINE_DIR,
    MODES,
    NOISE_SCHEDULES,
    PRECISIONS,
    PREDICTIONS,
    PROFILES,
    Settings,
)
from hydit.weights.layout import LOAD_KEYS
from hydit.weights.locate import DEFAULT_ROOT, DEMO_ROOT, ModelFiles, locate

if TYPE_CHECKING:
    from hydit.pipeline import Pipeline

Parser = argparse.ArgumentParser
MAX_PROMPTS = 500


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def pair(values: Sequence[int], flag: str) -> Size:
    if len(values) > 2:
        raise InputError(f"{flag} has {len(values)} numbers; give a height and a width, or one number for a square")
    return values[0], values[-1]


def size(values: Sequence[int], flag: str) -> Size:
    require_size(result := pair(values, flag))
    return result


def add_model(parser: Parser) -> argparse._MutuallyExclusiveGroup:
    group = parser.add_argument_group("model")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--model-root",
        default=DEFAULT_ROOT,
        metavar="DIR|ID",
        help="a folder in either layout, a hub id, or a name such as v1.1 (default: ckpts, downloading v1.2 if empty)",
    )
    source.add_argument("--demo", action="store_true", help="the small model in the package, which only draws shapes")
    group.add_argument("--dit-weight", type=Path, metavar="PATH", help="a .pt, .safetensors or training checkpoint")
    group.add_argument("--load-key", choices=LOAD_KEYS, help="which of upstream's DiTs (default: the first found)")
    return source


def model_arguments(options: argparse.Namespace) -> dict[str, Any]:
    root = DEMO_ROOT if options.demo else options.model_root
    return {"model_root": root, "dit_weight": options.dit_weight, "load_key": options.load_key}


def model_files(options: argparse.Namespace, fetch: bool = True) -> ModelFiles:
    return locate(**model_arguments(options), fetch=fetch)


def named_model_files(options: argparse.Namespace) -> ModelFiles | None:
    """Every release shares one set of graphs and engines, so weights are read only if the user names some."""
    is_named = options.demo or options.dit_weight or options.model_root != DEFAULT_ROOT
    return model_files(options, fetch=False) if is_named else None


def add_device(parser: Parser | argparse._ArgumentGroup) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")


def add_engine_dir(parser: Parser | argparse._ArgumentGroup) -> None:
    help_text = f"where engines are kept (default: {DEFAULT_ENGINE_DIR})"
    parser.add_argument("--engine-dir", type=Path, default=DEFAULT_ENGINE_DIR, metavar="DIR", help=help_text)


def add_runtime(parser: Parser, with_mode: bool = True) -> None:
    group = parser.add_argument_group("running")
    if with_mode:
        group.add_argument("--infer-mode", choices=MODES, default="auto", help="the backend (default: auto)")
    add_device(group)
    group.add_argument("--preset", choices=PRESETS, default="exact", help="fast and turbo change the picture a little")
    group.add_argument("--precision", choices=PRECISIONS, help="default: fp16 on a GPU, fp32 on the CPU")
    group.add_argument("--scales", type=Path, metavar="FILE", help="from `hydit calibrate --output`, for fp8 and int8")
    group.add_argument(
        "--trt-attention",
        choices=ATTENTIONS,
        default="auto",
        help="self-attention inside the engine, or split out to PyTorch's fastest kernel (default: the faster)",
    )
    group.add_argument("--trt-vae", choices=DECODERS, default="auto", help="how to decode (default: the faster)")
    group.add_argument(
        "--trt-profiles",
        choices=PROFILES,
        default="auto",
        help="build a new size a fixed profile, or draw it on the slower dynamic one (default: fixed, where it pays)",
    )
    memory_help = "stream the text encoders and decode in tiles (default: on for cards of 12 GB or less)"
    group.add_argument("--low-vram", action=argparse.BooleanOptionalAction, help=memory_help)
    add_engine_dir(group)


def make_settings(options: argparse.Namespace, **overrides: Any) -> Settings:
    names = ("device", "preset", "precision", "scales", "engine_dir", "low_vram")
    fields = {name: getattr(options, name) for name in names}
    fields |= {"attention": options.trt_attention, "vae": options.trt_vae, "mode": getattr(options, "infer_mode", None)}
    fields["profiles"] = getattr(options, "trt_profiles", "auto")
    return Settings(**{**fields, **overrides})


def add_schedule(parser: Parser) -> None:
    group = parser.add_argument_group("noise schedule (default: the model's)")
    group.add_argument("--beta-start", type=float, metavar="X")
    group.add_argument("--beta-end", type=float, metavar="X", help="0.018 for v1.2; upstream's script used 0.02")
    group.add_argument("--noise-schedule", choices=NOISE_SCHEDULES)
    group.add_argument("--predict-type", choices=PREDICTIONS)


def pipeline_arguments(options: argparse.Namespace, **overrides: Any) -> dict[str, Any]:
    schedule = given(
        beta_start=options.beta_start,
        beta_end=options.beta_end,
        beta_schedule=options.noise_schedule,
        prediction_type=options.predict_type,
    )
    return {**model_arguments(options), "schedule": schedule, **vars(make_settings(options, **overrides))}


def load_pipeline(options: argparse.Namespace, **overrides: Any) -> "Pipeline":
    from hydit.pipeline import Pipeline

    return Pipeline(**pipeline_arguments(options, **overrides))


def add_prompts(parser: Parser | argparse._ArgumentGroup) -> None:
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="repeatable (default: eight built-in ones)")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help=f"UTF-8, a prompt a line, up to {MAX_PROMPTS}")


def read_prompts(options: argparse.Namespace) -> list[str]:
    prompts = list(options.prompt or ())
    if options.prompts:
        try:
            lines = [line.strip() for line in options.prompts.read_text(encoding="utf-8-sig").split("\n")]
        except OSError as error:
            raise InputError(f"cannot read {options.prompts}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{options.prompts} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
        if not any(lines) or any("\0" in line for line in lines):
            raise InputError(f"{options.prompts} holds no prompts in UTF-8; write one on each line")
        prompts += filter(None, lines)
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"there are {len(prompts)} prompts and the limit is {MAX_PROMPTS}; give fewer")
    return [Request(prompt).prompt for prompt in prompts]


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
    cache_help = "run the deep blocks only every N-th step in mid-schedule (default: the preset's)"
    group.add_argument("--cache-interval", type=int, metavar="N", help=cache_help)
    interval_help = "guide only at timesteps in this range, of 0 (clean) to 1000 (default: the preset's)"
    group.add_argument("--guidance-interval", type=int, nargs=2, metavar=("LO", "HI"), help=interval_help)
    pictures.add_arguments(parser)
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
        cache_interval=options.cache_interval,
        guidance_interval=options.guidance_interval,
        **pictures.request_fields(options),
    )
