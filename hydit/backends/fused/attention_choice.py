"""Which kernel does the attention of a DiT that hides some of its prompt's keys, beside Triton's other kernels."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hydit.backends.attention import HOPPER_KERNEL, attend_with, time_attentions
from hydit.backends.base import backend_failures, ruling_out
from hydit.backends.checks import LARGE_PICTURE
from hydit.backends.findings import Timings, alone_on_gpu, remembered
from hydit.backends.hopper import MASKED_HEAD_SIZE, kernel_digest
from hydit.host.devices import describe
from hydit.host.gpu import HOPPER
from hydit.stages.stage import DiT

Attentions = dict[str, Callable[..., Tensor]]
"""What `attend` does, by the name of its means."""

LAST_RESORT = "memory-efficient"


def ranked_attentions(folder: Path, dit: DiT, tokens: int) -> Attentions:
    """Return those that run on this GPU, fastest first. They are timed once for large pictures, and once for small."""
    attentions = _candidates(folder, dit)
    if len(attentions) == 1:
        return attentions
    measure = partial(_measure, folder, attentions, dit, tokens)
    key = [*attentions, kernel_digest(), describe(dit.device), torch.__version__, dit.sizes, tokens >= LARGE_PICTURE]
    times = remembered(folder, key, measure)
    return {name: attentions[name] for name in sorted(times, key=times.__getitem__) if name in attentions}


def _candidates(folder: Path, dit: DiT) -> Attentions:
    from hydit.backends.fused.prompt_attention import attend_in_two  # It needs Triton.

    attentions: Attentions = {LAST_RESORT: partial(attend_with, LAST_RESORT)}
    if dit.dtype != torch.bfloat16:
        return attentions
    attentions |= {f"{kernel} and Triton": partial(attend_in_two, kernel) for kernel in ("cuDNN", "flash")}
    if torch.cuda.get_device_capability(dit.device) == HOPPER and dit.sizes["head_size"] == MASKED_HEAD_SIZE:
        attentions[HOPPER_KERNEL] = partial(_attend_on_hopper, folder)
    return attentions


def _attend_on_hopper(folder: Path, *arguments: Tensor) -> Tensor:
    with backend_failures("hopper"):
        from hydit.backends.hopper.masked_attention import masked_attention  # It needs CUDA's bindings.

        return masked_attention(folder, *arguments)


def _measure(folder: Path, attentions: Attentions, dit: DiT, tokens: int) -> Timings:
    sizes = dit.sizes
    draw = partial(torch.randn, generator=torch.Generator(dit.device).manual_seed(0), device=dit.device)
    counts = [sizes["heads"], sizes["key_heads"], sizes["key_heads"]]
    q, k, v = draw(1, tokens, sum(counts), sizes["head_size"], dtype=dit.dtype).split(counts, dim=2)
    key_bias = draw(1, sizes["prompt"])
    times: Timings = {}
    with alone_on_gpu(folder):
        for name, attention in attentions.items():
            with ruling_out(name):
                times |= time_attentions({name: attention}, q, k, v, key_bias)
    return times
