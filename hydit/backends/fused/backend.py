"""`--infer-mode fa`: fused attention and Triton kernels, under a CUDA graph.

The kernels take the batch and the token count as arguments, so a new size compiles nothing. Triton keeps what it has
compiled on disk for later processes.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from hydit.backends.base import Backend, Variant
from hydit.backends.fused.block import block, merge
from hydit.backends.fused.decoder import fused_decoder
from hydit.backends.probes import require_correct, require_decodes
from hydit.backends.verdicts import Verdicts
from hydit.model.dit import DiT
from hydit.model.layers import Weights
from hydit.model.stages import BLOCK, BLOCK_WITH_PICTURE, MERGE, Outputs, Runner, Stage
from hydit.request import MIN_SIDE, Size
from hydit.vae import Decoder, Vae
from hydit.weights.fingerprint import fingerprint_of

_FUSED: dict[Stage, Callable[..., Outputs]] = {BLOCK: block, BLOCK_WITH_PICTURE: block, MERGE: merge}


def run_fused(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    return _FUSED.get(stage, stage.function)(weights, *(tensor.contiguous() for tensor in inputs))


@cache
def kernel_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class FusedBackend(Backend):
    name = "fa"
    graphs = True

    def __init__(self, folder: Path | None = None) -> None:
        """`folder` keeps the results of checks for later processes."""
        super().__init__()
        self.library += f", Triton {triton.__version__}"
        self._verdicts = Verdicts(folder)
        self._decoders: dict[Vae, Vae] = {}

    def decoder(self, vae: Vae, size: Size) -> Decoder:
        if vae not in self._decoders:
            fused = fused_decoder(vae)
            remedy = "Use --infer-mode trt or torch"
            check = partial(require_decodes, fused, vae, (MIN_SIDE, MIN_SIDE), "the fused VAE", remedy)
            self._check_once([fingerprint_of(vae.state_dict()), vae.dtype], check)
            self._decoders[vae] = fused
        return self._decoders[vae]

    def variants(self, dit: DiT, batch: int, tokens: int) -> Iterator[Variant]:
        yield Variant(self, self.name, kernel_digest(), partial(self.runner, dit, batch, tokens))

    def runner(self, dit: DiT, batch: int, tokens: int) -> Runner:
        kinds = {(stage, *(t.dtype for t in w.values())): (stage, w) for stage, w in dit.calls() if stage in _FUSED}
        shape = (batch, tokens)
        remedy = f"Use --infer-mode trt or torch on {torch.cuda.get_device_name()}"
        for (_, *dtypes), (stage, weights) in kinds.items():
            subject = f"the fused {stage.name}"
            check = partial(require_correct, run_fused, stage, dit.arch, weights, shape, subject, remedy)
            self._check_once([stage.name, dit.arch, dtypes, shape], check)
        return run_fused

    def _check_once(self, case: list[object], check: Callable[[], None]) -> None:
        self._verdicts.pass_once([kernel_digest(), self.library, torch.cuda.get_device_name(), *case], check)
