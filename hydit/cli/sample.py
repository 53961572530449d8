"""Make pictures from a prompt."""

import argparse
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from hydit.cli import options as shared
from hydit.cli import upstream
from hydit.cli.phases import Phases, without_garbage_collection
from hydit.cli.request_flags import add_request, make_request
from hydit.components.rewriting import DEFAULT_REWRITER, enhance
from hydit.errors import require_range
from hydit.host.files import require_writable
from hydit.request.request import Request
from hydit.weights.locate import locate

log = logging.getLogger(__name__)

MAX_COUNT = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    picture = add_request(parser, with_prompt=True)
    enhance_help = "first rewrite the prompt with a chat model (default: no)"
    picture.add_argument("--enhance", action=argparse.BooleanOptionalAction, help=enhance_help)
    picture.add_argument("--enhance-model", default=DEFAULT_REWRITER, metavar="ID|DIR", help="default: %(default)s")
    picture.add_argument("--count", type=int, default=1, metavar="N", help="batches to make, with seeds counting on")
    picture.add_argument("--results-dir", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    shared.add_model(parser)
    shared.add_runtime(parser)
    shared.add_schedule(parser)
    upstream.add_arguments(parser)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """The bar appears at the first step, after any messages about building."""
    from tqdm import tqdm

    bars: list[tqdm] = []

    def advance(done: int, total: int) -> None:
        if not bars:
            bars.append(tqdm(total=total, initial=done, desc="Sampling", unit="step"))
        bars[0].update(done - bars[0].n)
        if done == total:
            bars[0].close()

    try:
        yield advance
    finally:
        for bar in bars:
            bar.close()


def _prepared(request: Request, options: argparse.Namespace) -> Request:
    """All that can go wrong quickly does so before the model is loaded."""
    from hydit.backends.choose import require_runnable, start_building
    from hydit.host.devices import resolve_device
    from hydit.model.precision import resolve_precision
    from hydit.weights.adapter_reader import AdapterReader

    settings = shared.make_settings(options)
    device = resolve_device(options.device)
    require_runnable(settings.mode, device)
    resolve_precision(settings, device)
    start = partial(start_building, settings, device, request=request)
    files = locate(**shared.model_arguments(options), before_download=start)
    checkpoint = files.read_checkpoint()
    upstream.check_against(options, checkpoint.arch)
    AdapterReader(files, checkpoint.arch).check(request.resolve(files.defaults))
    start(files, checkpoint)
    if options.prompt is None:
        request = replace(request, prompt=files.defaults.prompts[0])
    return request


def _import_model_libraries() -> None:
    from diffusers import AutoencoderKL  # noqa: F401
    from transformers import BertModel, T5EncoderModel  # noqa: F401


def run(options: argparse.Namespace) -> None:
    upstream.apply(options)
    request = make_request(options, options.prompt or "").opened()
    require_range("--count", options.count, 1, MAX_COUNT)
    require_writable(options.results_dir, "--results-dir")

    phases = Phases("import")
    with without_garbage_collection():
        from hydit.backends.tensorrt.pool import anticipate_first_run
        from hydit.pictures.saver import Saver

        anticipate_first_run(shared.make_settings(options))
        request = _prepared(request, options)
        _import_model_libraries()
    if options.enhance:  # The rewriter is gone before the model loads.
        phases.begin("enhance")
        request = enhance(request, options.enhance_model, options.device)
    phases.begin("load")
    pipeline = shared.load_pipeline(options)
    log.info("%s", pipeline)

    with Saver(options.results_dir, lambda path, seed: print(f"{path} (seed {seed})", flush=True)) as saver:
        for index in range(options.count):
            with progress_bar() as progress:
                result = pipeline.generate(request.after(index), progress, on_phase=phases.begin)
            phases.begin("save")
            saver.submit(result.pictures)
    phases.report()
