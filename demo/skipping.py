"""Where --evaluations should put its evaluations, and what it costs in error: python -m demo.skipping

`sweep` tries places on half of the held-out scenes. `report` measures the chosen ones on the other half.
"""

import argparse
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from PIL import Image

from demo.captions import Scene, chinese, combinations, english
from demo.checker import read_scene
from hydit import Pipeline
from hydit.pictures.metrics import psnr
from hydit.request.table import DIFFUSION_SAMPLERS
from hydit.sampling import step_kinds as forecast

STEPS = 50
EVALUATIONS = 20
POWERS = (0.8, 1.0, 1.2, 1.4, 1.7)

Prompts = list[tuple[Scene, str]]


def draw(pipeline: Pipeline, prompts: Prompts, **options: Any) -> list[Image.Image]:
    return [pipeline(text, seed=seed, **options).pictures[0].image for seed, (_, text) in enumerate(prompts)]


def summary(prompts: Prompts, pictures: list[Image.Image], exact: list[Image.Image]) -> str:
    decibels = [psnr(picture, reference) for picture, reference in zip(pictures, exact, strict=True)]
    right = sum(read_scene(picture) == scene for picture, (scene, _) in zip(pictures, prompts, strict=True))
    tenth = sorted(decibels)[len(decibels) // 10]
    return f"median {statistics.median(decibels):.1f} dB, worst tenth {tenth:.1f} dB, {right} of {len(prompts)} right"


def sweep(pipeline: Pipeline, **options: Any) -> Iterator[str]:
    prompts = [(scene, english(scene)) for scene in combinations(held_out=True)[::2]]
    exact = draw(pipeline, prompts, steps=STEPS, **options)
    for power in POWERS:
        forecast.POWER = power
        pictures = draw(pipeline, prompts, steps=STEPS, evaluations=EVALUATIONS, **options)
        yield f"power {power}: {summary(prompts, pictures, exact)}"


def report(pipeline: Pipeline, **options: Any) -> Iterator[str]:
    scenes = combinations(held_out=True)[1::2]
    prompts = [(scene, caption(scene)) for scene in scenes for caption in (english, chinese)]
    exact = draw(pipeline, prompts, steps=STEPS, **options)
    skipping = draw(pipeline, prompts, steps=STEPS, evaluations=EVALUATIONS, **options)
    fewer = draw(pipeline, prompts, steps=EVALUATIONS, **options)
    yield f"{STEPS} steps: {summary(prompts, exact, exact)}"
    yield f"{EVALUATIONS} evaluations: {summary(prompts, skipping, exact)}"
    yield f"{EVALUATIONS} steps: {summary(prompts, fewer, exact)}"


def main() -> None:
    tasks = {"sweep": sweep, "report": report}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--samplers", nargs="+", choices=DIFFUSION_SAMPLERS, default=DIFFUSION_SAMPLERS)
    parser.add_argument("--guidances", nargs="+", type=float, default=[2.0, 6.0])
    options = parser.parse_args()
    pipeline = Pipeline(demo=True, mode="torch")
    for sampler, guidance in itertools.product(options.samplers, options.guidances):
        for line in tasks[options.task](pipeline, sampler=sampler, guidance=guidance):
            print(f"{sampler}, guidance {guidance:g}, {line}", flush=True)


if __name__ == "__main__":
    main()
