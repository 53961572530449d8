"""Fused attention kernels, and finding the fastest on this GPU."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hydit.components.graphs import time_ms
from hydit.errors import is_out_of_memory
from hydit.stages.layers import attend

_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
ANY_KERNEL = "PyTorch's choice of kernel"


def without_plans() -> AbstractContextManager[object]:
    """Keep attention from cuDNN, which takes hundreds of milliseconds to plan for each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend_with(kernel: str, *arguments: Tensor) -> Tensor:
    """Take the arguments of `attend`."""
    if kernel == ANY_KERNEL:
        return attend(*arguments)
    with sdpa_kernel(_KERNELS[kernel]):
        return attend(*arguments)


def time_kernels(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> dict[str, float]:
    """Return the milliseconds for each kernel that takes these arguments of `attend` on this GPU."""
    kernels = list(_KERNELS)
    if len(others) > 1:
        kernels.remove("cuDNN")  # It would plan anew for each length of the prefix.
    return time_attentions({kernel: partial(attend_with, kernel) for kernel in kernels}, q, k, v, *others)


def time_attentions(attentions: Mapping[str, Callable[..., Tensor]], *arguments: Tensor) -> dict[str, float]:
    """Return the milliseconds for each. One that PyTorch has no kernel for on this GPU is left out."""
    times = {}
    for name, attention in attentions.items():
        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch explains an unsuitable kernel, then raises.
                times[name] = time_ms(partial(attention, *arguments))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
    return times
