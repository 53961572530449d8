"""The kernel runs a shape only if it suits the GPU, compiles, agrees with float32, and beats PyTorch's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hydit.backends.attention import HOPPER_KERNEL, attend_with, suits_hopper, usable_kernels
from hydit.backends.base import fused_code
from hydit.backends.checks import TOLERANCES, relative_error, require_near
from hydit.backends.contest import Entrant, Work, contest
from hydit.families.hunyuandit.hopper import HEAD_DIM
from hydit.families.hunyuandit.stages.layers import HeadNorm, NormedAttention, normed_attention
from hydit.host.devices import describe
from hydit.messages import Message
from hydit.stages.stage import DiT, StepShape

PYTORCH_ATTENTION = "PyTorch's kernel"


def ranked_attentions(folder: Path, dit: DiT, shape: StepShape) -> dict[str, NormedAttention | None]:
    """Return PyTorch's attention, which is None, and the kernel where it runs on the current GPU, the faster first."""
    pytorch: dict[str, NormedAttention | None] = {PYTORCH_ATTENTION: None}
    device = torch.device("cuda", torch.cuda.current_device())
    if not suits_hopper(dit, device):
        return pytorch
    key = [HOPPER_KERNEL, fused_code(dit), describe(device), torch.__version__, dit.sizes["heads"], dit.dtype, shape]
    entrants: dict[str, Entrant] = {HOPPER_KERNEL: partial(_checked_kernel, folder, dit, shape, device)}
    for kernel in usable_kernels(dit, shape.seq_len, device):
        entrants[kernel] = partial(_pytorch_kernel, kernel, dit, shape, device)
    ranked = list(contest(folder, key, entrants))
    torch.cuda.empty_cache()
    if HOPPER_KERNEL not in ranked:
        return pytorch
    own = {HOPPER_KERNEL: _load(folder)}
    return {**own, **pytorch} if ranked[0] == HOPPER_KERNEL else {**pytorch, **own}


def _load(folder: Path) -> NormedAttention:
    from hydit.families.hunyuandit.hopper.attention import HopperAttention  # It needs CUDA's bindings.

    return HopperAttention(folder)


def _noise(dit: DiT, device: torch.device) -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dit.dtype)


def _pytorch_kernel(kernel: str, dit: DiT, shape: StepShape, device: torch.device) -> Work:
    qkv = _noise(dit, device)(shape.batch, shape.seq_len, 3, dit.sizes["heads"], HEAD_DIM)
    return partial(attend_with, kernel, *qkv.unbind(2))


def _checked_kernel(folder: Path, dit: DiT, shape: StepShape, device: torch.device) -> Work:
    """Only this entrant's time includes the norms, so a near tie goes to PyTorch."""
    draw = _noise(dit, device)
    q, k, v = draw(shape.batch, shape.seq_len, 3, dit.sizes["heads"], HEAD_DIM).unbind(2)
    angles = draw(shape.seq_len, HEAD_DIM // 2).float()
    norm = HeadNorm(draw(HEAD_DIM), draw(HEAD_DIM), angles.cos(), angles.sin())
    ours = partial(_load(folder), q, k, v, norm, norm)

    exact_norm = HeadNorm(*(tensor.float() for tensor in norm))
    expected = normed_attention(q[-1:].float(), k[-1:].float(), v[-1:].float(), exact_norm, exact_norm)
    error = relative_error(ours()[-1:], expected)
    remedy = Message("PyTorch's kernel takes its place")
    require_near(Message("its result"), Message("on random data"), error, TOLERANCES[dit.dtype], remedy)
    return ours
