"""Find the scales that 8-bit precision needs, on your weights. The first 8-bit run does this by itself."""

import argparse
from pathlib import Path

from hydit.cli import options as shared
from hydit.cli.prompts import add_prompts, read_prompts
from hydit.host.files import require_writable
from hydit.request.settings import EIGHT_BIT_PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=EIGHT_BIT_PRECISIONS, help="default: the GPU's best, or else fp8")
    parser.add_argument("--output", type=Path, metavar="FILE", help="for --scales (default: where runs look for it)")
    add_prompts(parser)
    shared.add_device(parser)
    shared.add_engine_dir(parser)
    shared.add_model(parser)


def run(options: argparse.Namespace) -> None:
    prompts = read_prompts(options)
    if options.output:
        require_writable(options.output.parent, "--output")
    else:
        require_writable(options.engine_dir, "--engine-dir")

    from hydit.model.eight_bit import BY_NAME
    from hydit.model.precision import best_eight_bit
    from hydit.pipeline import Pipeline
    from hydit.pipeline.calibration import calibrate
    from hydit.weights.scales import default_path

    pipeline = Pipeline(**shared.model_arguments(options), mode="torch", device=options.device)
    form = BY_NAME[options.precision or best_eight_bit(pipeline.device) or "fp8"]
    scales = calibrate(
        pipeline.config, pipeline.encoders, pipeline.denoiser.dit, form, prompts or pipeline.defaults.prompts
    )
    path = options.output or default_path(options.engine_dir, scales.weights, form.name)
    scales.write(path)
    print(f"The {form.name} scales are in {path}")
