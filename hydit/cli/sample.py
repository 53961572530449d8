"""Make pictures from a prompt."""

import argparse
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydit.cli import local, restore, upstream
from hydit.cli import options as shared
from hydit.cli.output import Output
from hydit.cli.phases import Phases
from hydit.cli.request_flags import add_request, request_values
from hydit.cli.sweep import Sweep
from hydit.components.rewriting import DEFAULT_REWRITER, enhance
from hydit.errors import InputError, require_range
from hydit.host.imports import without_garbage_collection
from hydit.request.fields import request_arguments
from hydit.request.recipe import Recipe, read_recipe
from hydit.request.request import Request, settled_seed

if TYPE_CHECKING:
    from hydit.pictures.png import Picture

log = logging.getLogger(__name__)

MAX_COUNT = 100_000

Make = Callable[[Request], Sequence["Picture"]]


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    """Returns the flags that came after the first release."""
    picture = add_request(parser, with_prompt=True)
    enhance_help = "first rewrite the prompt with a chat model (default: no)"
    picture.add_argument("--enhance", action=argparse.BooleanOptionalAction, help=enhance_help)
    picture.add_argument("--enhance-model", default=DEFAULT_REWRITER, metavar="ID|DIR", help="default: %(default)s")
    from_help = "take the settings of one of hydit's pictures; other flags override them"
    picture.add_argument("--from", dest="source", type=Path, metavar="PICTURE", help=from_help)
    picture.add_argument("--count", type=int, default=1, metavar="N", help="batches to make, with seeds counting on")
    sweep_help = "make every combination and a labelled sheet, as with guidance=2,4,6 or lora-strength=0,1; repeatable"
    picture.add_argument("--sweep", action="append", metavar="NAME=A,B,C", help=sweep_help)
    picture.add_argument("--results-dir", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    output_help = "write this .png, .jpg or .webp, and not into --results-dir; with --sweep, it is the sheet"
    picture.add_argument("--output", type=Path, metavar="FILE", help=output_help)
    picture.add_argument("--server", metavar="URL", help="have a running `hydit app` make the pictures")
    shared.add_model(parser)
    shared.add_runtime(parser)
    shared.add_schedule(parser)
    upstream.add_arguments(parser)
    return ["--from", "--output", "--sweep", "--server"]


def _requests(options: argparse.Namespace, sweep: Sweep | None, recipe: Recipe | None) -> list[Request]:
    """One, or a sweep's."""
    values = request_values(options)
    values["prompt"] = options.prompt or ""
    if sweep:
        if "seed" in values:  # A random one is drawn once, so that the pictures can be compared.
            values["seed"] = settled_seed(values["seed"])
        return sweep.requests(values)
    request = Request(**request_arguments(values))
    if recipe and request.prompt == recipe.request.prompt:
        return [replace(request, original_prompt=recipe.request.original_prompt)]
    return [request]


def _here(
    options: argparse.Namespace, sweep: Sweep | None, recipe: Recipe | None, phases: Phases
) -> tuple[Make, list[Request]]:
    from hydit.backends.tensorrt.pool import anticipate_first_run

    first = _requests(options, sweep, recipe)[0].opened()
    phases.begin("import")
    with without_garbage_collection():
        anticipate_first_run(shared.make_settings(options))
        stated = restore.fill_setup(options, recipe) if recipe else set()
        files = local.find_model(options, first)
        differences = recipe.missing_pictures(first) if recipe else []
        if recipe and options.lora is recipe.request.loras:
            options.lora, lacking = restore.findable_loras(recipe, files.root)
            differences += lacking
        if options.prompt is None:
            options.prompt = files.defaults.prompts[0]
        requests = _requests(options, sweep, recipe)
        if not sweep:
            pictures = {name: getattr(first, name) for name in ("image", "mask", "control", "reference")}
            requests = [replace(requests[0], **pictures)]  # They have been read.
        local.check_and_start(options, files, requests)
    if options.enhance:  # The rewriter is gone before the model loads.
        phases.begin("enhance")
        rewrite = cache(lambda prompt: enhance(Request(prompt), options.enhance_model, options.device).prompt)
        requests = [replace(one, prompt=rewrite(one.prompt), original_prompt=one.prompt) for one in requests]
    phases.begin("load")
    pipeline = shared.load_pipeline(options)
    log.info("%s", pipeline)
    if recipe:
        restore.warn_of([found for found in pipeline.differences(recipe) if found.what not in stated] + differences)
    return partial(local.generate, pipeline, phases.begin), requests


def _on_server(
    options: argparse.Namespace, sweep: Sweep | None, recipe: Recipe | None, phases: Phases
) -> tuple[Make, list[Request]]:
    from hydit.cli.remote import Remote

    remote = Remote(options)
    phases.begin("server")
    if options.prompt is None:
        options.prompt = remote.models()[0]["example_prompt"]
    if recipe and not remote.choices["checkpoint"]:
        same = (model["id"] for model in remote.models() if model["recorded_as"] == recipe.setup.model)
        remote.choices["checkpoint"] = next(same, None)

    def make(request: Request) -> Sequence["Picture"]:
        phases.begin("server")
        pictures = remote.generate(request)
        if recipe:
            there = Recipe.from_settings(pictures[0].settings).setup
            restore.warn_of(recipe.differences(there) + recipe.missing_pictures(request))
        return pictures

    return make, _requests(options, sweep, recipe)


def run(options: argparse.Namespace) -> None:
    phases = Phases("start")
    upstream.apply(options)
    require_range("--count", options.count, 1, MAX_COUNT)
    if options.sweep and options.count > 1:
        raise InputError("--count cannot go with --sweep; sweep the seed instead")
    sweep = Sweep(options.sweep) if options.sweep else None
    recipe = read_recipe(options.source) if options.source else None
    if recipe:
        restore.fill_request(options, recipe)
    output = Output(options, sweep, _requests(options, sweep, recipe))

    make, requests = (_on_server if options.server else _here)(options, sweep, recipe, phases)
    with output:
        for index in range(options.count):
            for request in requests:
                pictures = make(request.after(index))
                phases.begin("save")
                output.add(pictures)
    phases.report()
