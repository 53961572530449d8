"""Walking a ladder of precisions and skipping on the user's weights, to find the fastest that stays near enough."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from PIL import Image
from tqdm import tqdm

from hydit.errors import EngineError, NonFiniteError
from hydit.pictures.metrics import psnr
from hydit.pipeline import Pipeline
from hydit.request.request import Job, Request
from hydit.request.settings import Preset, Skipping
from hydit.weights.checkpoint import dit_digest

LEAST_EVALUATIONS = 10
_GUIDED = (200, 1000)
LADDER = (
    Preset(),
    Preset(skipping=Skipping(0.7, LEAST_EVALUATIONS)),
    Preset(skipping=Skipping(0.5, LEAST_EVALUATIONS)),
    Preset(skipping=Skipping(0.4, LEAST_EVALUATIONS)),
    Preset(guidance_interval=_GUIDED, skipping=Skipping(0.4, LEAST_EVALUATIONS, _GUIDED)),
    Preset(guidance_interval=_GUIDED, skipping=Skipping(0.28, LEAST_EVALUATIONS, _GUIDED)),
)
"""Each rung leaves out more than the last, so the first that fails ends a precision's walk."""


class Drawing(NamedTuple):
    images: list[Image.Image]
    seconds: float
    """The median for a request, without one-time work."""
    backends: str
    """The names of those that drew them."""


@dataclass(frozen=True)
class Trial:
    preset: Preset
    job: Job
    """The first prompt's."""
    seconds: float = math.inf
    median_psnr: float = -math.inf
    worst_psnr: float = -math.inf
    fault: str = ""


def draw(pipeline: Pipeline, requests: Sequence[Request]) -> Drawing:
    pipeline.generate(replace(requests[0], steps=2))
    results = [pipeline.generate(request) for request in tqdm(requests, "Pictures", unit="prompt", leave=False)]
    seconds = statistics.median(sum(result.seconds.values()) - result.seconds["prepare"] for result in results)
    pictures = [picture for result in results for picture in result.pictures]
    backends = " and ".join(dict.fromkeys(picture.settings["backend"] for picture in pictures))
    return Drawing([picture.image for picture in pictures], seconds, backends)


def walk(pipeline: Pipeline, requests: Sequence[Request], others: Sequence[str], min_psnr: float) -> Iterator[Trial]:
    """The first trial is `pipeline` as it is, which the rest are compared with. `others` are further precisions."""
    exact = None
    for precision in dict.fromkeys((pipeline.config.precision, *others)):
        last_job = None
        for rung in LADDER:
            preset = replace(rung, precision=precision, dit_digest=dit_digest(pipeline.config.files.read_checkpoint()))
            job = requests[0].resolve(pipeline.config.defaults, preset)
            if job == last_job:
                continue
            last_job = job
            cut: dict[str, Any] = {"evaluations": job.evaluations, "guidance_interval": job.guidance_interval}
            try:
                if precision != pipeline.config.precision:
                    pipeline.switch(precision=precision)
                drawing = draw(pipeline, [replace(request, **cut) for request in requests])
            except (EngineError, NonFiniteError) as error:
                if exact is None:
                    raise
                yield Trial(preset, job, fault=str(error))
                break
            exact = exact or drawing
            decibels = list(map(psnr, exact.images, drawing.images))
            trial = Trial(preset, job, drawing.seconds, statistics.median(decibels), min(decibels))
            yield trial
            if trial.median_psnr < min_psnr:
                break
