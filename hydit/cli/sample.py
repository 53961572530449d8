"""Make pictures from a prompt."""

import argparse
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydit.cli import options as shared
from hydit.cli import upstream, warm
from hydit.cli.request_flags import add_request, request_values
from hydit.cli.restore import Restorer, fill_from_foreign
from hydit.components.rewriting import DEFAULT_REWRITER, enhance
from hydit.errors import InputError, require_range
from hydit.host.file_index import remember_places
from hydit.host.imports import without_garbage_collection
from hydit.models.locate import ModelFiles
from hydit.request.fields import request_arguments
from hydit.request.foreign import read_foreign
from hydit.request.recipe import Recipe, read_recipe
from hydit.request.request import Request, settled_seed

if TYPE_CHECKING:
    from hydit.cli.output import Phases, Sweep
    from hydit.pictures.png import Picture
    from hydit.pipeline import Pipeline

log = logging.getLogger(__name__)

MAX_COUNT = 100_000

Make = Callable[[Request], Sequence["Picture"]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    picture = add_request(parser, without=())
    enhance_help = "first rewrite the prompt with a chat model (default: no)"
    picture.add_argument("--enhance", action=argparse.BooleanOptionalAction, help=enhance_help)
    picture.add_argument("--enhance-model", default=DEFAULT_REWRITER, metavar="ID|DIR", help="default: %(default)s")
    from_help = "take the settings of a picture of hydit's, ComfyUI's or Forge's; other flags override them"
    picture.add_argument("--from", dest="source", type=Path, metavar="PICTURE", help=from_help)
    picture.add_argument("--count", type=int, default=1, metavar="N", help="batches to make, with seeds counting on")
    sweep_help = "make every combination and a labelled sheet, as with guidance=2,4,6 or lora-strength=0,1; repeatable"
    picture.add_argument("--sweep", action="append", metavar="NAME=A,B,C", help=sweep_help)
    picture.add_argument("--results-dir", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    output_help = "write this .png, .jpg or .webp, and not into --results-dir; with --sweep, it is the sheet"
    picture.add_argument("--output", type=Path, metavar="FILE", help=output_help)
    picture.add_argument("--server", metavar="URL", help="have a running `hydit app` make the pictures")
    warm.add_arguments(picture)
    shared.add_pipeline(parser)
    upstream.add_arguments(parser)


def _requests(options: argparse.Namespace, sweep: "Sweep | None", restorer: Restorer | None) -> list[Request]:
    """Return the one request, or those of a sweep."""
    values = request_values(options)
    values["prompt"] = options.prompt or ""
    if sweep:
        if "seed" in values:  # A random one is drawn once, so that the pictures can be compared.
            values["seed"] = settled_seed(values["seed"])
        return sweep.requests(values)
    request = Request(**request_arguments(values))
    if restorer and request.prompt == restorer.recipe.request.prompt:
        return [replace(request, original_prompt=restorer.recipe.request.original_prompt)]
    return [request]


def _here(
    options: argparse.Namespace, sweep: "Sweep | None", restorer: Restorer | None, phases: "Phases"
) -> tuple[Make, list[Request]]:
    from hydit.backends.tensorrt.pool import anticipate_first_run

    first = _first_request(options, sweep, restorer)
    phases.begin("import")
    with without_garbage_collection():
        anticipate_first_run(shared.make_settings(options))
        if restorer:
            restorer.fill_setup()
        files = shared.find_model(options, first)
        if restorer:
            restorer.find_adapters(files)
        if options.prompt is None:
            options.prompt = files.defaults.prompts[0]
        requests = _requests(options, sweep, restorer)
        if not sweep:
            requests = [requests[0].with_pictures(first.input_pictures())]  # They have been read.
        check_and_start(options, files, requests)
    if options.enhance:  # The rewriter is gone before the model loads.
        phases.begin("enhance")
        if options.kept:
            options.kept.make_room()
        rewrite = cache(lambda prompt: enhance(Request(prompt), options.enhance_model, options.device).prompt)
        requests = [replace(one, prompt=rewrite(one.prompt), original_prompt=one.prompt) for one in requests]
    phases.begin("load")
    pipeline = options.kept.load(options) if options.kept else shared.load_pipeline(options)
    log.info("%s", pipeline)
    pipeline.has_one_job = len(requests) * options.count == 1 and not options.kept
    if restorer:
        restorer.warn_of_rounding(pipeline.differences(restorer.recipe, requests[0]))
    return partial(_generate, pipeline, phases.begin), requests


def _first_request(options: argparse.Namespace, sweep: "Sweep | None", restorer: Restorer | None) -> Request:
    """Return it with its pictures read, so that a bad one is reported before PyTorch is imported."""
    given = _requests(options, sweep, restorer)[0]
    first = given.opened()
    remember_places(first.picture_digests(), given.input_pictures())
    if restorer:
        restorer.require_same_pictures(first)
    return first


def _on_server(
    options: argparse.Namespace, sweep: "Sweep | None", restorer: Restorer | None, phases: "Phases"
) -> tuple[Make, list[Request]]:
    from hydit.cli.remote import Remote

    remote = Remote(options)
    _first_request(options, sweep, restorer)
    phases.begin("server")
    if options.prompt is None:
        options.prompt = remote.models()[0]["example_prompt"]
    if restorer and not remote.choices["checkpoint"]:
        same = (model["id"] for model in remote.models() if model["recorded_as"] == restorer.recipe.setup.model)
        remote.choices["checkpoint"] = next(same, None)

    def make(request: Request) -> Sequence["Picture"]:
        phases.begin("server")
        pictures = remote.generate(request)
        if restorer and not pictures[0].settings:
            raise InputError("the server leaves out the settings, so --from cannot be checked; give them as flags")
        if restorer:
            restorer.require_same_on_server(Recipe.from_settings(pictures[0].settings))
        return pictures

    return make, _requests(options, sweep, restorer)


def run(options: argparse.Namespace) -> int:
    minutes = warm.minutes(options)
    if minutes and not options.kept:
        return warm.run_in_warm_process(options.words, minutes)

    from hydit.cli.output import Output, Phases, Sweep

    phases = Phases("start")
    upstream.apply(options)
    require_range("--count", options.count, 1, MAX_COUNT)
    if options.sweep and options.count > 1:
        raise InputError("--count cannot go with --sweep; sweep the seed instead")
    sweep = Sweep(options.sweep) if options.sweep else None
    swept = [axis.key for axis in sweep.axes] if sweep else []
    foreign = options.source and read_foreign(options.source)
    if foreign:
        fill_from_foreign(options, foreign)
    restorer = Restorer(options, read_recipe(options.source), swept) if options.source and not foreign else None
    output = Output(options, sweep, _requests(options, sweep, restorer))

    make, requests = (_on_server if options.server else _here)(options, sweep, restorer, phases)
    with output.saving() as save:
        for index in range(options.count):
            for request in requests:
                pictures = make(request.after(index))
                phases.begin("save")
                save(pictures)
    phases.report()
    return 0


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


def check_and_start(options: argparse.Namespace, files: ModelFiles, requests: Sequence[Request]) -> None:
    """All that can go wrong quickly does so before the model is loaded."""
    from hydit.host.devices import resolve_device
    from hydit.models.adapters import AdapterReader
    from hydit.pipeline.early_builds import check_and_start_building

    checkpoint = files.read_checkpoint()
    upstream.check_against(options, checkpoint.arch)
    reader = AdapterReader(files, checkpoint)
    for request in requests:
        files.features.require_request(request)
        reader.check(request.resolve(files.defaults))
    check_and_start_building(
        shared.make_settings(options), resolve_device(options.device), files.family, files, requests[0], checkpoint
    )


def _generate(pipeline: "Pipeline", on_phase: Callable[[str], None], request: Request) -> list["Picture"]:
    with progress_bar() as progress:
        return pipeline.generate(request, progress, on_phase=on_phase).pictures
