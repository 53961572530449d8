"""Find the scales that 8-bit precision needs, on your weights. The first 8-bit run does this by itself."""

import argparse
from pathlib import Path

from hydit.cli import options as shared
from hydit.files import require_writable
from hydit.settings import EIGHT_BIT_PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=EIGHT_BIT_PRECISIONS, help="default: the GPU's best, or else fp8")
    parser.add_argument("--output", type=Path, metavar="FILE", help="for --scales (default: where runs look for it)")
    shared.add_prompts(parser)
    shared.add_device(parser)
    shared.add_engine_dir(parser)
    shared.add_model(parser)


def run(options: argparse.Namespace) -> None:
    prompts = shared.read_prompts(options)
    require_writable(*((options.output.parent, "--output") if options.output else (options.engine_dir, "--engine-dir")))

    from hydit.devices import best_eight_bit
    from hydit.model.eight_bit import BY_NAME
    from hydit.pipeline import Pipeline
    from hydit.quantization.calibrate import calibrate
    from hydit.quantization.scales import default_path

    pipeline = Pipeline(**shared.model_arguments(options), mode="torch", device=options.device)
    form = BY_NAME[options.precision or best_eight_bit(pipeline.device) or "fp8"]
    scales = calibrate(pipeline, pipeline.denoiser.dit, form, prompts or pipeline.defaults.prompts)
    scales.write(path := options.output or default_path(options.engine_dir, scales.weights, form.name))
    print(f"The {form.name} scales are in {path}")
