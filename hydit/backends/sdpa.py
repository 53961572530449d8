"""Fused attention kernels, and finding the fastest on this GPU."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hydit.backends.base import can_run_triton
from hydit.backends.findings import alone_on_gpu, remembered
from hydit.backends.weight_check import LARGE_PICTURE
from hydit.components.graphs import time_ms
from hydit.errors import is_out_of_memory
from hydit.host.devices import describe
from hydit.stages.layers import attend
from hydit.stages.stage import DiT

_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
ANY_KERNEL = "PyTorch's choice of kernel"
_IN_TWO = {f"{kernel} and Triton": kernel for kernel in ("cuDNN", "flash")}
"""Where some of a prompt's keys are hidden, a Triton kernel can take those, and leave the picture's to one of these."""


def without_plans() -> AbstractContextManager[object]:
    """Keep attention from cuDNN, which takes hundreds of milliseconds to plan for each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend_with(kernel: str, *arguments: Tensor) -> Tensor:
    """Take the arguments of `attend`."""
    if kernel == ANY_KERNEL:
        return attend(*arguments)
    if kernel in _IN_TWO:
        from hydit.backends.fused.prompt_attention import attend_in_two

        return attend_in_two(_IN_TWO[kernel], *arguments)
    with sdpa_kernel(_KERNELS[kernel]):
        return attend(*arguments)


def time_kernels(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> dict[str, float]:
    """Return the milliseconds for each kernel that takes these arguments of `attend` on this GPU."""
    kernels = list(_KERNELS)
    if len(others) > 1:
        kernels.remove("cuDNN")  # It would plan anew for each length of the prefix.
    if others and q.element_size() == 2 and can_run_triton():
        kernels = ["memory-efficient", *_IN_TWO]
    times = {}
    for kernel in kernels:
        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch explains an unsuitable kernel, then raises.
                times[kernel] = time_ms(partial(attend_with, kernel, q, k, v, *others))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
    return times


def fastest_masked_kernel(folder: Path | None, dit: DiT, shape: tuple[int, int]) -> str:
    """Return the kernel for a DiT that hides keys. It is timed once for large pictures, and once for small ones."""
    batch, tokens = shape
    sizes = dit.sizes

    def measure() -> dict[str, float]:
        draw = partial(torch.randn, generator=torch.Generator(dit.device).manual_seed(0), device=dit.device)
        counts = [sizes["heads"], sizes["key_heads"], sizes["key_heads"]]
        q, k, v = draw(batch, tokens, sum(counts), sizes["head_size"], dtype=dit.dtype).split(counts, dim=2)
        with alone_on_gpu(folder) if folder else nullcontext():
            return time_kernels(q, k, v, draw(batch, sizes["prompt"]))

    key = ["masked attention", describe(dit.device), torch.__version__, sizes, dit.dtype, tokens >= LARGE_PICTURE]
    times = remembered(folder, key, measure) if folder else measure()
    return min(times, key=times.__getitem__, default=ANY_KERNEL)
