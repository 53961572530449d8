"""Make a picture for each row of a file. Run it again after any interruption, and it finishes the rest."""

import argparse
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydit.batch.rows import PromptRows, RowInspector
from hydit.catalog.family import Family
from hydit.cli import options as shared
from hydit.cli.request_flags import add_request, request_values
from hydit.errors import HyditError
from hydit.host.files import require_writable
from hydit.host.system import IS_WINDOWS
from hydit.models.locate import ModelFiles, locate
from hydit.request.settings import BUILT_IN_PRESETS, FLOAT_PRECISIONS, read_preset
from hydit.weights.download import NotDownloadedError

if TYPE_CHECKING:
    from hydit.batch.run import Maker


log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=".txt, .csv, .tsv or .jsonl; see docs/batches.md")
    parser.add_argument("--results-dir", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    parser.add_argument("--check", action="store_true", help="check every row, and make nothing")
    shared.add_workers(parser)
    add_request(parser, without=("prompt", "shift"))  # Batch keys have --shift as a part of the model's schedule.
    shared.add_pipeline(parser, with_shift=True)


def _prompt_rows(options: argparse.Namespace) -> PromptRows:
    """Adapters are checked against the model's files. If those must be fetched, all else is checked before that."""
    from hydit.batch.results import begun_rows

    defaults = request_values(options)
    try:
        files = shared.model_files(options, fetch=False)
    except NotDownloadedError:
        prompt_rows = PromptRows(options.file, defaults, RowInspector(None, None, {}), None)
        if options.check:
            return prompt_rows

        def require_rows(family: Family) -> None:
            for row in prompt_rows:
                family.features.require_request(row.request)

        files = locate(**shared.model_arguments(options), before_download=require_rows)

    schedule = shared.pipeline_arguments(options)["schedule"]
    # A tuned preset goes by what it holds, since it can be saved anew.
    preset = options.preset if options.preset in BUILT_IN_PRESETS else asdict(read_preset(options.preset))
    setting = (files.name, preset, options.precision, schedule)
    read = partial(PromptRows, options.file, defaults, RowInspector(files, options.scales, schedule), setting)
    begun = begun_rows(options.results_dir)
    for conventions in sorted({row.conventions for row in begun.values()}):
        prompt_rows = read(conventions, files.family.features.older_presets.get(options.preset))
        earlier = [begun[row.key] for row in prompt_rows if row.key in begun]
        if any(row.conventions == conventions for row in earlier):
            log.info("%s", conventions.notice)
            _keep_precision(options, files, {row.precision for row in earlier})
            return prompt_rows
    return read()


def _keep_precision(options: argparse.Namespace, files: ModelFiles, begun: set[str | None]) -> None:
    """Turbo took FP8 then, and no attention in INT8. A file in INT8 was widened."""
    if options.precision is None and "fp8" in begun:
        options.precision = "fp8"
    if options.precision is None and files.read_checkpoint().stored_precision:
        options.precision = next((wide for wide in FLOAT_PRECISIONS if wide in begun), None)
    if options.trt_attention == "auto":
        options.trt_attention = "bf16"


@contextmanager
def _maker(options: argparse.Namespace) -> Iterator["Maker"]:
    from hydit.batch.run import in_this_process, on_workers
    from hydit.workers.cluster import cluster

    if options.workers is None:
        yield in_this_process(shared.load_pipeline(options))
        return
    arguments = shared.pipeline_arguments(options)
    with cluster(options.ray_address, options.workers), on_workers(options.workers, arguments) as maker:
        yield maker


def run(options: argparse.Namespace) -> int:
    shared.require_workers(options)
    with _temporary_database():
        return _run(options)


@contextmanager
def _temporary_database() -> Iterator[None]:
    """Rows wait in SQLite's temporary files."""
    try:
        yield
    except sqlite3.OperationalError as error:
        folder = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp or /tmp"
        variable = "TMPDIR"
        if IS_WINDOWS:
            folder, variable = os.environ.get("TMP", "%TEMP%"), "TMP"
        raise HyditError(
            f"cannot keep the rows in the temporary folder, {folder} ({error}); make room there, or set {variable}"
        ) from error


def _run(options: argparse.Namespace) -> int:
    from hydit.batch.results import RECORD, open_results, require_apart

    prompt_rows = _prompt_rows(options)
    require_apart(options.file, options.results_dir)
    if options.check:
        print(f"{prompt_rows.size} rows ask for {prompt_rows.pictures} pictures.")
        return 0
    require_writable(options.results_dir, "--results-dir")

    from hydit.batch.run import run_batch

    with open_results(options.results_dir, prompt_rows.conventions) as results:
        tally = run_batch(prompt_rows, results, partial(_maker, options))
    record = options.results_dir / RECORD
    print(f"Rows: {tally.made} made, {tally.earlier} done earlier, {tally.failed} failed. See {record}")
    return int(tally.failed > 0)
