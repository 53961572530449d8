"""`--infer-mode fa`: fused attention and Triton kernels, under a CUDA graph.

The kernels take the batch and the token count as arguments, so a new size compiles nothing. Triton keeps what it has
compiled on disk for later processes.
"""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from hydit.backends.base import Backend
from hydit.backends.fused.block import block, merge
from hydit.backends.probes import require_correct
from hydit.model.dit import DiT
from hydit.model.layers import Weights
from hydit.model.stages import BLOCK, MERGE, Outputs, Runner, Stage

_FUSED: dict[Stage, Callable[..., Outputs]] = {BLOCK: block, MERGE: merge}


def run_fused(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    return _FUSED.get(stage, stage.function)(weights, *(tensor.contiguous() for tensor in inputs))


class FusedBackend(Backend):
    name = "fa"
    graphs = True

    def __init__(self) -> None:
        super().__init__()
        self.library += f", Triton {triton.__version__}"

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        kinds = {(stage, *(t.dtype for t in w.values())): (stage, w) for stage, w in dit.calls() if stage in _FUSED}
        for stage, weights in kinds.values():
            remedy = f"Use --infer-mode trt or torch on {torch.cuda.get_device_name()}"
            require_correct(run_fused, stage, dit.arch, weights, (batch, tokens), f"the fused {stage.name}", remedy)
        return run_fused
