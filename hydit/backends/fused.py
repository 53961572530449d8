"""`--infer-mode fa`: fused attention under a CUDA graph."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hydit.model.dit import DiT
from hydit.model.layers import Weights
from hydit.model.stages import Outputs, Runner, Stage

_BY_SPEED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def _run(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    with sdpa_kernel(_BY_SPEED, set_priority=True):
        return stage.function(weights, *inputs)


class FusedBackend:
    name = "fa"
    graphs = True

    def __init__(self) -> None:
        self.library = f"PyTorch {torch.__version__}"
        self.notes: dict[tuple[int, int], str] = {}

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        return _run
