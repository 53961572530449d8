"""Layer norms, each fused with the element-wise work around it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydit.backends.fused.outlet import Outlet, convert
from hydit.model import layers
from hydit.model.layers import Weights

EPSILON = tl.constexpr(layers.EPSILON)


@triton.jit(do_not_specialize=["tokens"])
def _norm_rows(
    x: tl.tensor,
    right: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shift: tl.tensor,
    carry: tl.tensor,
    stream: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    valid = columns < WIDTH
    if right is None:
        values = tl.load(x + row * WIDTH + columns, valid, 0).to(tl.float32)
    else:
        at, left = row * (WIDTH // 2) + columns, columns < WIDTH // 2
        values = (tl.load(x + at, left, 0) + tl.load(right + at - WIDTH // 2, valid & ~left, 0)).to(tl.float32)
    if carry is not None:
        tl.store(stream + row * WIDTH + columns, values + tl.load(carry + columns, valid), valid)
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
    outlet: Outlet,
    *,
    right: Tensor | None = None,
    shift: Tensor | None = None,
    carry: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The norm of x, or of [x, right], plus a shift for each sample; and x + carry.

    With the next layer's bias as `carry`, that layer's matrix product can add itself to the residual in place.
    """
    batch, tokens, _ = x.shape
    width = len(w[f"{name}.weight"])
    out = torch.empty(batch, tokens, width, dtype=outlet.dtype, device=x.device)
    stream = x if carry is None else torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _norm_rows[batch * tokens,](
        x, right, w[f"{name}.weight"], w[f"{name}.bias"], shift, carry, stream, out, tokens,
        width, block, outlet.step, num_warps=max(block // 1024, 1),
    )  # fmt: skip
    return out, stream


@triton.jit
def _scale_and_rotate(
    normal: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    token: tl.tensor,
    START: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tensor:
    """Finish the norm of [heads, channels from START on], and turn their pairs."""
    ROWS: tl.constexpr = normal.shape[0]
    PAIRS: tl.constexpr = normal.shape[1] // 2
    channels, pairs = START + tl.arange(0, 2 * PAIRS)[None, :], START // 2 + tl.arange(0, PAIRS)[None, :]
    values = normal * tl.load(weight + channels, channels < HEAD, 0) + tl.load(bias + channels, channels < HEAD, 0)
    even, odd = tl.split(tl.reshape(values, ROWS, PAIRS, 2))
    at = token[:, None] * (HEAD // 2) + pairs
    c, s = tl.load(cos + at, pairs < HEAD // 2, 0), tl.load(sin + at, pairs < HEAD // 2, 0)
    return tl.reshape(tl.join(even * c - odd * s, odd * c + even * s), ROWS, 2 * PAIRS)


@triton.jit(do_not_specialize=["count", "tokens"])
def _norm_heads(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row, valid = index // HEADS, index[:, None] < count
    starts = (x + row.to(tl.int64) * STRIDE + index % HEADS * HEAD)[:, None]
    main_channels, rest_channels = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, REST)[None, :]
    in_rest = valid & (rest_channels < HEAD)
    main = tl.load(starts + main_channels, valid, 0).to(tl.float32)
    rest = tl.load(starts + rest_channels, in_rest, 0).to(tl.float32)
    mean = ((tl.sum(main, 1) + tl.sum(rest, 1)) / HEAD)[:, None]
    main, rest = main - mean, tl.where(in_rest, rest - mean, 0)
    factor = tl.rsqrt((tl.sum(main * main, 1) + tl.sum(rest * rest, 1)) / HEAD + EPSILON)[:, None]
    main = _scale_and_rotate(main * factor, weight, bias, cos, sin, row % tokens, 0, HEAD)
    rest = _scale_and_rotate(rest * factor, weight, bias, cos, sin, row % tokens, MAIN, HEAD)
    tl.store(starts + main_channels, main, valid)
    tl.store(starts + rest_channels, rest, in_rest)


def norm_heads_(x: Tensor, w: Weights, name: str, cos: Tensor, sin: Tensor) -> Tensor:
    """Query or key norm, then rotation, in place and with pairs left adjacent. x may be a slice of a projection."""
    batch, tokens, heads, size = x.shape
    # Triton's tiles are powers of two. 88 channels as 64 + 32 waste far less than as 128.
    main = triton.next_power_of_2(size) // 2
    count, rows = batch * tokens * heads, 16
    _norm_heads[triton.cdiv(count, rows),](
        x, w[f"{name}.weight"], w[f"{name}.bias"], cos, sin, count, tokens,
        x.stride(1), heads, size, main, triton.next_power_of_2(size - main), rows,
    )  # fmt: skip
    return x
