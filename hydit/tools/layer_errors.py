"""Each block's error from the unquantised weights, for `hydit verify --layers`.

The pipeline under test rehearses a few steps, and each stage's outputs are kept on the host. The reference then takes
the same steps. Each of its stages is compared with the kept outputs and hands those on, so both get the same inputs.
The two pipelines are never on the device together.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hydit.backends.checks import channel_error, rehearse, run_one_sample
from hydit.pipeline.generation import bound_stages
from hydit.pipeline.loaded_model import LoadedModel
from hydit.request.request import Job
from hydit.stages.layers import Weights
from hydit.stages.stage import Outputs, Stage

OnStage = Callable[[str, Outputs], Outputs]
"""It is given a stage's place and its outputs, and returns those to go on with."""


@torch.no_grad()
def _rehearse_with(model: LoadedModel, job: Job, on_stage: OnStage) -> None:
    with bound_stages(model, job) as (dit, run, shape, conditioning):

        def watched(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
            return on_stage(dit.place_of(stage, weights), run_one_sample(run, shape[0], stage, weights, inputs))

        rehearse(dit, watched, shape, conditioning, on_step=lambda *_: None)


def stage_outputs(model: LoadedModel, job: Job) -> list[Outputs]:
    kept: list[Outputs] = []

    def keep(place: str, outputs: Outputs) -> Outputs:
        kept.append(tuple(output.to("cpu", copy=True) for output in outputs))
        return outputs

    _rehearse_with(model, job, keep)
    return kept


def errors_from(reference: LoadedModel, job: Job, kept: list[Outputs]) -> dict[str, float]:
    """Return, for each place, the largest error of the `kept` outputs at any timestep."""
    remaining = iter(kept)
    errors: dict[str, float] = {}

    def compare(place: str, expected: Outputs) -> Outputs:
        actual = tuple(ours.to(theirs) for ours, theirs in zip(next(remaining), expected, strict=True))
        errors[place] = max(errors.get(place, 0.0), *map(channel_error, actual, expected))
        return actual

    _rehearse_with(reference, job, compare)
    return errors
