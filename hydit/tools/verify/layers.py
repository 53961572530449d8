"""Finding the first stage of a real run that departs from float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hydit.backends.base import Backend
from hydit.backends.denoiser import Denoiser
from hydit.backends.probes import error_from_float32, tolerance
from hydit.components.device_weights import FileWeights
from hydit.model.dit import DiT
from hydit.model.layers import Weights
from hydit.model.stages import EMBED, MERGE, Outputs, Runner, Stage
from hydit.pipeline import Pipeline
from hydit.request.request import Request


@dataclass(frozen=True)
class Finding:
    passed: bool
    text: str


class _Fault(Exception):
    pass


class _Comparing(Backend):
    """Runs each stage on the real backend, and again in float32 from the same inputs and the checkpoint's weights."""

    def __init__(self, backend: Backend, dit: DiT, exact: DiT) -> None:
        super().__init__()
        self._backend = backend
        self._first = dit.weights
        self._known: dict[int, tuple[str, Weights]] = {id(dit.weights): ("the {} stage", exact.weights)}
        for index, (block, same) in enumerate(zip(dit.blocks, exact.blocks, strict=True)):
            self._known[id(block)] = f"block {index}", same
        self._runners: dict[tuple[int, int], Runner] = {}
        self._step = 0
        self.worst = (0.0, "")

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        if (batch, tokens) not in self._runners:
            self._runners[batch, tokens] = self._backend.runner(dit, batch, tokens)

        def run(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
            outputs = self._runners[batch, tokens](stage, weights, *inputs)
            self._compare(stage, weights, inputs, outputs)
            return outputs

        return run

    def _compare(self, stage: Stage, weights: Weights, inputs: Outputs, outputs: Outputs) -> None:
        if stage is EMBED and weights is self._first:
            self._step += 1
        name, exact = self._known.get(id(weights), ("a {} stage of the ControlNet", weights))
        where = name.format(stage.name)
        if stage is MERGE:
            where += "'s skip merge"
        where += f" at step {self._step}"
        for port, tensor in zip(stage.inputs + stage.outputs, inputs + outputs, strict=True):
            if not tensor.isfinite().all():
                raise _Fault(f"{where} overflows: {port} has a NaN or an infinity")
        error = error_from_float32(stage, stage.select(exact), inputs, outputs)
        limit = tolerance(stage.select(weights))
        if error > limit:
            raise _Fault(f"{where} goes wrong: it is {error:.1e} from float32, and the limit is {limit:.0e}")
        self.worst = max(self.worst, (error, where))


@torch.no_grad()
def first_fault(pipeline: Pipeline, request: Request) -> Finding:
    adapters = pipeline.adapters
    job = pipeline.resolve(request)
    pipeline.model.use_adapters(job)
    exact = FileWeights(pipeline.files, pipeline.device, torch.float32, None)
    adapters.merge(adapters.reader.find(job), exact)
    dit = adapters.dit
    comparing = _Comparing(pipeline.backend, dit, exact.dit)
    try:
        pipeline.sample(job, pipeline.guide(job, Denoiser(dit, comparing)))
    except _Fault as fault:
        return Finding(False, str(fault))
    error, where = comparing.worst
    return Finding(True, f"every stage is within its limit; the furthest from float32 is {where}, at {error:.1e}")
