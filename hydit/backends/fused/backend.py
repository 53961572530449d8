"""`--infer-mode fa`: fused attention and Triton kernels.

The kernels take the batch and the token count as arguments, so a new size compiles nothing. Triton keeps what it has
compiled on disk for later processes.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name

import torch
import triton
from torch import Tensor

from hydit.backends.attention import HOPPER_KERNEL, is_hopper_fastest, load_hopper_attention, suits_hopper
from hydit.backends.base import Backend, Variant, fused_code
from hydit.backends.checks import require_correct, require_decodes
from hydit.backends.findings import Verdicts
from hydit.backends.fused.attention_choice import ranked_attentions
from hydit.backends.fused.decoder import fused_decoder
from hydit.backends.hopper import kernel_digest
from hydit.components.vae import Decoder, VaeDecoder
from hydit.host.installation import source_digest
from hydit.request.sizes import MIN_SIDE, Size
from hydit.stages.layers import Weights
from hydit.stages.stage import DiT, Outputs, Runner, Stage
from hydit.weights.digests import tensor_digest

PYTORCH_ATTENTION = "PyTorch's kernel"

_fused_form = cache(resolve_name)


def run_fused(
    stage: Stage,
    weights: Weights,
    /,
    *inputs: Tensor,
    attention: Callable[..., Tensor] | None = None,
    **options: Runner,
) -> Outputs:
    """Run a stage's fused form, which takes the other arguments, or the stage itself if it has none."""
    contiguous = [tensor.contiguous() for tensor in inputs]
    if stage.fused is None:
        return stage.function(weights, *contiguous)
    return _fused_form(stage.fused)(attention, weights, *contiguous, **options)


class FusedBackend(Backend):
    name = "fa"
    graphs = True

    def __init__(self, folder: Path) -> None:
        """`folder` keeps the results of checks for later processes, and the Hopper kernel."""
        super().__init__()
        self.library += f", Triton {triton.__version__}"
        self._folder = folder
        self._verdicts = Verdicts(folder)
        self._decoder: tuple[VaeDecoder, VaeDecoder] | None = None
        """The last VAE, and its fused copy."""

    def code(self, dit: DiT) -> str:
        return fused_code(dit) + kernel_digest()

    def decoder(self, vae: VaeDecoder, size: Size) -> Decoder:
        if self._decoder is None or self._decoder[0] is not vae:
            self._decoder = None
            fused = fused_decoder(vae)
            remedy = "Use --infer-mode trt or torch"
            check = partial(require_decodes, fused, vae, (MIN_SIDE, MIN_SIDE), "the fused VAE", remedy)
            self._check_once([source_digest(__package__), tensor_digest(vae.state_dict()), vae.dtype], check)
            self._decoder = (vae, fused)
        return self._decoder[1]

    def variants(self, dit: DiT, batch: int, tokens: int) -> Iterator[Variant]:
        shape = (batch, tokens)
        folder = self._folder
        if dit.typical_call()[0].hides_keys:
            for name, attention in ranked_attentions(folder, dit, tokens).items():
                load = partial(self._checked, partial(run_fused, attention=attention), name, dit, shape)
                yield Variant(self, f"{self.name} with {name}", self.code(dit), load)
            return
        is_suited = suits_hopper(dit, torch.device("cuda", torch.cuda.current_device()))
        if is_suited and is_hopper_fastest(folder, dit, shape):
            run = partial(run_fused, attention=load_hopper_attention(folder))
            load = partial(self._checked, run, HOPPER_KERNEL, dit, shape)
            yield Variant(self, f"{self.name} with {HOPPER_KERNEL}", self.code(dit), load)
        yield Variant(self, self.name, self.code(dit), partial(self._checked, run_fused, PYTORCH_ATTENTION, dit, shape))

    def _checked(self, run: Runner, attention: str, dit: DiT, shape: tuple[int, int]) -> Runner:
        examples = {}  # One for each stage and mix of precisions.
        for stage, weights in dit.calls():
            if stage.fused:
                examples[stage, tuple(tensor.dtype for tensor in weights.values())] = weights
        remedy = f"Use --infer-mode trt or torch on {torch.cuda.get_device_name()}"
        for (stage, dtypes), weights in examples.items():
            check = partial(require_correct, run, stage, dit.sizes, weights, shape, f"the fused {stage.name}", remedy)
            self._check_once([self.code(dit), attention, stage.name, dit.sizes, dtypes, shape], check)
        self.notes[shape] = f"self-attention by {attention}"
        return run

    def _check_once(self, case: list[object], check: Callable[[], None]) -> None:
        self._verdicts.pass_once([self.library, torch.cuda.get_device_name(), *case], check)
