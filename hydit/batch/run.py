"""Making a prompt file's remaining rows, here or on workers, and saving each while the next is made."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from hydit.batch.results import ResultsFolder
from hydit.batch.rows import PromptRows, Row
from hydit.errors import InputError, first_line
from hydit.host.files import writing_behind
from hydit.pictures.png import Picture
from hydit.pipeline import Pipeline
from hydit.request.request import Request
from hydit.workers.local import RunMonitor, Workers, WorkersDiedError

log = logging.getLogger(__name__)

RowOutcome = list[Picture] | str
"""A row's pictures, or why there are none."""
Maker = Callable[[Iterator[Row]], Iterator[tuple[Row, RowOutcome]]]


class Tally(NamedTuple):
    """Of rows."""

    earlier: int
    made: int
    failed: int


def attempt(pipeline: Pipeline, request: Request) -> RowOutcome:
    try:
        return pipeline.generate(request).pictures
    except Exception as error:  # Whatever one row runs into, the others go on.
        return first_line(error)


def in_this_process(pipeline: Pipeline) -> Maker:
    log.info("%s", pipeline)
    return lambda rows: ((row, attempt(pipeline, row.request)) for row in rows)


def run_batch(
    prompt_rows: PromptRows, results: ResultsFolder, start: Callable[[], AbstractContextManager[Maker]]
) -> Tally:
    """`start` loads the model, and is not called if no row remains."""
    earlier = sum(results.reconcile(row, prompt_rows.inspect) for row in prompt_rows)
    failed = 0
    if earlier == prompt_rows.size:
        results.finish()
        return Tally(earlier, 0, 0)
    rows = (
        row._replace(request=results.remaining(row, prompt_rows)) for row in prompt_rows if not results.is_done(row)
    )
    with (
        start() as make,
        tqdm(total=prompt_rows.size, initial=earlier, desc="Batch", unit="row", smoothing=0.05) as bar,
        writing_behind() as write,
    ):
        for row, outcome in make(rows):
            if isinstance(outcome, str):
                log.error("line %d failed: %s", row.line, outcome)
                write(results.fail, row, outcome)
                failed += 1
            else:
                write(results.save, row, outcome)
            bar.update()
    results.finish()
    return Tally(earlier, prompt_rows.size - earlier - failed, failed)


@contextmanager
def on_workers(count: int, arguments: dict[str, Any]) -> Iterator[Maker]:
    """`arguments` are a `Pipeline`'s. Pictures come back to the driver, which alone writes files."""
    from hydit.workers.pool import RayWorkerPool  # It needs Ray.

    with ThreadPoolExecutor(count) as threads, closing(RayWorkerPool(count, arguments)) as pool:
        yield partial(_make_rows, pool, threads)


def _make_rows(pool: Workers, threads: ThreadPoolExecutor, rows: Iterator[Row]) -> Iterator[tuple[Row, RowOutcome]]:
    running: set[Future[tuple[Row, RowOutcome]]] = set()
    for row in rows:
        if len(running) == pool.count:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
        running.add(threads.submit(_make_row, pool, row))
    yield from (future.result() for future in as_completed(running))


def _make_row(pool: Workers, row: Row) -> tuple[Row, RowOutcome]:
    try:
        request = row.request.opened()  # So that workers need not see the pictures' files.
    except InputError as error:
        return row, str(error)
    try:
        return row, pool.run(partial(_attempt, request), RunMonitor())
    except WorkersDiedError as error:
        return row, str(error)


def _attempt(request: Request, pipeline: Pipeline, _: RunMonitor) -> RowOutcome:
    return attempt(pipeline, request)
