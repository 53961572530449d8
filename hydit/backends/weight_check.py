"""A backend against float32, stage by stage, on the user's own weights and prompt.

Random probes show that an engine computes the right function. Only real weights show whether it has the range and the
precision that they need. A first picture and `hydit verify --layers` both make this one check.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hydit.backends.base import Variant
from hydit.backends.findings import PASSED, Verdicts
from hydit.backends.probes import float32_outputs, tolerance
from hydit.components.precision import wider_precision
from hydit.errors import WeightsOverflowError
from hydit.host.activity import announce, report_progress
from hydit.host.devices import describe
from hydit.stages.layers import Weights
from hydit.stages.stage import Conditioning, DiT, Outputs, Runner, Stage
from hydit.weights.digests import tensor_digest

TIMES_EAGER = 3
"""A stage may have this many times the error of PyTorch in 16 bits, plus half the tolerance for random data."""
LARGE_PICTURE = 2048  # Tokens. Sums grow with them, so a pass on fewer does not stand for more.


def channel_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 distance with every channel weighed alike, so that a few massive ones cannot hide the
    rest.
    """
    exact = expected.float().flatten(0, -2)
    difference = actual.float().flatten(0, -2) - exact
    power = exact.square().mean(dim=0)
    power = power.clamp(min=power.median() + 1e-12)
    error = float((difference.square().mean(dim=0) / power).mean().sqrt())
    return error if math.isfinite(error) else math.inf


class Finding(NamedTuple):
    passed: bool
    text: str


class _Fault(Exception):
    pass


class _Comparison:
    """A runner for one sample. It hands on float32's results, so each stage is judged on its own."""

    def __init__(self, dit: DiT, run: Runner, batch: int) -> None:
        self._dit = dit
        self._run = run
        self._batch = batch
        self._timestep = 0
        self.worst = (0.0, "")

    def begin_step(self, index: int, count: int, timestep: int) -> None:
        report_progress(index, count)
        self._timestep = timestep

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
        device = self._dit.device
        used = stage.select(weights)
        exact = float32_outputs(stage, used, inputs)
        error = _worst(self._run_repeated(stage, weights, inputs), exact)
        place = self._dit.place_of(stage, weights)
        self.worst = max(self.worst, (error, place))
        floor = tolerance(used) / 2
        if error > floor:
            eager_error = _worst(stage.function(used, *inputs), exact)
            if math.isinf(error) and math.isinf(eager_error):
                raise WeightsOverflowError(
                    "these weights overflow in PyTorch too, in {place} at timestep {timestep}. Lower the LoRAs' "
                    "strength, or use {precision}",
                    place=place,
                    timestep=self._timestep,
                    precision=wider_precision(device),
                )
            if error > floor + TIMES_EAGER * eager_error:
                ours = "overflows" if math.isinf(error) else f"is {error:.1e} from float32"
                eager = f"PyTorch in 16 bits is {eager_error:.1e} from float32"
                raise _Fault(f"{place} {ours} at timestep {self._timestep}, where {eager}")
        return tuple(tensor.to(inputs[0].dtype) for tensor in exact)

    def _run_repeated(self, stage: Stage, weights: Weights, inputs: Sequence[Tensor]) -> Outputs:
        """The runner is bound to a batch size."""
        batched = stage.map_batched(lambda tensor: tensor.repeat_interleave(self._batch, dim=0), inputs)
        return tuple(output[-1:] for output in self._run(stage, weights, *batched))


def _worst(actual: Outputs, expected: Outputs) -> float:
    return max(channel_error(ours, theirs) for ours, theirs in zip(actual, expected, strict=True))


@torch.no_grad()
def compare_stages(dit: DiT, run: Runner, shape: Sequence[int], conditioning: Conditioning) -> Finding:
    """`run` is bound to latents of `shape`. One sample and one stage at a time are in float32, which bounds memory."""
    comparison = _Comparison(dit, run, batch=shape[0])
    noise = torch.randn((1, *shape[1:]), generator=torch.Generator().manual_seed(0)).to(dit.device)
    try:
        with torch.autocast(dit.device.type, enabled=False):  # A caller's would undo float32.
            dit.rehearse(comparison, noise, conditioning.rows(slice(-1, None)), comparison.begin_step)
    except _Fault as fault:
        return Finding(False, str(fault))
    error, place = comparison.worst
    return Finding(True, f"every stage is within its limit; the furthest from float32 is {place}, at {error:.1e}")


class WeightCheck:
    """Runs `compare_stages` once for each set of weights, variant and GPU."""

    def __init__(self, folder: Path, identity: Callable[[], object]) -> None:
        """`identity` returns that of the weights as they are now, with every adapter and its strength."""
        self._verdicts = Verdicts(folder)
        self.identity = identity

    def known_verdict(self, dit: DiT, variant: Variant, tokens: int) -> str | None:
        """Return PASSED, a fault, or None if the check has yet to run."""
        if dit.dtype == torch.float32 or not variant.backend.graphs:  # These are the references themselves.
            return PASSED
        return self._verdicts.get(self._key(dit, variant, tokens))

    def run(self, dit: DiT, variant: Variant, runner: Runner, shape: Sequence[int], conditioning: Conditioning) -> str:
        tokens = dit.token_count(shape)
        verdict = self.known_verdict(dit, variant, tokens)
        if verdict is None:
            announce("Checking {variant} against float32, once for these weights ...", variant=variant.title)
            torch.cuda.empty_cache()
            finding = compare_stages(dit, runner, shape, conditioning)
            torch.cuda.empty_cache()
            verdict = PASSED if finding.passed else finding.text
            self._verdicts.put(self._key(dit, variant, tokens), verdict)
        return verdict

    def _key(self, dit: DiT, variant: Variant, tokens: int) -> list[object]:
        runs = [variant.title, variant.code, variant.backend.library, describe(dit.device)]
        return [self.identity(), *map(tensor_digest, dit.attached), dit.dtype, *runs, tokens >= LARGE_PICTURE]
