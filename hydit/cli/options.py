"""Flags that several commands share, and the records that they become."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydit.catalog import family_named
from hydit.catalog.family import Family
from hydit.catalog.layout import LOAD_KEYS
from hydit.errors import InputError, require_range
from hydit.host.files import default_engine_dir, home, user_path
from hydit.host.installation import require_extra
from hydit.host.system import IS_WINDOWS
from hydit.models.checkpoints import first_at_hand
from hydit.models.folders import VARIABLE, checked_models_dirs
from hydit.models.locate import DEMOS, ModelFiles, demo_root, family_of_release, is_default, locate
from hydit.request.kinds import height_and_width
from hydit.request.request import Request
from hydit.request.settings import (
    CHOICES,
    NOISE_SCHEDULES,
    PREDICTIONS,
    SCHEDULE_OPTIONS,
    SETTING_FLAGS,
    SPACINGS,
    WHOLE,
    Settings,
)
from hydit.request.sizes import Size, require_size
from hydit.weights.download import NotDownloadedError

if TYPE_CHECKING:
    from hydit.pipeline import Pipeline

Parser = argparse.ArgumentParser

MAX_WORKERS = 4096


class CommandParser(Parser):
    """In `--demo prompts.txt`, the file is the command's own argument, and not the name of a demo."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        for index, (word, following) in enumerate(pairwise(words)):
            if word == "--demo" and following not in DEMOS and not following.startswith("-"):
                words[index] = f"--demo={next(iter(DEMOS))}"
        return super().parse_known_args(words, namespace)


class Unstated(str):
    """A flag's default, which `--from` and `--server` can tell from the same word typed out."""


def is_stated(value: object) -> bool:
    return value is not None and value is not False and not isinstance(value, Unstated)


def names_a_root(options: argparse.Namespace) -> bool:
    return bool(options.demo or options.model_root != home())


def names_a_model(options: argparse.Namespace) -> bool:
    return names_a_root(options) or any((options.dit_weight, options.text_encoder_weight, options.vae_weight))


def expand_home(options: argparse.Namespace) -> argparse.Namespace:
    """Expand the ~ of every path. A shell leaves that undone in --flag=~/x, and no shell reads a config file."""
    for name, value in vars(options).items():
        if isinstance(value, Path):
            setattr(options, name, user_path(value) if str(value).startswith("~") else value)
        elif isinstance(value, list):
            setattr(options, name, [user_path(one) if isinstance(one, Path) else one for one in value])
    return options


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def size(values: Sequence[int], flag: str) -> Size:
    result = height_and_width(flag, values)
    require_size(result)
    return result


def add_models_dirs(parser: Parser | argparse._ArgumentGroup) -> None:
    help_text = (
        f"ComfyUI's or Forge's folder models, whose files then go by name; repeatable, and ${VARIABLE} adds more"
    )
    parser.add_argument(
        "--models-dir", dest="models_dirs", type=Path, action="append", default=[], metavar="DIR", help=help_text
    )


def add_model(parser: Parser) -> argparse._MutuallyExclusiveGroup:
    group = parser.add_argument_group("model")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--model-root",
        default=home(),
        metavar="PATH|NAME",
        help="a folder in either layout, ComfyUI's single file, a hub id, a name from `hydit models`, or one such as "
        "z-image-turbo or v1.1 "
        "(default: %(default)s, downloading HunyuanDiT v1.2 if it holds no model; $HYDIT_HOME moves it)",
    )
    demo_help = "a small model in the package, which only draws shapes: HunyuanDiT's, or klein, which also edits them"
    source.add_argument("--demo", nargs="?", const=True, default=False, choices=DEMOS, help=demo_help)
    group.add_argument(
        "--dit-weight", type=Path, metavar="PATH", help="a .safetensors, .gguf, .pt or training checkpoint"
    )
    add_models_dirs(group)
    release_help = "which release a lone DiT is, such as z-image-turbo, where nothing tells; it is remembered"
    group.add_argument("--release", metavar="NAME", help=release_help)
    only_help = "leave unread any text encoder and VAE that --dit-weight holds, and take those of --model-root"
    group.add_argument("--dit-only", action="store_true", help=only_help)
    group.add_argument("--text-encoder-weight", type=Path, metavar="FILE", help="ComfyUI's file of the text encoder")
    group.add_argument("--vae-weight", type=Path, metavar="FILE", help="ComfyUI's file of the VAE")
    group.add_argument("--load-key", choices=LOAD_KEYS, help="which of upstream's DiTs (default: the first found)")
    return source


def model_arguments(options: argparse.Namespace) -> dict[str, Any]:
    root = demo_root(options.demo) if options.demo else options.model_root
    if not names_a_model(options) and is_default(root):
        root = first_at_hand(checked_models_dirs(options.models_dirs)) or root
    names = ("dit_weight", "dit_only", "text_encoder_weight", "vae_weight", "load_key", "models_dirs", "release")
    return {"model_root": root, **{name: getattr(options, name) for name in names}}


def model_files(options: argparse.Namespace, fetch: bool = True) -> ModelFiles:
    return locate(**model_arguments(options), fetch=fetch)


def files_or_family(options: argparse.Namespace) -> ModelFiles | Family:
    """A family's releases share one set of graphs and engines, so weights are read only if the user has named some."""
    if not names_a_model(options):
        return family_named(None)
    try:
        return model_files(options, fetch=False)
    except NotDownloadedError:
        name = str(options.model_root)
        family = family_of_release(name)
        if family is None or any(name in (larger, family.models[larger]) for larger in family.larger_models):
            raise
        return family


