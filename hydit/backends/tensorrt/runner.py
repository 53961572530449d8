"""The engines of a DiT at one shape, sharing one scratch buffer."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from hydit.backends.sdpa import attend_with
from hydit.backends.tensorrt.engine import Context, Engine
from hydit.backends.tensorrt.signature import Signature
from hydit.model.architecture import Architecture
from hydit.model.layers import NormedAttention, Weights
from hydit.model.stages import Outputs, Stage

IN_ENGINE = "engine"


class EngineRunner:
    def __init__(self, arch: Architecture, contexts: Mapping[Signature, Context]) -> None:
        self.arch = arch
        self.contexts = contexts
        self.attention = IN_ENGINE
        """Or the name of the PyTorch kernel that runs between the block's two halves."""
        self.normed_attention: NormedAttention | None = None
        """If set, it does all of a block's attention, between three engines."""
        size = max(context.scratch_size for context in contexts.values())
        self.scratch = torch.empty(size + 1, dtype=torch.uint8, device="cuda")

    @property
    def engines(self) -> list[Engine]:
        return [context.engine for context in self.contexts.values()]

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
        if stage.projections and self.normed_attention:
            return stage.projections.function(self, self.normed_attention, weights, *map(Tensor.contiguous, inputs))
        if stage.split and self.attention != IN_ENGINE:
            return stage.run_split(self, partial(attend_with, self.attention), weights, inputs)
        context = self.contexts[Signature.of(stage, self.arch, weights)]
        return context(weights, inputs, self.scratch)
