"""The presets' errors, on the scenes that had no part in choosing them: python -m demo.presets"""

import argparse
import itertools
from typing import Any

from PIL import Image

from demo.captions import chinese, combinations, english
from demo.skipping import STEPS, Prompts, summary
from hydit import Pipeline
from hydit.request import SAMPLERS
from hydit.request.presets import NOISY_SAMPLERS, PRESETS
from hydit.request.settings import MODES

FIRST_SEED = 1000  # Beyond those of the sweeps.


def draw(pipeline: Pipeline, prompts: Prompts, **options: Any) -> tuple[list[Image.Image], float]:
    """With the seconds of sampling."""
    results = [pipeline(text, seed=seed, **options) for seed, (_, text) in enumerate(prompts, FIRST_SEED)]
    return [result.pictures[0].image for result in results], sum(result.seconds["sample"] for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=["ddpm", "ddim", "dpmms"])
    parser.add_argument("--guidances", nargs="+", type=float, default=[2.0, 6.0])
    parser.add_argument("--seeds", type=int, default=3, help="for each of 32 prompts")
    parser.add_argument("--infer-mode", choices=MODES, default="torch")
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    scenes = combinations(held_out=True)[1::2]
    prompts = options.seeds * [(scene, caption(scene)) for scene in scenes for caption in (english, chinese)]
    exact = Pipeline(demo=True, mode=options.infer_mode)
    fast = Pipeline(demo=True, mode=options.infer_mode, preset="fast")
    turbo = Pipeline(demo=True, mode=options.infer_mode, preset="turbo", precision="fp8")
    for sampler, guidance in itertools.product(options.samplers, options.guidances):
        asked = {"steps": options.steps, "sampler": sampler, "guidance": guidance}
        rows: dict[str, tuple[Pipeline, dict[str, Any]]] = {"fast": (fast, {})}
        if sampler in NOISY_SAMPLERS:
            cached = {"cache_interval": PRESETS["turbo"].cache_interval}
            rows = {"turbo": (turbo, {}), "turbo with its cache": (turbo, cached), **rows}
        expected, exact_seconds = draw(exact, prompts, **asked)
        print(f"{sampler}, guidance {guidance:g}, exact: {summary(prompts, expected, expected)}", flush=True)
        for name, (pipeline, more) in rows.items():
            pictures, seconds = draw(pipeline, prompts, **asked, **more)
            line = f"{summary(prompts, pictures, expected)}, {exact_seconds / seconds:.2f} times as fast"
            print(f"{sampler}, guidance {guidance:g}, {name}: {line}", flush=True)


if __name__ == "__main__":
    main()
