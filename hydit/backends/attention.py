"""PyTorch's attention kernels and hydit's own for Hopper, and finding the fastest on this GPU.

hydit's runs a shape only if it suits the GPU, compiles, agrees with float32, and beats PyTorch's.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hydit.backends.base import ruling_out
from hydit.backends.checks import TOLERANCES, relative_error, require_near
from hydit.backends.findings import alone_on_gpu, remembered
from hydit.backends.hopper import HEAD_SIZE, kernel_digest
from hydit.components.graphs import time_ms
from hydit.errors import is_out_of_memory
from hydit.host.devices import describe
from hydit.host.gpu import HOPPER
from hydit.messages import Message
from hydit.stages.layers import HeadNorm, attend, normed_attention
from hydit.stages.stage import DiT

if TYPE_CHECKING:
    from hydit.backends.hopper.attention import HopperAttention

_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
ANY_KERNEL = "PyTorch's choice of kernel"
HOPPER_KERNEL = "hydit's attention kernel"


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


def suits_hopper(dit: DiT, device: torch.device | None) -> bool:
    stage, _ = dit.typical_call()
    if not stage.projections or dit.sizes["head_size"] != HEAD_SIZE or dit.dtype == torch.float32:
        return False
    return device is not None and device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER


def load_hopper_attention(engine_dir: Path) -> "HopperAttention":
    from hydit.backends.hopper.attention import HopperAttention  # It needs CUDA's bindings.

    return HopperAttention(engine_dir)


def is_hopper_fastest(engine_dir: Path, dit: DiT, shape: tuple[int, int]) -> bool:
    """Return whether the kernel is fastest for this batch and token count, on the current GPU, which it suits.

    The answer is kept.
    """
    device = torch.device("cuda", torch.cuda.current_device())
    key = [HOPPER_KERNEL, kernel_digest(), describe(device), torch.__version__, dit.sizes["heads"], dit.dtype, shape]
    with ruling_out(HOPPER_KERNEL):
        times = remembered(engine_dir, key, partial(_check_and_time, engine_dir, dit, shape, device))
        torch.cuda.empty_cache()
        return min(times, key=times.__getitem__) == HOPPER_KERNEL
    return False


def _check_and_time(engine_dir: Path, dit: DiT, shape: tuple[int, int], device: torch.device) -> dict[str, float]:
    """Return the milliseconds for self-attention. Only ours includes the norms, so a near tie goes to PyTorch."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=dit.dtype)

    q, k, v = draw(*shape, 3, dit.sizes["heads"], HEAD_SIZE).unbind(2)
    angles = draw(shape[1], HEAD_SIZE // 2).float()
    norm = HeadNorm(draw(HEAD_SIZE), draw(HEAD_SIZE), angles.cos(), angles.sin())
    ours = partial(load_hopper_attention(engine_dir), q, k, v, norm, norm)

    exact_norm = HeadNorm(*(tensor.float() for tensor in norm))
    expected = normed_attention(q[-1:].float(), k[-1:].float(), v[-1:].float(), exact_norm, exact_norm)
    error = relative_error(ours()[-1:], expected)
    remedy = Message("PyTorch's kernel takes its place")
    require_near(Message("its result"), Message("on random data"), error, TOLERANCES[dit.dtype], remedy)
    with alone_on_gpu(engine_dir):
        return {HOPPER_KERNEL: time_ms(ours)} | time_kernels(q, k, v)
