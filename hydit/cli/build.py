"""Build the TensorRT engines ahead of their first use. This needs no weights and, with TensorRT-RTX, no GPU."""

import argparse
import logging
import time
from dataclasses import replace

from hydit.backends.tensorrt.profiles import FILE as PROFILES_FILE
from hydit.backends.tensorrt.profiles import MAX_TUNED, ONE_SHAPE, Profiles, Use, most_used, one_picture
from hydit.cli import options as shared
from hydit.errors import InputError, require_range
from hydit.host.files import require_writable
from hydit.host.records import require_not_foreign
from hydit.request.sizes import MAX_IMAGES, token_count

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("shapes (kept for later builds and runs; sizes count by their area)")
    group.add_argument("--min-size", type=int, nargs="+", metavar="N", help="the smallest picture (default: 256 256)")
    group.add_argument("--max-size", type=int, nargs="+", metavar="N", help="the largest picture (default: 2400 1792)")
    group.add_argument("--max-images", type=int, metavar="N", help=f"the largest batch (default: {MAX_IMAGES})")
    fixed_help = "build and keep a fixed profile for one picture of this size, as for 1024 1024; repeatable"
    group.add_argument("--fixed-size", type=int, nargs="+", action="append", metavar="N", help=fixed_help)
    group.add_argument("--tuned", action="store_true", help=f"fix the {MAX_TUNED} shapes that runs have used most")
    group.add_argument("--reset", action="store_true", help="forget the shapes of earlier builds")
    shared.add_model(parser)
    shared.add_runtime(parser, with_mode=False)


def _profiles(options: argparse.Namespace) -> Profiles:
    profiles = Profiles() if options.reset else Profiles.read(options.engine_dir)
    changes = shared.given(
        min_tokens=options.min_size and token_count(shared.size(options.min_size, "--min-size")),
        max_tokens=options.max_size and token_count(shared.size(options.max_size, "--max-size")),
    )
    if options.max_images is not None:
        require_range("--max-images", options.max_images, 1, MAX_IMAGES)
        changes["max_batch"] = 2 * options.max_images
    profiles = replace(profiles, **changes)
    fixed: list[Use] = []
    for values in options.fixed_size or ():
        fixed += one_picture(shared.size(values, "--fixed-size"))
    if not all(profiles.covers(use.shape) for use in fixed):
        raise InputError(f"a --fixed-size is outside the range, {profiles}; widen --min-size or --max-size")
    if options.tuned:
        used = [use for use in most_used(options.engine_dir) if profiles.covers(use.shape)]
        if not used:
            log.warning("No trt run has used %s yet, so there is nothing to tune for.", options.engine_dir)
        fixed += used[:MAX_TUNED]
    return replace(profiles, fixed=tuple(dict.fromkeys([*profiles.fixed, *fixed])))


def run(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    settings = shared.make_settings(options, mode="trt")
    profiles = _profiles(options)
    require_writable(options.engine_dir, "--engine-dir")
    require_not_foreign(options.engine_dir / PROFILES_FILE)

    from hydit.pipeline.early_builds import build_ahead

    built, manifests = build_ahead(settings, profiles, shared.files_or_family(options))
    profiles.write(options.engine_dir)
    size = sum(manifest.size for manifest in manifests)
    shapes = dict.fromkeys(manifest.spec.profiles for manifest in manifests if manifest.spec.profiles != str(ONE_SHAPE))
    print(
        f"{len(manifests)} engines ({built} new, {size / 1e6:.1f} MB) are ready in {options.engine_dir} after "
        f"{time.perf_counter() - start:.0f} s: {manifests[0].spec.library}, {', '.join(shapes)}"
    )
