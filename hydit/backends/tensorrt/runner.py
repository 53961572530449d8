"""The engines of a DiT at one shape, sharing one scratch buffer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hydit.backends.attention import attend_with
from hydit.backends.tensorrt.engine import Context, Engine
from hydit.backends.tensorrt.signature import Signature
from hydit.model.architecture import Architecture
from hydit.model.layers import Weights
from hydit.model.stages import BEFORE_ATTENTION, SECOND_HALVES, Outputs, Stage

IN_ENGINE = "engine"


class EngineRunner:
    def __init__(self, arch: Architecture, contexts: Mapping[Signature, Context]) -> None:
        self.arch, self.contexts = arch, contexts
        self.attention = IN_ENGINE
        """Or the name of the PyTorch kernel that runs between the block's two halves."""
        size = max(context.scratch_size for context in contexts.values())
        self.scratch = torch.empty(size + 1, dtype=torch.uint8, device="cuda")

    @property
    def engines(self) -> list[Engine]:
        return [context.engine for context in self.contexts.values()]

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
        if stage in SECOND_HALVES and self.attention != IN_ENGINE:
            x, c, cos, sin, *context = inputs
            mixed = attend_with(self.attention, *self(BEFORE_ATTENTION, weights, x, c, cos, sin))
            return self(SECOND_HALVES[stage], weights, x, mixed, cos, sin, *context)
        return self.contexts[Signature.of(stage, self.arch, weights)](weights, inputs, self.scratch)
