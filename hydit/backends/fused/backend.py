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
from hydit.backends.fused.decoder import fused_decoder
from hydit.backends.probes import require_correct, require_decodes
from hydit.model.dit import DiT
from hydit.model.layers import Weights
from hydit.model.stages import BLOCK, BLOCK_WITH_PICTURE, MERGE, Outputs, Runner, Stage
from hydit.request import MIN_SIDE, Size
from hydit.vae import Decoder, Vae

_FUSED: dict[Stage, Callable[..., Outputs]] = {BLOCK: block, BLOCK_WITH_PICTURE: block, MERGE: merge}


def run_fused(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    return _FUSED.get(stage, stage.function)(weights, *(tensor.contiguous() for tensor in inputs))


class FusedBackend(Backend):
    name = "fa"
    graphs = True

    def __init__(self) -> None:
        super().__init__()
        self.library += f", Triton {triton.__version__}"
        self._decoders: dict[Vae, Vae] = {}

    def decoder(self, vae: Vae, size: Size) -> Decoder:
        if vae not in self._decoders:
            fused = fused_decoder(vae)
            require_decodes(fused, vae, (MIN_SIDE, MIN_SIDE), "the fused VAE", "Use --infer-mode trt or torch")
            self._decoders[vae] = fused
        return self._decoders[vae]

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        kinds = {(stage, *(t.dtype for t in w.values())): (stage, w) for stage, w in dit.calls() if stage in _FUSED}
        for stage, weights in kinds.values():
            remedy = f"Use --infer-mode trt or torch on {torch.cuda.get_device_name()}"
            require_correct(run_fused, stage, dit.arch, weights, (batch, tokens), f"the fused {stage.name}", remedy)
        return run_fused
