"""Layer norms with the element-wise work around them, and the conversion into the next linear layer's format."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydit.stages import layers
from hydit.stages.eight_bit import OutputQuantization
from hydit.stages.layers import Weights


@triton.jit
def convert(
    values: tl.tensor, scale: tl.tensor, columns: tl.tensor, valid: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """float32 `values`, whose last axis is `columns` of a row, as DTYPE."""
    if scale is not None:
        values *= tl.load(scale + columns, valid).to(tl.float32)
    values *= 1 / STEP
    if tl.int8 == DTYPE:
        values = tl.floor(tl.clamp(values, -127, 127) + 0.5)
    return values.to(DTYPE)  # The conversion to FP8 saturates by itself.


@triton.jit
def _convert_rows(
    x: tl.tensor, scale: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    valid = columns < WIDTH
    values = tl.load(x + at, valid).to(tl.float32)
    tl.store(out + at, convert(values, scale, columns, valid, STEP, out.dtype.element_ty), valid)


def quantize_output(x: Tensor, quantization: OutputQuantization) -> Tensor:
    """Round a result that another library computed."""
    if x.dtype == quantization.dtype:
        return x
    out = torch.empty(x.shape, dtype=quantization.dtype, device=x.device)
    width = x.shape[-1]
    block = 2048
    grid = (x.numel() // width, triton.cdiv(width, block))
    _convert_rows[grid](x.contiguous(), quantization.scale, out, width, block, quantization.step)
    return out


EPSILON = tl.constexpr(layers.EPSILON)


@triton.jit(do_not_specialize=["tokens"])
def _norm_rows(
    x: tl.tensor,
    right: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shift: tl.tensor,
    added: tl.tuple,
    ahead: tl.tuple,
    stream: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    valid = columns < WIDTH
    if right is None:
        values = tl.load(x + row * WIDTH + columns, valid, 0).to(tl.float32)
    else:
        at = row * (WIDTH // 2) + columns
        left = columns < WIDTH // 2
        values = (tl.load(x + at, left, 0) + tl.load(right + at - WIDTH // 2, valid & ~left, 0)).to(tl.float32)
    if added is not None:
        carried = values
        for index in tl.static_range(len(added)):
            carried += tl.load(added[index] + columns, valid, 0)
        tl.store(stream + row * WIDTH + columns, carried, valid)
    if ahead is not None:
        for index in tl.static_range(len(ahead)):
            values -= tl.load(ahead[index] + columns, valid, 0)
    centred = tl.where(valid, values - tl.sum(values) / WIDTH, 0)
    values = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPSILON)
    values = values * tl.load(weight + columns, valid) + tl.load(bias + columns, valid)
    if shift is not None:
        values += tl.load(shift + row // tokens * WIDTH + columns, valid)
    tl.store(out + row * WIDTH + columns, convert(values, None, columns, valid, STEP, out.dtype.element_ty), valid)


def norm_rows(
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
    """Return the norm of x, or of [x, right], plus a shift for each sample; and x plus the `added` vectors.

    With the biases of later layers added, each of their products can add itself to that sum in place. `ahead` are the
    biases that x already holds, of layers that have yet to run. They are taken out for the norm.
    """
    batch, tokens, _ = x.shape
    width = len(w[f"{name}.weight"])
    out = torch.empty(batch, tokens, width, dtype=quantization.dtype, device=x.device)
    stream = torch.empty_like(x) if added else x
    block = triton.next_power_of_2(width)
    _norm_rows[batch * tokens,](
        x,
        right,
        w[f"{name}.weight"],
        w[f"{name}.bias"],
        shift,
        tuple(added) or None,
        tuple(ahead) or None,
        stream,
        out,
        tokens,
        WIDTH=width,
        BLOCK=block,
        STEP=quantization.step,
        num_warps=max(block // 1024, 1),
        maxnreg=64 if ahead else None,  # Or the assembler may spill.
    )
    return out, stream


@triton.jit(do_not_specialize=["tokens"])
def _norm_heads(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    channels = tl.arange(0, HALF_BLOCK)[None, :]
    inside = channels < HALF
    at = x + row.to(tl.int64) * STRIDE + heads * 2 * HALF + channels
    valid = (heads < HEADS) & inside
    first = tl.load(at, valid, 0).to(tl.float32)
    second = tl.load(at + HALF, valid, 0).to(tl.float32)
    mean = tl.sum(first + second, 1, keep_dims=True) / (2 * HALF)
    first = tl.where(inside, first - mean, 0)
    second = tl.where(inside, second - mean, 0)
    factor = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + EPSILON)
    first = first * factor * tl.load(weight + channels, inside) + tl.load(bias + channels, inside)
    second = second * factor * tl.load(weight + HALF + channels, inside) + tl.load(bias + HALF + channels, inside)
    angle = row % tokens * HALF + channels
    c = tl.load(cos + angle, inside)
    s = tl.load(sin + angle, inside)
    tl.store(at, first * c - second * s, valid)
    tl.store(at + HALF, second * c + first * s, valid)


def norm_and_rotate_(x: Tensor, w: Weights, name: str, cos: Tensor, sin: Tensor) -> None:
    """Query or key norm, then rotation, in place. x may be a slice of a fused projection."""
    batch, tokens, heads, size = x.shape
    _norm_heads[batch * tokens,](
        x,
        w[f"{name}.weight"],
        w[f"{name}.bias"],
        cos,
        sin,
        tokens,
        STRIDE=x.stride(1),
        HEADS=heads,
        HALF=size // 2,
        HEADS_BLOCK=triton.next_power_of_2(heads),
        HALF_BLOCK=triton.next_power_of_2(size // 2),
    )
