"""The kernels between the products of a block with modulated norms. Each reads and writes a token's row once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydit.stages.eight_bit import GROUP, INT8, LEAST_PEAK

BUTTERFLIES = tl.constexpr(GROUP.bit_length() - 1)
LIMIT = tl.constexpr(INT8.limit)
STEP = tl.constexpr(INT8.input_step)
FLOOR = tl.constexpr(LEAST_PEAK)
ROUNDER = tl.constexpr(1.5 * 2**23)
"""A float32 that this is added to has the nearest whole number in its last bits, sooner than by a conversion."""
WARP_COLUMNS = 1024
WIDE_CHUNK = 2048
HEADS_AT_ONCE = 32


class Rows(NamedTuple):
    """The input of a linear layer."""

    values: Tensor
    token_scale: Tensor | None = None
    """In INT8, the scale of each token."""


class Product(NamedTuple):
    """The output of a linear layer, once it is multiplied by any scales."""

    slices: tuple[Tensor, ...]
    """Its columns. Only `gated_rows` takes more than one slice, and those are of one width."""
    token_scale: Tensor | None = None
    channel_scale: Tensor | None = None


class ModulatedNorm(NamedTuple):
    """A norm whose result is scaled and shifted by vectors of each sample's own."""

    weight: Tensor | None
    """That of an RMS norm. With none, it is a layer norm."""
    scale: Tensor
    """[batch, width], in float32, like `shift`. Their rows may lie apart."""
    shift: Tensor


class Gate(NamedTuple):
    """What a branch goes through before it is added to the stream."""

    weight: Tensor | None
    """That of an RMS norm, if there is one."""
    gate: Tensor
    """[batch, width], in float32."""


