"""The kernels between a block's matmuls. Each reads and writes a token once.

They take the fields of a `LinearOutput` one by one, since Triton 3.6 fails on tuples that hold None.
"""

import triton
import triton.language as tl

from hydit.backends.fused.matmul import gelu, silu
from hydit.stages.quantization import INT8, MIN_AMAX

LIMIT = tl.constexpr(INT8.limit)
STEP = tl.constexpr(INT8.input_step)
FLOOR = tl.constexpr(MIN_AMAX)
ROUNDER = tl.constexpr(1.5 * 2**23)
"""A float32 that this is added to has the nearest whole number in its last bits, sooner than by a conversion."""


@triton.jit
def _load_output(
    pointers: tl.tensor,
    token_scale: tl.tensor,
    channel_scale: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    if token_scale is not None:
        values *= tl.load(token_scale + token)
        values *= tl.load(channel_scale + channels, mask, 0.0)
    if bias is not None:
        values += tl.load(bias + channels, mask, 0.0)
    return values


@triton.jit
def _norm(values: tl.tensor, weight: tl.tensor, channels: tl.tensor, DIM: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """An RMS norm, or with no weight a layer norm."""
    if weight is None:
        values = tl.where(channels < DIM, values - tl.sum(values) / DIM, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / DIM + EPS)
    if weight is not None:
        values *= tl.load(weight + channels, channels < DIM, 0.0)
    return values


@triton.jit
def hadamard_transform(values: tl.tensor, COUNT: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """Multiply each group by the Hadamard matrix, one Kronecker factor at a time, which stays in registers."""
    for factor in tl.static_range(4):
        if 4**factor < GROUP_SIZE:
            fours = values.reshape(COUNT >> 2 * factor + 2, 4, 4**factor)
            values = (tl.sum(fours, 1, keep_dims=True) - 2 * fours).reshape(COUNT)
    return values


@triton.jit
def _by_quarters(COUNT: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """Return the channels in an order that has the first quarter of every group, then the second, and so on.

    A thread then holds all four quarters, which spares it a third of its shuffles. It takes only 8 neighbours, since
    wider loads of float32 vectors are what the L1 cache serves most slowly.
    """
    QUARTER: tl.constexpr = GROUP_SIZE // 4
    index = tl.arange(0, COUNT)
    group = index % (COUNT // 4) // QUARTER
    return tl.max_contiguous(group * GROUP_SIZE + index // (COUNT // 4) * QUARTER + index % QUARTER, 8)


@triton.jit
def _hadamard_by_quarters(values: tl.tensor, COUNT: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    quarters = hadamard_transform(values, COUNT, GROUP_SIZE // 4).reshape(4, COUNT // 4)
    return (tl.sum(quarters, 0, keep_dims=True) - 2 * quarters).reshape(COUNT)


@triton.jit
def _quantization_factor(magnitudes: tl.tensor, token_scale: tl.tensor) -> tl.tensor:
    amax = tl.maximum(tl.max(magnitudes), FLOOR)
    tl.store(token_scale, amax / (LIMIT * STEP))
    return LIMIT / amax


@triton.jit
def to_int8(values: tl.tensor) -> tl.tensor:
    return (values + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit(do_not_specialize=["seq_len"])
def residual_norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    token_scale: tl.tensor,
    channel_scale: tl.tensor,
    bias: tl.tensor,
    branch_weight: tl.tensor,
    gate: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    sets: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    seq_len: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    BRANCH_EPS: tl.constexpr,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """Add the gated branch to x, norm and modulate the total, and quantise that. Each of the three may be absent."""
    sample = tl.program_id(1).to(tl.int64)
    token = sample * seq_len + tl.program_id(0)
    channels = _by_quarters(BLOCK, GROUP_SIZE)
    mask = channels < DIM
    in_vectors = channels
    if sets is not None:
        in_vectors += tl.load(sets + token).to(tl.int32) * DIM
    values = tl.load(x + token * DIM + channels, mask, 0.0).to(tl.float32)
    if branch is not None:
        added = _load_output(branch + token * DIM + channels, token_scale, channel_scale, bias, token, channels, mask)
        if BRANCH_EPS is not None:
            added = _norm(added, branch_weight, channels, DIM, BRANCH_EPS)
        values += added * tl.load(gate + sample * GATE_STRIDE + in_vectors, mask, 0.0)
        tl.store(total + token * DIM + channels, values, mask)
    if scale is not None:
        values = _norm(values, weight, channels, DIM, EPS)
        values *= tl.load(scale + sample * SCALE_STRIDE + in_vectors, mask, 0.0)
        values += tl.load(shift + sample * SCALE_STRIDE + in_vectors, mask, 0.0)
        if out_scale is not None:
            values = _hadamard_by_quarters(values, BLOCK, GROUP_SIZE)
            values = to_int8(values * _quantization_factor(tl.abs(values), out_scale + token))
        tl.store(out + token * DIM + channels, values, mask)


@triton.jit
def activation_kernel(
    leading: tl.tensor,
    slices: tl.tuple,
    token_scale: tl.tensor,
    channel_scale: tl.tensor,
    bias: tl.tensor,
    gate_slices: tl.tuple,
    gate_token_scale: tl.tensor,
    gate_channel_scale: tl.tensor,
    gate_bias: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    DIM: tl.constexpr,
    LEADING: tl.constexpr,
    SLICE: tl.constexpr,
    CHUNK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """A token is held in chunks, since rounding its width up to a power of two could waste a third of the work.

    Its first LEADING channels are those of `leading`, with no activation.
    """
    token = tl.program_id(0).to(tl.int64)
    chunks = ()  # type: tuple[tl.tensor, ...]
    magnitudes = tl.zeros([CHUNK], tl.float32)
    for index in tl.static_range((DIM - LEADING) // SLICE):
        for start in tl.static_range(0, SLICE, CHUNK):
            within = start + tl.arange(0, CHUNK)
            channels = index * SLICE + within
            mask = within < SLICE
            offsets = token * SLICE + within
            values = _load_output(slices[index] + offsets, token_scale, channel_scale, bias, token, channels, mask)
            if gate_slices is not None:
                pointers = gate_slices[index] + offsets
                gate = _load_output(pointers, gate_token_scale, gate_channel_scale, gate_bias, token, channels, mask)
                values *= silu(gate) if ACTIVATION == "silu" else tl.sigmoid(gate)
            if ACTIVATION == "gelu":
                values = gelu(values)
            if out_scale is not None:
                values = hadamard_transform(values, CHUNK, GROUP_SIZE)
                magnitudes = tl.maximum(magnitudes, tl.abs(values))
            chunks += (values,)
    leading_chunks = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, LEADING, CHUNK):
        within = start + tl.arange(0, CHUNK)
        values = tl.load(leading + token * LEADING + within, within < LEADING, 0.0).to(tl.float32)
        if out_scale is not None:
            values = hadamard_transform(values, CHUNK, GROUP_SIZE)
            magnitudes = tl.maximum(magnitudes, tl.abs(values))
        leading_chunks += (values,)
    if out_scale is not None:
        factor = _quantization_factor(magnitudes, out_scale + token)
    for start in tl.static_range(0, LEADING, CHUNK):
        within = start + tl.arange(0, CHUNK)
        chunk = leading_chunks[start // CHUNK]
        if out_scale is not None:
            chunk = to_int8(chunk * factor)
        tl.store(out + token * DIM + within, chunk, within < LEADING)
    for index in tl.static_range((DIM - LEADING) // SLICE):
        for start in tl.static_range(0, SLICE, CHUNK):
            within = start + tl.arange(0, CHUNK)
            chunk = chunks[index * ((SLICE + CHUNK - 1) // CHUNK) + start // CHUNK]
            if out_scale is not None:
                chunk = to_int8(chunk * factor)
            tl.store(out + token * DIM + LEADING + index * SLICE + within, chunk, within < SLICE)


@triton.jit(do_not_specialize=["out_seq_len"])
def qk_norm_rope_kernel(
    x: tl.tensor,
    token_scale: tl.tensor,
    channel_scale: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    out_seq_len: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """With a `weight`, each head gets its RMS norm and RoPE. Values have none, and get their scales and bias alone."""
    sample = tl.program_id(2).to(tl.int64)
    token = sample * tl.num_programs(0) + tl.program_id(0)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    within = tl.arange(0, HALF)[None, :]
    channels = start + head * (2 * HALF) + within
    offsets = token * TOKEN_STRIDE + head * (2 * HALF) + within
    mask = head < HEADS
    first = _load_output(x + offsets, token_scale, channel_scale, bias, token, channels, mask)
    second = _load_output(x + offsets + HALF, token_scale, channel_scale, bias, token, channels + HALF, mask)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + EPS)
        first *= factor * tl.load(weight + within)
        second *= factor * tl.load(weight + HALF + within)
        cosines = tl.load(cos + token * HALF + within)
        sines = tl.load(sin + token * HALF + within)
        first, second = first * cosines - second * sines, second * cosines + first * sines
    out += (sample * out_seq_len + tl.program_id(0)) * OUT_STRIDE + head * (2 * HALF) + within
    tl.store(out, first, mask)
    tl.store(out + HALF, second, mask)
