"""What the miniature FLUX.2 klein shows of the flow families, on held-out scenes.

python -m demo.klein.measure TASK ...
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from demo.captions import Scene, chinese, combinations, english
from demo.checker import read_scene
from demo.klein.flow import recoloured
from demo.klein.text import completed, instruction
from demo.klein.vae import SIDE, paint
from hydit import Pipeline
from hydit.components.vae import to_bytes
from hydit.models.locate import DEMOS
from hydit.pictures.metrics import psnr
from hydit.request.settings import MODES
from hydit.request.table import FLOW_SAMPLERS
from hydit.sampling.loop import tile_starts

CONVERGED_STEPS = 60
STRIP = 4  # Pixels.

Load = Callable[..., Pipeline]


class Case(NamedTuple):
    expected: Scene
    request: dict[str, Any]


def painted(scene: Scene, seed: int) -> Image.Image:
    return Image.fromarray(to_bytes(paint([completed(scene)], seed))[0].numpy())


def held_out(count: int) -> list[Scene]:
    scenes = random.Random(0).sample(combinations(held_out=True), 32)
    return [scenes[index % len(scenes)] for index in range(count)]


def drawings(count: int) -> list[Case]:
    """The languages take turns, and swap when the scenes come round again."""
    cases = []
    for seed, scene in enumerate(held_out(count)):
        caption = (english, chinese)[(seed + seed // 32) % 2]
        cases.append(Case(scene, {"prompt": caption(scene), "seed": seed}))
    return cases


def edits(count: int) -> list[Case]:
    """Each result is held out. Half of the instructions change the shape's colour, and half the background."""
    rng = random.Random(0)
    cases = []
    for seed, after in enumerate(held_out(count)):
        before = recoloured(after, ("colour", "background")[seed // 2 % 2], rng)
        photo = painted(before._replace(place=rng.randrange(5), size=rng.randrange(3)), 10_000 + seed)
        cases.append(Case(after, {"prompt": instruction(before, after, seed % 2).text, "edit": [photo], "seed": seed}))
    return cases


def draw(pipeline: Pipeline, cases: Sequence[Case], **options: Any) -> list[Image.Image]:
    return [pipeline(**case.request, **options).pictures[0].image for case in cases]


def summary(cases: Sequence[Case], pictures: Sequence[Image.Image], exact: Sequence[Image.Image] = ()) -> str:
    right = sum(read_scene(picture) == case.expected for picture, case in zip(pictures, cases, strict=True))
    decibels = list(map(psnr, pictures, exact))
    error = f", median {statistics.median(decibels):.1f} dB, worst {min(decibels):.1f} dB" if exact else ""
    return f"{right} of {len(cases)} right{error}"


def accuracy(load: Load, count: int) -> Iterator[str]:
    pipeline = load()
    for name, cases in {"pictures": drawings(count), "edits": edits(count // 2)}.items():
        yield f"{name}: {summary(cases, draw(pipeline, cases))}"


def precisions(load: Load, count: int) -> Iterator[str]:
    """Attention in INT8 needs a GPU."""
    cases = drawings(count // 2) + edits(count // 2)
    reference = load(mode="torch", precision="fp32")
    exact = draw(reference, cases)
    yield f"fp32: {summary(cases, exact)}"
    rows = [{"precision": "int8"}]
    if reference.device.type == "cuda":
        rows += [{"precision": "bf16"}, {"precision": "int8", "attention": "int8"}]
    for settings in rows:
        yield f"{settings}: {summary(cases, draw(load(**settings), cases), exact)}"


def samplers(load: Load, count: int) -> Iterator[str]:
    """With one shift, all but `euler_a` approach the same picture."""
    cases = drawings(count)
    sample = partial(draw, load(), cases, shift=5.0)
    converged = sample(sampler="unipc", steps=CONVERGED_STEPS)
    for sampler in FLOW_SAMPLERS:
        yield f"{sampler}, 12 steps: {summary(cases, sample(sampler=sampler, steps=12), converged)}"


def skipping(load: Load, count: int) -> Iterator[str]:
    pipelines = {preset: load(preset=preset) for preset in ("exact", "fast")}
    rows: list[tuple[list[Case], dict[str, Any]]] = [
        (drawings(count), {"steps": 40}),
        (drawings(count // 2), {"steps": 50, "guidance": 4}),
        (edits(count // 2), {"steps": 40}),
    ]
    for cases, options in rows:
        pictures = {}
        seconds = {}
        for name, pipeline in pipelines.items():
            results = [pipeline(**case.request, **options) for case in cases]
            pictures[name] = [result.pictures[0].image for result in results]
            seconds[name] = statistics.median(result.seconds["sample"] for result in results)
        title = f"{'edits' if 'edit' in cases[0].request else 'pictures'}, {options}"
        yield f"{title}, exact: {summary(cases, pictures['exact'])}"
        speedup = seconds["exact"] / seconds["fast"]
        yield f"{title}, fast: {summary(cases, pictures['fast'], pictures['exact'])}, {speedup:.2f} times as fast"


def jump(picture: Image.Image, columns: Sequence[int], rows: slice) -> float:
    """Return how far the strips on the two sides of these columns differ in their mean colour, in levels."""
    pixels = np.asarray(picture, float)[rows]
    steps = [pixels[:, x - STRIP : x].mean((0, 1)) - pixels[:, x : x + STRIP].mean((0, 1)) for x in columns]
    return float(np.abs(steps).mean())


def seams(load: Load, count: int) -> Iterator[str]:
    """Each seam lies in the background, where the shading alone makes a small jump, which is given beside it."""
    pipeline = load()
    mask = Image.new("L", (SIDE, SIDE))
    mask.paste(255, (40, 40, SIDE - 40, SIDE - 40))
    tile_edges = [8 * start for start in tile_starts(SIDE // 4, SIDE // 8)[1:]]
    rows: dict[str, tuple[dict[str, Any], Sequence[int], slice]] = {
        "enlarging twice": ({"hires": 2}, tile_edges, slice(0, 80)),
        "outpainting": ({"outpaint": [32]}, (32, SIDE + 32), slice(32, SIDE + 32)),
        "only masked": ({"mask": mask, "only_masked": True}, (40, SIDE - 40), slice(40, SIDE - 40)),
    }
    scenes = held_out(count)
    cases = [Case(one, {"prompt": english(one), "image": painted(one, seed)}) for seed, one in enumerate(scenes)]
    for name, (options, columns, within) in rows.items():
        pictures = draw(pipeline, cases, **options)
        at_seam = statistics.median(jump(picture, columns, within) for picture in pictures)
        beside = [column + (16 if column > SIDE / 2 else -16) for column in columns]
        elsewhere = statistics.median(jump(picture, beside, within) for picture in pictures)
        yield f"{name}: {summary(cases, pictures)}, a jump of {at_seam:.1f} levels, and {elsewhere:.1f} beside it"


def main() -> None:
    tasks = {task.__name__: task for task in (accuracy, precisions, samplers, skipping, seams)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--model", default=DEMOS["klein"], help="a folder from demo.klein.train")
    parser.add_argument("--count", type=int, default=32, help="of pictures in a row")
    parser.add_argument("--infer-mode", choices=MODES, default="torch")
    options = parser.parse_args()
    for task in options.tasks:
        for line in tasks[task](partial(Pipeline, options.model, mode=options.infer_mode), options.count):
            print(line, flush=True)


if __name__ == "__main__":
    main()