@triton.jit
def _read(
    pointers: tl.tensor,
    token_scale: tl.tensor,
    channel_scale: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    """It takes the fields of a `Product` one by one, since Triton 3.6 fails on tuples that hold None."""
    values = tl.load(pointers, valid, 0.0).to(tl.float32)
    if token_scale is not None:
        values *= tl.load(token_scale + row)
    if channel_scale is not None:
        values *= tl.load(channel_scale + columns, valid, 0.0)
    return values


@triton.jit
def _norm(
    values: tl.tensor, weight: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    if weight is None:
        values = tl.where(columns < WIDTH, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON)
    if weight is not None:
        values *= tl.load(weight + columns, columns < WIDTH, 0.0)
    return values


@triton.jit
def _turned(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Multiply each group by the Hadamard matrix, as the fast Walsh-Hadamard transform, which stays in registers."""
    factors = -2.0 * tl.arange(0, 2)[None, :, None]
    for butterfly in tl.static_range(BUTTERFLIES):
        pairs = values.reshape(COUNT >> butterfly + 1, 2, 1 << butterfly)
        values = (tl.sum(pairs, 1, keep_dims=True) + factors * pairs).reshape(COUNT)
    return values


@triton.jit
def _rounding_factor(magnitudes: tl.tensor, token_scale: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(magnitudes), FLOOR)
    tl.store(token_scale, peak / (LIMIT * STEP))
    return LIMIT / peak


@triton.jit
def _rounded(values: tl.tensor) -> tl.tensor:
    return (values + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit(do_not_specialize=["tokens"])
def _stream_rows(
    x: tl.tensor,
    branch: tl.tensor,
    branch_token_scale: tl.tensor,
    branch_channel_scale: tl.tensor,
    branch_weight: tl.tensor,
    gate: tl.tensor,
    stream: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    tokens: tl.tensor,
    SAMPLE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """Add the gated branch to x, norm the sum, and rotate and round that. Each of the three may be absent."""
    sample = tl.program_id(1).to(tl.int64)
    row = sample * tokens + tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    valid = columns < WIDTH
    values = tl.load(x + row * WIDTH + columns, valid, 0.0).to(tl.float32)
    if branch is not None:
        added = _read(branch + row * WIDTH + columns, branch_token_scale, branch_channel_scale, row, columns, valid)
        if branch_weight is not None:
            added = _norm(added, branch_weight, columns, WIDTH, EPSILON)
        values += added * tl.load(gate + sample * SAMPLE + columns, valid, 0.0)
        tl.store(stream + row * WIDTH + columns, values, valid)
    if scale is not None:
        values = _norm(values, weight, columns, WIDTH, EPSILON)
        values *= tl.load(scale + sample * SAMPLE + columns, valid, 0.0)
        values += tl.load(shift + sample * SAMPLE + columns, valid, 0.0)
        if out_scale is not None:
            values = _turned(values, BLOCK)
            values = _rounded(values * _rounding_factor(tl.abs(values), out_scale + row))
        tl.store(out + row * WIDTH + columns, values, valid)


def _launch_stream_rows(
    x: Tensor,
    epsilon: float,
    branch: Product | None = None,
    gate: Gate | None = None,
    stream: Tensor | None = None,
    norm: ModulatedNorm | None = None,
    out: Rows | None = None,
) -> None:
    batch, tokens, width = x.shape
    either = norm or gate
    assert either
    block = triton.next_power_of_2(width)
    _stream_rows[tokens, batch](
        x,
        *((*branch.slices, *branch[1:]) if branch else [None] * 3),
        *(gate or [None] * 2),
        stream,
        *(norm or [None] * 3),
        *(out or [None] * 2),
        tokens,
        SAMPLE=either[1].stride(0),
        WIDTH=width,
        BLOCK=block,
        EPSILON=epsilon,
        num_warps=max(block // WARP_COLUMNS, 1),
        maxnreg=128 if branch and out and out.token_scale is not None else None,  # Or the assembler may spill.
    )


def _empty_rows(like: Tensor, rounded: bool, slices: int = 1) -> Rows:
    batch, tokens, width = like.shape
    values = like.new_empty(batch, tokens, slices * width, dtype=INT8.dtype if rounded else like.dtype)
    return Rows(values, like.new_empty(batch, tokens, dtype=torch.float32) if rounded else None)


def normed_rows(x: Tensor, norm: ModulatedNorm, epsilon: float, rounded: bool) -> Rows:
    """Return the norm of x as a linear layer takes it. If `rounded`, that is rotated and in INT8."""
    out = _empty_rows(x, rounded)
    _launch_stream_rows(x, epsilon, norm=norm, out=out)
    return out


def add_branch(x: Tensor, branch: Product, gate: Gate, epsilon: float) -> Tensor:
    """Return x plus the gated branch."""
    stream = torch.empty_like(x)
    _launch_stream_rows(x, epsilon, branch, gate, stream)
    return stream


def add_branch_and_norm(
    x: Tensor, branch: Product, gate: Gate, norm: ModulatedNorm, epsilon: float, rounded: bool
) -> tuple[Tensor, Rows]:
    """Return what `add_branch` does, and the `normed_rows` of that."""
    stream = torch.empty_like(x)
    out = _empty_rows(x, rounded)
    _launch_stream_rows(x, epsilon, branch, gate, stream, norm, out)
    return stream, out


@triton.jit
def _branch_rows(
    slices: tl.tuple,
    token_scale: tl.tensor,
    channel_scale: tl.tensor,
    gates: tl.tuple,
    gate_token_scale: tl.tensor,
    gate_channel_scale: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
    CHUNK: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """A row is held in chunks, since rounding its width up to a power of two could waste a third of the work."""
    row = tl.program_id(0).to(tl.int64)
    chunks = ()  # type: tuple[tl.tensor, ...]
    magnitudes = tl.zeros([CHUNK], tl.float32)
    for index in tl.static_range(WIDTH // SLICE):
        for start in tl.static_range(0, SLICE, CHUNK):
            within = start + tl.arange(0, CHUNK)
            columns = index * SLICE + within
            at = row * SLICE + within
            values = _read(slices[index] + at, token_scale, channel_scale, row, columns, within < SLICE)
            if gates is not None:
                gate = _read(gates[index] + at, gate_token_scale, gate_channel_scale, row, columns, within < SLICE)
                values *= gate * tl.sigmoid(gate) if SILU else tl.sigmoid(gate)
            if out_scale is not None:
                values = _turned(values, CHUNK)
                magnitudes = tl.maximum(magnitudes, tl.abs(values))
            chunks += (values,)
    if out_scale is not None:
        factor = _rounding_factor(magnitudes, out_scale + row)
    for index in tl.static_range(WIDTH // SLICE):
        for start in tl.static_range(0, SLICE, CHUNK):
            within = start + tl.arange(0, CHUNK)
            chunk = chunks[index * ((SLICE + CHUNK - 1) // CHUNK) + start // CHUNK]
            if out_scale is not None:
                chunk = _rounded(chunk * factor)
            tl.store(out + row * WIDTH + index * SLICE + within, chunk, within < SLICE)


def gated_rows(product: Product, gates: Product | None, silu: bool, rounded: bool) -> Rows:
    """Return a product times the SiLU or else the sigmoid of any `gates`, as a linear layer takes it.

    Where it can be, that is done in place.
    """
    first, *others = product.slices
    batch, tokens, width = first.shape
    out = _empty_rows(first, rounded, len(product.slices)) if rounded or others else Rows(first)
    if gates or out.values is not first:
        chunk = WIDE_CHUNK if width % WIDE_CHUNK == 0 else WIDE_CHUNK // 2
        sizes = (out.values.shape[-1], width, chunk)
        _branch_rows[batch * tokens,](*product, *(gates or [None] * 3), *out, *sizes, silu, num_warps=chunk // 256)
    return out


@triton.jit
def _heads(
    x: tl.tensor,
    token_scale: tl.tensor,
    channel_scale: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channels = tl.arange(0, HALF)[None, :]
    columns = head * (2 * HALF) + channels
    at = row * STRIDE + columns
    first = _read(x + at, token_scale, channel_scale, row, columns, head < HEADS)
    second = _read(x + at + HALF, token_scale, channel_scale, row, columns + HALF, head < HEADS)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + EPSILON)
        first *= factor * tl.load(weight + channels)
        second *= factor * tl.load(weight + HALF + channels)
        cosines = tl.load(cos + row * HALF + channels)
        sines = tl.load(sin + row * HALF + channels)
        first, second = first * cosines - second * sines, second * cosines + first * sines
    tl.store(out + at, first, head < HEADS)
    tl.store(out + at + HALF, second, head < HEADS)


def finished_heads(
    product: Product, dtype: torch.dtype, weight: Tensor | None, cos: Tensor, sin: Tensor, epsilon: float
) -> Tensor:
    """Return [batch, tokens, heads, head size] of `dtype`, in the place of a product, or of some of its columns.

    With a `weight`, each head gets its RMS norm and its rotation. The tables have a row for each sample and token.
    """
    half = cos.shape[-1]
    (values,), *scales = product
    heads = values.view(dtype).unflatten(-1, (-1, 2 * half))
    batch, tokens, count, _ = heads.shape
    if weight is not None or product.token_scale is not None:
        grid = (batch * tokens, triton.cdiv(count, HEADS_AT_ONCE))
        _heads[grid](values, *scales, weight, cos, sin, heads, heads.stride(1), count, HEADS_AT_ONCE, half, epsilon)
    return heads
