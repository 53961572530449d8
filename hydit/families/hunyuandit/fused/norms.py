"""Layer norms with the element-wise work around them, and the conversion into the next linear layer's format."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydit.backends.fused.matmul import convert
from hydit.families.hunyuandit.stages import layers
from hydit.stages.layers import Weights
from hydit.stages.quantization import OutputQuantization


@triton.jit
def _quantize_kernel(
    x: tl.tensor, scale: tl.tensor, out: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
) -> None:
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * DIM + channels
    mask = channels < DIM
    values = tl.load(x + offsets, mask).to(tl.float32)
    tl.store(out + offsets, convert(values, scale, channels, mask, STEP, out.dtype.element_ty), mask)


def quantize_output(x: Tensor, quantization: OutputQuantization) -> Tensor:
    """Quantise a result, [..., dim], that another library computed."""
    if x.dtype == quantization.dtype:
        return x
    out = torch.empty(x.shape, dtype=quantization.dtype, device=x.device)
    dim = x.shape[-1]
    block = 2048
    grid = (x.numel() // dim, triton.cdiv(dim, block))
    _quantize_kernel[grid](
        x=x.contiguous(), scale=quantization.scale, out=out, DIM=dim, BLOCK=block, STEP=quantization.step
    )
    return out


EPSILON = tl.constexpr(layers.EPSILON)


@triton.jit(do_not_specialize=["seq_len"])
def _layer_norm_kernel(
    x: tl.tensor,
    right: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shift: tl.tensor,
    added: tl.tuple,
    ahead: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    seq_len: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    mask = channels < DIM
    if right is None:
        values = tl.load(x + token * DIM + channels, mask, 0).to(tl.float32)
    else:
        offsets = token * (DIM // 2) + channels
        left = channels < DIM // 2
        values = (tl.load(x + offsets, left, 0) + tl.load(right + offsets - DIM // 2, mask & ~left, 0)).to(tl.float32)
    if added is not None:
        carried = values
        for index in tl.static_range(len(added)):
            carried += tl.load(added[index] + channels, mask, 0)
        tl.store(residual + token * DIM + channels, carried, mask)
    if ahead is not None:
        for index in tl.static_range(len(ahead)):
            values -= tl.load(ahead[index] + channels, mask, 0)
    centred = tl.where(mask, values - tl.sum(values) / DIM, 0)
    values = centred * tl.rsqrt(tl.sum(centred * centred) / DIM + EPSILON)
    values = values * tl.load(weight + channels, mask) + tl.load(bias + channels, mask)
    if shift is not None:
        values += tl.load(shift + token // seq_len * DIM + channels, mask)
    tl.store(out + token * DIM + channels, convert(values, None, channels, mask, STEP, out.dtype.element_ty), mask)


def layer_norm(
    x: Tensor,
    w: Weights,
    name: str,
    quantization: OutputQuantization,
    *,
    right: Tensor | None = None,
    shift: Tensor | None = None,
    added: Sequence[Tensor] = (),
    ahead: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """Return the norm of x, or of [x, right], plus `shift`; and x plus the `added` vectors.

    x is [batch, seq_len, dim], and `shift` is [batch, dim].

    With the biases of later layers added, each of their matmuls can add itself to that sum in place. `ahead` are the
    biases that x already holds, of layers that have yet to run. They are taken out for the norm.
    """
    batch, seq_len, _ = x.shape
    dim = len(w[f"{name}.weight"])
    out = torch.empty(batch, seq_len, dim, dtype=quantization.dtype, device=x.device)
    residual = torch.empty_like(x) if added else x
    block = triton.next_power_of_2(dim)
    _layer_norm_kernel[batch * seq_len,](
        x=x,
        right=right,
        weight=w[f"{name}.weight"],
        bias=w[f"{name}.bias"],
        shift=shift,
        added=tuple(added) or None,
        ahead=tuple(ahead) or None,
        residual=residual,
        out=out,
        seq_len=seq_len,
        DIM=dim,
        BLOCK=block,
        STEP=quantization.step,
        num_warps=max(block // 1024, 1),
        maxnreg=64 if ahead else None,  # Or the assembler may spill.
    )
    return out, residual


@triton.jit(do_not_specialize=["seq_len"])
def _head_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    seq_len: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    channels = tl.arange(0, HALF_BLOCK)[None, :]
    inside = channels < HALF
    pointers = x + token.to(tl.int64) * STRIDE + heads * 2 * HALF + channels
    mask = (heads < HEADS) & inside
    first = tl.load(pointers, mask, 0).to(tl.float32)
    second = tl.load(pointers + HALF, mask, 0).to(tl.float32)
    mean = tl.sum(first + second, 1, keep_dims=True) / (2 * HALF)
    first = tl.where(inside, first - mean, 0)
    second = tl.where(inside, second - mean, 0)
    factor = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + EPSILON)
    first = first * factor * tl.load(weight + channels, inside) + tl.load(bias + channels, inside)
    second = second * factor * tl.load(weight + HALF + channels, inside) + tl.load(bias + HALF + channels, inside)
    angle = token % seq_len * HALF + channels
    c = tl.load(cos + angle, inside)
    s = tl.load(sin + angle, inside)
    tl.store(pointers, first * c - second * s, mask)
    tl.store(pointers + HALF, second * c + first * s, mask)


def norm_and_rope_(x: Tensor, w: Weights, name: str, cos: Tensor, sin: Tensor) -> None:
    """Norm queries or keys, and apply RoPE, in place. x is [batch, seq_len, heads, head_dim], and may be a slice."""
    batch, seq_len, heads, head_dim = x.shape
    _head_norm_kernel[batch * seq_len,](
        x=x,
        weight=w[f"{name}.weight"],
        bias=w[f"{name}.bias"],
        cos=cos,
        sin=sin,
        seq_len=seq_len,
        STRIDE=x.stride(1),
        HEADS=heads,
        HALF=head_dim // 2,
        HEADS_BLOCK=triton.next_power_of_2(heads),
        HALF_BLOCK=triton.next_power_of_2(head_dim // 2),
    )