def add_device(parser: Parser | argparse._ArgumentGroup) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")


def add_engine_dir(parser: Parser | argparse._ArgumentGroup) -> None:
    help_text = "where engines are kept (default: %(default)s)"
    parser.add_argument("--engine-dir", type=Path, default=default_engine_dir(), metavar="DIR", help=help_text)


def add_runtime(parser: Parser, with_mode: bool = True) -> None:
    group = parser.add_argument_group("running")

    def add(name: str, help_text: str, default: str | None = "auto", alias: str | None = None) -> None:
        flags = filter(None, (f"--{SETTING_FLAGS[name]}", alias))
        group.add_argument(*flags, choices=CHOICES[name], default=default, help=help_text)

    if with_mode:
        add("mode", "the backend (default: auto)", Unstated("auto"))
    add_device(group)
    preset_help = "exact (the default), or one that changes the picture a little: fast, turbo or one from `hydit tune`"
    group.add_argument("--preset", default=Unstated("exact"), metavar="NAME", help=preset_help)
    add("precision", "default: the model's 16 bits on a GPU, fp32 on the CPU", None)
    group.add_argument("--scales", type=Path, metavar="FILE", help="from `hydit calibrate --output`, for fp8 and int8")
    attention_help = (
        "int8 is faster on GeForce cards, and changes the picture a little. The default is bf16, or with turbo the "
        "faster. The others say what runs between engines: nothing, PyTorch, a kernel for Hopper, or Triton"
    )
    add("attention", attention_help, Unstated("auto"), alias="--attention")
    add("vae", "how to decode (default: the faster)")
    add("profiles", "build a new size a fixed profile, or use the slower dynamic one (default: fixed on TensorRT-RTX)")
    memory_help = "stream the text encoders and decode in tiles (default: only as far as each job needs)"
    group.add_argument("--low-vram", action=argparse.BooleanOptionalAction, help=memory_help)
    group.add_argument("--max-vram", type=float, metavar="GB", help="leave the rest of the GPU to other programs")
    parser.set_defaults(recorded_pieces=WHOLE)  # `--from` fills it in.
    add_engine_dir(group)


def make_settings(options: argparse.Namespace, **overrides: Any) -> Settings:
    fields = {name: getattr(options, flag.replace("-", "_"), "auto") for name, flag in SETTING_FLAGS.items()}
    fields |= {name: str(fields[name]) for name in ("mode", "preset", "attention")}
    fields |= {"low_vram": options.low_vram, "max_vram": options.max_vram, "pieces": options.recorded_pieces}
    return Settings(**{**fields, **overrides})


def add_workers(parser: Parser | argparse._ArgumentGroup) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="run on Ray, with one pipeline for each GPU")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="of a running cluster (default: start one here)")


def require_workers(options: argparse.Namespace) -> None:
    if options.workers is not None:
        require_range("--workers", options.workers, 1, MAX_WORKERS)
        if IS_WINDOWS:
            raise InputError("--workers runs on Linux alone, since it needs Ray; drop it, or use WSL 2")
        require_extra("ray", "--workers")
    elif options.ray_address:
        raise InputError("--ray-address needs --workers too; give the number of GPUs to use")


def add_schedule(parser: Parser, with_shift: bool) -> None:
    group = parser.add_argument_group("noise schedule (default: the model's)")
    group.add_argument("--beta-start", type=float, metavar="X")
    group.add_argument("--beta-end", type=float, metavar="X", help="0.018 for v1.2; upstream's script used 0.02")
    group.add_argument("--noise-schedule", choices=NOISE_SCHEDULES)
    group.add_argument("--predict-type", choices=PREDICTIONS)
    group.add_argument("--zero-snr", action=argparse.BooleanOptionalAction, help="start from pure noise")
    group.add_argument("--timestep-spacing", choices=SPACINGS)
    if with_shift:
        shift_help = "for a flow model, in the place of the flags above, wherever a request states none"
        group.add_argument("--shift", dest="model_shift", type=float, metavar="X", help=shift_help)
    parser.set_defaults(model_shift=None, recorded_schedule={})  # `--from` fills in the last.


def add_pipeline(parser: Parser, with_shift: bool = False) -> None:
    """Add the flags that `pipeline_arguments` reads. Elsewhere --shift is a flag of the request."""
    add_model(parser)
    add_runtime(parser)
    add_schedule(parser, with_shift)


def pipeline_arguments(options: argparse.Namespace, **overrides: Any) -> dict[str, Any]:
    schedule = given(**{field: getattr(options, name) for field, name in SCHEDULE_OPTIONS.items()})
    schedule = options.recorded_schedule | schedule
    return {**model_arguments(options), "schedule": schedule, **vars(make_settings(options, **overrides))}


def load_pipeline(options: argparse.Namespace, **overrides: Any) -> "Pipeline":
    from hydit.pipeline import Pipeline

    return Pipeline(**pipeline_arguments(options, **overrides))


def find_model(options: argparse.Namespace, first: Request | None = None) -> ModelFiles:
    """Engines for the `first` request are built while the model downloads."""
    from hydit.backends.choose import require_runnable
    from hydit.host.devices import resolve_device
    from hydit.pipeline.early_builds import check_and_start_building

    settings = make_settings(options)
    device = resolve_device(options.device)
    require_runnable(settings.mode, device)
    start = partial(check_and_start_building, settings, device, request=first)
    return locate(**model_arguments(options), before_download=start)
