"""Which kernel does the attention of a `Block`, beside Triton's other kernels."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hydit.backends.attention import HOPPER_KERNEL, INT8_KERNEL, attend_with, usable_kernels
from hydit.backends.base import backend_failures, fused_code
from hydit.backends.checks import LARGE_IMAGE
from hydit.backends.contest import Work, contest
from hydit.backends.hopper import HEAD_DIM
from hydit.host.devices import describe, is_hopper
from hydit.stages.stage import Attention, DiT, StepShape

LAST_RESORT = "memory-efficient"


def ranked_attentions(folder: Path, dit: DiT, shape: StepShape, precisions: Collection[str]) -> dict[str, Attention]:
    """Return those that run on this GPU, fastest first. They are timed once for large images, and once for small."""
    from hydit.backends.fused.int8_attention import attend_in_int8  # It needs Triton.

    attentions = _candidates(folder, dit, shape.seq_len) if "bf16" in precisions else {}
    if "int8" in precisions and dit.dtype != torch.float32:
        attentions[INT8_KERNEL] = attend_in_int8
    is_large = shape.seq_len >= LARGE_IMAGE
    key = [*attentions, fused_code(dit), describe(dit.device), torch.__version__, dit.sizes, is_large]
    entrants = {name: partial(_on_noise, attention, dit, shape) for name, attention in attentions.items()}
    return {name: attentions[name] for name in contest(folder, key, entrants) or attentions}


def _candidates(folder: Path, dit: DiT, seq_len: int) -> dict[str, Attention]:
    from hydit.backends.fused.prompt_attention import attend_in_two  # It needs Triton.

    attentions: dict[str, Attention] = {LAST_RESORT: partial(attend_with, LAST_RESORT)}
    if dit.dtype != torch.bfloat16:
        return attentions
    kernels = [kernel for kernel in usable_kernels(dit, seq_len, dit.device) if kernel != LAST_RESORT]
    if not dit.masks_text:
        return attentions | {kernel: partial(attend_with, kernel) for kernel in kernels}
    attentions |= {f"{kernel} and Triton": partial(attend_in_two, kernel) for kernel in kernels}
    if is_hopper(dit.device) and dit.sizes["head_dim"] == HEAD_DIM:
        attentions[HOPPER_KERNEL] = partial(_attend_on_hopper, folder)
    return attentions


def _attend_on_hopper(folder: Path, *arguments: Tensor) -> Tensor:
    with backend_failures("hopper"):
        from hydit.backends.hopper.masked_attention import masked_attention  # It needs CUDA's bindings.

        return masked_attention(folder, *arguments)


def _on_noise(attention: Attention, dit: DiT, shape: StepShape) -> Work:
    sizes = dit.sizes
    draw = partial(torch.randn, generator=torch.Generator(dit.device).manual_seed(0), device=dit.device)
    heads = [sizes["heads"], sizes["kv_heads"], sizes["kv_heads"]]
    q, k, v = draw(1, shape.seq_len, sum(heads), sizes["head_dim"], dtype=dit.dtype).split(heads, dim=2)
    if not dit.masks_text:
        return partial(attention, q, k, v)
    masked = sizes["prefix"] if dit.has_prefix else shape.sizes["masked"]
    return partial(attention, q, k, v, q.new_zeros(1, masked).float())
