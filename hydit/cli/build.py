"""Build the TensorRT engines ahead of their first use. This needs no weights and, with TensorRT-RTX, no GPU."""

import argparse
import time
from dataclasses import replace

from hydit.backends.tensorrt.profiles import Profiles
from hydit.cli import options as shared
from hydit.errors import InputError, require_range
from hydit.files import require_writable
from hydit.model.architecture import Architecture
from hydit.request import MAX_IMAGES, Defaults, token_count
from hydit.weights.locate import DEFAULT_ROOT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("shapes (kept for later builds and runs; sizes count by their area)")
    group.add_argument("--min-size", type=int, nargs="+", metavar="N", help="the smallest picture (default: 256 256)")
    group.add_argument("--max-size", type=int, nargs="+", metavar="N", help="the largest picture (default: 2048 2048)")
    group.add_argument("--max-images", type=int, metavar="N", help=f"the largest batch (default: {MAX_IMAGES})")
    group.add_argument(
        "--fixed-size",
        type=int,
        nargs="+",
        action="append",
        metavar="N",
        help="a size to give a faster, fixed profile, for one image with guidance; repeatable (default: 1024 1024)",
    )
    group.add_argument("--reset", action="store_true", help="forget the shapes of earlier builds")
    shared.add_model(parser)
    shared.add_runtime(parser, with_mode=False)


def _profiles(options: argparse.Namespace) -> Profiles:
    changes = {}
    for field, flag, values in (
        ("min_tokens", "--min-size", options.min_size),
        ("max_tokens", "--max-size", options.max_size),
    ):
        if values:
            changes[field] = token_count(shared.size(values, flag))
    if options.max_images is not None:
        require_range("--max-images", options.max_images, 1, MAX_IMAGES)
        changes["max_batch"] = 2 * options.max_images
    fixed = [(2, token_count(shared.size(values, "--fixed-size"))) for values in options.fixed_size or ()]
    stored = Profiles() if options.reset else Profiles.read(options.engine_dir)
    profiles = replace(stored, **changes, fixed=tuple(dict.fromkeys(fixed)) or stored.fixed)
    if not all(map(profiles.covers, fixed)):
        raise InputError(f"a --fixed-size is outside the range, {profiles}; widen --min-size or --max-size")
    return profiles


def _model(options: argparse.Namespace) -> tuple[Architecture, Defaults]:
    """Every release shares one set of engines, so weights are read only if the user names some."""
    from hydit.weights.checkpoint import read_checkpoint
    from hydit.weights.layout import find_dit

    if options.model_root != DEFAULT_ROOT:
        files = shared.model_files(options, fetch=False)
        return read_checkpoint(files.dit, options.load_key).dit.arch, files.defaults
    if options.dit_weight:
        return read_checkpoint(find_dit(options.dit_weight, options.load_key), options.load_key).dit.arch, Defaults()
    return Architecture(), Defaults()


def run(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    profiles = _profiles(options)
    require_writable(options.engine_dir, "--engine-dir")

    from hydit.backends.tensorrt.build import Builder, signatures
    from hydit.devices import DTYPES, resolve_device
    from hydit.model.dit import DiT

    arch, defaults = _model(options)
    precision = options.precision or "fp16"
    device = resolve_device(options.device)
    settled = profiles.settle(token_count(defaults.sizes[0]), precision == "fp32")
    builder = Builder(options.engine_dir, settled, device if device.type == "cuda" else None)
    wanted = signatures(DiT.outline(arch, DTYPES[precision]), options.trt_attention)
    built = builder.ensure(wanted)
    profiles.write(options.engine_dir)
    size = sum(builder.store.manifest(builder.recipe(signature).name).size for signature in wanted)
    print(
        f"{len(wanted)} engines ({built} new, {size / 1e6:.1f} MB) are ready in {options.engine_dir} after "
        f"{time.perf_counter() - start:.0f} s: {builder.library.title}, {precision}, {settled}"
    )
