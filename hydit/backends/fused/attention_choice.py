"""Which kernel does the attention of a DiT that hides some of its prompt's keys, beside Triton's other kernels."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hydit.backends.attention import HOPPER_KERNEL, attend_with, usable_kernels
from hydit.backends.base import backend_failures
from hydit.backends.checks import LARGE_PICTURE
from hydit.backends.contest import Work, contest
from hydit.backends.hopper import MASKED_HEAD_SIZE, kernel_digest
from hydit.host.devices import describe
from hydit.host.gpu import HOPPER
from hydit.stages.stage import DiT

Attentions = dict[str, Callable[..., Tensor]]
"""What `attend` does, by the name of its means."""

LAST_RESORT = "memory-efficient"


def ranked_attentions(folder: Path, dit: DiT, tokens: int) -> Attentions:
    """Return those that run on this GPU, fastest first. They are timed once for large pictures, and once for small."""
    attentions = _candidates(folder, dit, tokens)
    key = [*attentions, kernel_digest(), describe(dit.device), torch.__version__, dit.sizes, tokens >= LARGE_PICTURE]
    entrants = {name: partial(_on_noise, attention, dit, tokens) for name, attention in attentions.items()}
    return {name: attentions[name] for name in contest(folder, key, entrants) or attentions}


def _candidates(folder: Path, dit: DiT, tokens: int) -> Attentions:
    from hydit.backends.fused.prompt_attention import attend_in_two  # It needs Triton.

    attentions: Attentions = {LAST_RESORT: partial(attend_with, LAST_RESORT)}
    if dit.dtype != torch.bfloat16:
        return attentions
    for kernel in usable_kernels(dit, tokens, dit.device):
        if kernel != LAST_RESORT:
            attentions[f"{kernel} and Triton"] = partial(attend_in_two, kernel)
    if torch.cuda.get_device_capability(dit.device) == HOPPER and dit.sizes["head_size"] == MASKED_HEAD_SIZE:
        attentions[HOPPER_KERNEL] = partial(_attend_on_hopper, folder)
    return attentions


def _attend_on_hopper(folder: Path, *arguments: Tensor) -> Tensor:
    with backend_failures("hopper"):
        from hydit.backends.hopper.masked_attention import masked_attention  # It needs CUDA's bindings.

        return masked_attention(folder, *arguments)


def _on_noise(attention: Callable[..., Tensor], dit: DiT, tokens: int) -> Work:
    sizes = dit.sizes
    draw = partial(torch.randn, generator=torch.Generator(dit.device).manual_seed(0), device=dit.device)
    counts = [sizes["heads"], sizes["key_heads"], sizes["key_heads"]]
    q, k, v = draw(1, tokens, sum(counts), sizes["head_size"], dtype=dit.dtype).split(counts, dim=2)
    return partial(attention, q, k, v, draw(1, sizes["prompt"]))
