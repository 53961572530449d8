"""PyTorch's attention kernels and hydit's own for Hopper, and finding the fastest on this GPU.

hydit's runs a shape only if it suits the GPU, compiles, agrees with float32, and beats PyTorch's.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hydit.backends.checks import TOLERANCES, relative_error, require_near
from hydit.backends.contest import Entrant, Work, contest
from hydit.backends.hopper import HEAD_SIZE, kernel_digest
from hydit.host.devices import SDPA_KERNELS, can_attend, describe
from hydit.host.gpu import HOPPER
from hydit.messages import Message
from hydit.stages.layers import HeadNorm, attend, normed_attention
from hydit.stages.stage import DiT

if TYPE_CHECKING:
    from hydit.backends.hopper.attention import HopperAttention

ANY_KERNEL = "PyTorch's choice of kernel"
HOPPER_KERNEL = "hydit's attention kernel"


def without_plans() -> AbstractContextManager[object]:
    """Keep attention from cuDNN, which takes hundreds of milliseconds to plan for each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend_with(kernel: str, *arguments: Tensor) -> Tensor:
    """Take the arguments of `attend`."""
    if kernel == ANY_KERNEL:
        return attend(*arguments)
    with sdpa_kernel(SDPA_KERNELS[kernel]):
        return attend(*arguments)


def usable_kernels(dit: DiT, tokens: int, device: torch.device, is_masked: bool = False) -> list[str]:
    """Return those of PyTorch's kernels that, by its own guards, take this DiT's self-attention on this GPU."""
    heads = torch.empty(1, tokens, dit.sizes["heads"], dit.sizes["head_size"], dtype=dit.dtype, device=device)
    mask = heads.new_empty(1, 1, 1, tokens) if is_masked else None
    return [kernel for kernel in SDPA_KERNELS if can_attend(kernel, heads, heads, heads, mask)]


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
    entrants: dict[str, Entrant] = {HOPPER_KERNEL: partial(_checked_hopper_attention, engine_dir, dit, shape, device)}
    for kernel in usable_kernels(dit, shape[1], device):
        entrants[kernel] = partial(_pytorch_attention, kernel, dit, shape, device)
    times = contest(engine_dir, key, entrants)
    torch.cuda.empty_cache()
    return next(iter(times), None) == HOPPER_KERNEL


def _noise(dit: DiT, device: torch.device) -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dit.dtype)


def _pytorch_attention(kernel: str, dit: DiT, shape: tuple[int, int], device: torch.device) -> Work:
    return partial(attend_with, kernel, *_noise(dit, device)(*shape, 3, dit.sizes["heads"], HEAD_SIZE).unbind(2))


def _checked_hopper_attention(engine_dir: Path, dit: DiT, shape: tuple[int, int], device: torch.device) -> Work:
    """Only this entrant's time includes the norms, so a near tie goes to PyTorch."""
    draw = _noise(dit, device)
    q, k, v = draw(*shape, 3, dit.sizes["heads"], HEAD_SIZE).unbind(2)
    angles = draw(shape[1], HEAD_SIZE // 2).float()
    norm = HeadNorm(draw(HEAD_SIZE), draw(HEAD_SIZE), angles.cos(), angles.sin())
    ours = partial(load_hopper_attention(engine_dir), q, k, v, norm, norm)

    exact_norm = HeadNorm(*(tensor.float() for tensor in norm))
    expected = normed_attention(q[-1:].float(), k[-1:].float(), v[-1:].float(), exact_norm, exact_norm)
    error = relative_error(ours()[-1:], expected)
    remedy = Message("PyTorch's kernel takes its place")
    require_near(Message("its result"), Message("on random data"), error, TOLERANCES[dit.dtype], remedy)
    return ours
