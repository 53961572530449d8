"""What a worker does for the server."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hydit.components.rewriting import enhance
from hydit.host.activity import announce
from hydit.models.locate import ModelFiles
from hydit.pictures.png import Picture
from hydit.pipeline import Pipeline
from hydit.request.request import Request
from hydit.tools.doctor import Diagnosis, examine
from hydit.workers.local import RunMonitor


class WorkerRequest(NamedTuple):
    files: ModelFiles
    mode: str
    preset: str
    request: Request
    rewriter: str | None
    """The chat model that rewrites the prompt first."""


def make_pictures(run: WorkerRequest, preview: bool, pipeline: Pipeline, monitor: RunMonitor) -> list[Picture]:
    files, mode, preset, request, rewriter = run
    config = pipeline.config
    if (files, mode, preset) != (config.files, config.settings.mode, config.settings.preset):
        pipeline.switch(files, mode=mode, preset=preset)
    if rewriter:
        announce("Rewriting the prompt ...")
        request = enhance(request, rewriter, str(pipeline.device))
    monitor.check()
    result = pipeline.generate(request, monitor.advance, monitor.show if preview else None)
    seconds = round((result.seconds["sample"] + result.seconds["decode"]) / request.images, 3)
    return [Picture(picture.image, picture.settings | {"seconds": seconds}) for picture in result.pictures]


class _Prepared(Exception):
    pass


def warm_up(requests: Sequence[Request], pipeline: Pipeline, monitor: RunMonitor) -> None:
    """Each request is begun, which does all its one-time work. The first is last, so that it stays loaded."""

    def stop_at_first_step(done: int, total: int) -> None:
        raise _Prepared

    for request in reversed(requests):
        announce("Warming up {size} ...", size="{}x{}".format(*pipeline.resolve(request).size))
        monitor.check()
        with suppress(_Prepared):
            pipeline.generate(request, stop_at_first_step)


def examine_machine(files: ModelFiles, pipeline: Pipeline, monitor: RunMonitor) -> list[Diagnosis]:
    return list(examine(lambda: files, Path(pipeline.config.settings.engine_dir)))


def nothing(pipeline: Pipeline, monitor: RunMonitor) -> None:
    """It ends once a worker is ready."""
