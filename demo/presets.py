"""The presets' errors, on the scenes that had no part in choosing them: python -m demo.presets"""

import argparse
import itertools
from typing import Any

from PIL import Image

from demo.captions import chinese, combinations, english
from demo.skipping import STEPS, Prompts, summary
from hydit import Pipeline
from hydit.families.hunyuandit import PRESETS
from hydit.request.settings import MODES, NOISY_SAMPLERS
from hydit.request.sizes import MAX_IMAGES
from hydit.request.table import DIFFUSION_SAMPLERS

FIRST_SEED = 1000  # Beyond those of the sweeps.


def draw(pipeline: Pipeline, prompts: Prompts, images: int, **options: Any) -> list[Image.Image]:
    """`images` of each prompt in turn, each with a seed of its own."""
    drawn = []
    for index, (_, text) in enumerate(prompts):
        for done in range(0, images, MAX_IMAGES):
            seed = FIRST_SEED + images * index + done
            result = pipeline(text, seed=seed, images=min(MAX_IMAGES, images - done), **options)
            drawn += [picture.image for picture in result.pictures]
    return drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samplers", nargs="+", choices=DIFFUSION_SAMPLERS, default=["ddpm", "ddim", "dpmms"])
    parser.add_argument("--guidances", nargs="+", type=float, default=[2.0, 6.0])
    parser.add_argument("--presets", nargs="+", choices=("fast", "turbo"), default=["fast", "turbo"])
    parser.add_argument("--seeds", type=int, default=3, help="for each of 32 prompts")
    parser.add_argument("--infer-mode", choices=MODES, default="torch")
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    scenes = combinations(held_out=True)[1::2]
    prompts = [(scene, caption(scene)) for scene in scenes for caption in (english, chinese)]
    by_picture = [prompt for prompt in prompts for _ in range(options.seeds)]
    exact = Pipeline(demo=True, mode=options.infer_mode)
    fast = Pipeline(demo=True, mode=options.infer_mode, preset="fast")
    turbo = Pipeline(demo=True, mode=options.infer_mode, preset="turbo", precision="int8")
    for sampler, guidance in itertools.product(options.samplers, options.guidances):
        asked = {"steps": options.steps, "sampler": sampler, "guidance": guidance}
        rows: dict[str, tuple[Pipeline, dict[str, Any]]] = {}
        if "fast" in options.presets:
            rows["fast"] = (fast, {})
        if "turbo" in options.presets and sampler in NOISY_SAMPLERS:
            rows["turbo"] = (turbo, {})
            if PRESETS["turbo"].short_cuts(sampler, options.steps, guidance).evaluations:
                rows["turbo with its cache"] = (turbo, {"cache_interval": PRESETS["turbo"].cache_interval})
        case = f"{sampler}, {options.steps} steps, guidance {guidance:g}"
        expected = draw(exact, prompts, options.seeds, **asked)
        print(f"{case}, exact: {summary(by_picture, expected, expected)}", flush=True)
        for name, (pipeline, more) in rows.items():
            pictures = draw(pipeline, prompts, options.seeds, **asked, **more)
            print(f"{case}, {name}: {summary(by_picture, pictures, expected)}", flush=True)


if __name__ == "__main__":
    main()
