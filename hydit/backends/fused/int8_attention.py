"""Attention with both of its matmuls in INT8, which GeForce cards do four times as fast as bf16.

Keys and values are centred, which the softmax allows. Queries and keys are rotated by a Hadamard matrix, and get a
scale for each token. Values get one for each channel, and the softmax one for each tile. Sums are in INT32 or float32.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydit.backends.fused.token_kernels import FLOOR, LIMIT, ROUNDER, hadamard_transform, to_int8
from hydit.host.devices import is_hopper

BLOCK_M = tl.constexpr(64)
HOPPER_BLOCK_N = 128
OTHER_BLOCK_N = 64  # The larger tile would spill there, and leave room for fewer programs.
PARTS = tl.constexpr(4)
"""Of a head's values. With whole heads Triton would split the softmax among the warps, and with halves it spills."""
ROTATION_GROUP = tl.constexpr(64)
STATISTICS_KEYS = tl.constexpr(256)  # For each program.
KEYS_AT_ONCE = tl.constexpr(32)
HEADS_AT_ONCE = tl.constexpr(16)
LOG2_LIMIT = tl.constexpr(math.log2(250))
"""Of a tile's largest probability. It is short of a byte's limit, since huge logits round by that much."""
ZERO_POINT = tl.constexpr(128)
"""Probabilities are stored less this, which gives them all 8 bits. A tile's offsets put it back."""
FAINTEST = tl.constexpr(40.0)
"""In powers of two below a query's largest probability. A fainter tile is scaled as if it were so bright."""
HIDDEN = tl.constexpr(-1e30)
ROUNDER_BITS = tl.constexpr(0x4B400000)


@triton.jit
def _load_keys(
    tensors: tl.tuple,
    strides: tl.tuple,
    attn_mask: tl.tensor,
    sample: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    own_len: tl.tensor,
    text_len: tl.tensor,
    kv_len: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return keys or values, with zeros for the hidden ones, and which are seen. A prefix begins at `own_len`."""
    pointers = tensors[0] + sample * strides[0] + keys[:, None].to(tl.int64) * strides[1] + channels
    tile = tl.load(pointers, (keys < own_len)[:, None], 0.0)
    is_seen = keys < kv_len
    if len(tensors) > 1:
        pointers = tensors[1] + sample * strides[2] + (keys - own_len)[:, None].to(tl.int64) * strides[3] + channels
        tile += tl.load(pointers, (is_seen & (keys >= own_len))[:, None], 0.0)
    if attn_mask is not None:
        in_text = keys - (kv_len - text_len)
        is_seen &= tl.load(attn_mask + sample * text_len + in_text, is_seen & (in_text >= 0), 0.0) == 0
    return tl.where(is_seen[:, None], tile.to(tl.float32), 0.0), is_seen


@triton.jit(do_not_specialize=["own_len", "text_len", "kv_len"])
def _statistics(
    k: tl.tuple,
    v: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    attn_mask: tl.tensor,
    out: tl.tensor,
    own_len: tl.tensor,
    text_len: tl.tensor,
    kv_len: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Store, over this program's keys, their sum, their count, and the values' sum, maximum and negated minimum."""
    within = tl.arange(0, HEAD_DIM)
    channels = tl.program_id(1) * HEAD_DIM + within[None, :]
    sample = tl.program_id(2).to(tl.int64)
    key_sum = tl.zeros([KEYS_AT_ONCE, HEAD_DIM], tl.float32)
    value_sum = tl.zeros([KEYS_AT_ONCE, HEAD_DIM], tl.float32)
    count = tl.zeros([KEYS_AT_ONCE], tl.float32)
    above = tl.full([KEYS_AT_ONCE, HEAD_DIM], HIDDEN, tl.float32)
    below = tl.full([KEYS_AT_ONCE, HEAD_DIM], HIDDEN, tl.float32)
    for start in tl.range(0, STATISTICS_KEYS, KEYS_AT_ONCE, num_stages=3):
        keys = tl.program_id(0) * STATISTICS_KEYS + start + tl.arange(0, KEYS_AT_ONCE)
        key, is_seen = _load_keys(k, k_strides, attn_mask, sample, keys, channels, own_len, text_len, kv_len)
        value, _ = _load_keys(v, v_strides, attn_mask, sample, keys, channels, own_len, text_len, kv_len)
        key_sum += key
        value_sum += value
        count += is_seen.to(tl.float32)
        above = tl.maximum(above, tl.where(is_seen[:, None], value, HIDDEN))
        below = tl.maximum(below, tl.where(is_seen[:, None], -value, HIDDEN))
    out += ((sample * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)) * 5 * HEAD_DIM
    tl.store(out + within, tl.sum(key_sum, 0))
    tl.store(out + HEAD_DIM + within, tl.sum(count))
    tl.store(out + 2 * HEAD_DIM + within, tl.sum(value_sum, 0))
    tl.store(out + 3 * HEAD_DIM + within, tl.max(above, 0))
    tl.store(out + 4 * HEAD_DIM + within, tl.max(below, 0))


@triton.jit(do_not_specialize=["parts"])
def _centres(statistics: tl.tensor, out: tl.tensor, parts: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    """Store a head's mean key, its mean value, and its values' scale."""
    head = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, HEAD_DIM)
    key, count, value = (
        tl.zeros([HEAD_DIM], tl.float32),
        tl.zeros([HEAD_DIM], tl.float32),
        tl.zeros([HEAD_DIM], tl.float32),
    )
    above, below = tl.full([HEAD_DIM], HIDDEN, tl.float32), tl.full([HEAD_DIM], HIDDEN, tl.float32)
    for part in range(parts):
        own = statistics + (head * parts + part) * 5 * HEAD_DIM + within
        key += tl.load(own)
        count += tl.load(own + HEAD_DIM)
        value += tl.load(own + 2 * HEAD_DIM)
        above = tl.maximum(above, tl.load(own + 3 * HEAD_DIM))
        below = tl.maximum(below, tl.load(own + 4 * HEAD_DIM))
    value /= count
    out += head * 3 * HEAD_DIM + within
    tl.store(out, key / count)
    tl.store(out + HEAD_DIM, value)
    tl.store(out + 2 * HEAD_DIM, tl.maximum(tl.maximum(above - value, below + value), FLOOR) / LIMIT)


@triton.jit
def _rotate_and_quantize(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x` is [tokens, head_dim], in float32."""
    rotated = hadamard_transform(x.reshape(x.numel), x.numel, ROTATION_GROUP).reshape(x.shape)
    scale = tl.maximum(tl.max(tl.abs(rotated), 1), FLOOR) / LIMIT
    return to_int8(rotated * (1 / scale)[:, None]), scale


@triton.jit
def _in_operand_order(tile: tl.tensor) -> tl.tensor:
    """Reorder a tile's keys so that a thread's share of one matmul's result is its share of the next's operand."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit(do_not_specialize=["own_len", "text_len", "kv_len"])
def _quantize_keys(
    k: tl.tuple,
    v: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    attn_mask: tl.tensor,
    centres: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    k_scales: tl.tensor,
    v_offsets: tl.tensor,
    own_len: tl.tensor,
    text_len: tl.tensor,
    kv_len: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Store a tile of keys, and one of values, transposed. Each key has a scale, and an offset that can hide it."""
    within = tl.arange(0, HEAD_DIM)
    channels = tl.program_id(1) * HEAD_DIM + within[None, :]
    sample = tl.program_id(2).to(tl.int64)
    head = sample * tl.num_programs(1) + tl.program_id(1)
    tile = head * tl.num_programs(0) + tl.program_id(0)
    # With a row for each key, they are loaded in the keys' layout, and not the keys in theirs.
    centres = tl.broadcast_to(centres + head * 3 * HEAD_DIM + within[None, :], KEYS_AT_ONCE, HEAD_DIM)
    key_mean = tl.load(centres)
    value_mean = tl.load(centres + HEAD_DIM)
    value_factor = 1 / tl.load(centres + 2 * HEAD_DIM)
    sums = tl.zeros([KEYS_AT_ONCE, HEAD_DIM], tl.int32)
    for start in tl.range(0, BLOCK_N, KEYS_AT_ONCE, num_stages=3):
        in_tile = start + tl.arange(0, KEYS_AT_ONCE)
        keys = tl.program_id(0) * BLOCK_N + in_tile
        key, is_seen = _load_keys(k, k_strides, attn_mask, sample, keys, channels, own_len, text_len, kv_len)
        value, _ = _load_keys(v, v_strides, attn_mask, sample, keys, channels, own_len, text_len, kv_len)

        key, scale = _rotate_and_quantize(key - key_mean)
        tl.store(k_out + (tile * BLOCK_N + in_tile[:, None]) * HEAD_DIM + within[None, :], key)
        tl.store(k_scales + 2 * (tile * BLOCK_N + in_tile), scale)
        tl.store(k_scales + 2 * (tile * BLOCK_N + in_tile) + 1, tl.where(is_seen, scale * -ROUNDER, HIDDEN))

        value = tl.where(is_seen[:, None], value - value_mean, 0.0)
        value = to_int8(value * value_factor)
        tl.store(v_out + (tile * HEAD_DIM + within[:, None]) * BLOCK_N + in_tile[None, :], _in_operand_order(value.T))
        sums += value
    tl.store(v_offsets + tile * HEAD_DIM + within, tl.sum(sums, 0) * ZERO_POINT + ROUNDER_BITS)


@triton.jit
def _quantize_queries(
    q: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)
    channels = heads[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    mask = heads[:, None] < HEADS
    query, scale = _rotate_and_quantize(tl.load(q + token * Q_STRIDE + channels, mask, 0.0).to(tl.float32))
    tl.store(out + token * HEADS * HEAD_DIM + channels, query, mask)
    tl.store(scales + token * HEADS + heads, scale * SCALE, heads < HEADS)


@triton.jit
def _dot_plus_rounder(left: tl.tensor, right: tl.tensor, start: tl.tensor = ROUNDER_BITS) -> tl.tensor:
    """An INT32 sum that starts from ROUNDER's bits is, as a float32, ROUNDER and that sum, with no conversion."""
    start = tl.zeros([left.shape[0], right.shape[1]], tl.int32) + start
    return tl.dot(left, right, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _quarters(vector: tl.tensor) -> tl.tuple:
    """Triton would not load so short vectors ahead of their use."""
    even, odd = vector.reshape(2, 2, vector.shape[0] // 4).permute(2, 0, 1).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit(do_not_specialize=["seq_len", "tiles"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_scales: tl.tensor,
    k_scales: tl.tensor,
    v_offsets: tl.tensor,
    centres: tl.tensor,
    out: tl.tensor,
    seq_len: tl.tensor,
    tiles: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """This is the running softmax of Dao's FlashAttention, with its sums in the units of the last tile."""
    within = tl.arange(0, HEAD_DIM)
    in_tile = tl.arange(0, BLOCK_N)
    head = tl.program_id(1)
    sample = tl.program_id(2).to(tl.int64)
    kv_head = (sample * HEADS + head) // GROUP_SIZE
    queries = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first = sample * seq_len * HEADS + head
    in_sample = tl.minimum(queries, seq_len - 1) * HEADS
    query = tl.load(q + first * HEAD_DIM + in_sample[:, None] * HEAD_DIM + within[None, :])
    rate = tl.load(q_scales + first + in_sample)

    k += kv_head * tiles * BLOCK_N * HEAD_DIM
    v += kv_head * tiles * BLOCK_N * HEAD_DIM
    k_scales += kv_head * tiles * 2 * BLOCK_N
    v_offsets += kv_head * tiles * HEAD_DIM
    running_max = tl.full([BLOCK_M], HIDDEN, tl.float32)
    last_max = running_max
    rounders = tl.zeros([BLOCK_M], tl.float32)  # The accumulators hold these too, until the end.
    totals = tl.zeros([BLOCK_M, 8], tl.float32)  # A matmul with ones sums faster, and gives 8 columns at least.
    in_part = tl.arange(0, HEAD_DIM // PARTS)
    accumulators = (tl.zeros([BLOCK_M, HEAD_DIM // PARTS], tl.float32),) * PARTS
    for _ in range(tiles):
        key = tl.load(k + in_tile[:, None] * HEAD_DIM + within[None, :])
        sums = _dot_plus_rounder(query, key.T)
        scale, offset = tl.load(k_scales + tl.arange(0, 2 * BLOCK_N)).reshape(BLOCK_N, 2).split()
        logits = tl.fma(sums, scale[None, :], offset[None, :])
        tile_max = tl.maximum(tl.max(logits, 1) * rate, running_max - FAINTEST)
        running_max = tl.maximum(running_max, tile_max)
        decay = tl.exp2(last_max - tile_max)
        last_max = tile_max
        probabilities = tl.exp2(tl.fma(logits, rate[:, None], -(tile_max - LOG2_LIMIT)[:, None]))
        operand = _in_operand_order((probabilities + (ROUNDER - ZERO_POINT)).to(tl.int32, bitcast=True).to(tl.int8))
        mass = _dot_plus_rounder(operand, tl.full([BLOCK_N, 8], 1, tl.int8)) + (ZERO_POINT * BLOCK_N - ROUNDER)
        totals = tl.fma(totals, decay[:, None], mass)
        rounders = tl.fma(rounders, decay, ROUNDER)
        offsets = _quarters(tl.load(v_offsets + within))
        updated = ()  # type: tuple[tl.tensor, ...]
        for part in tl.static_range(PARTS):
            channels = part * (HEAD_DIM // PARTS) + in_part
            value = tl.load(v + channels[:, None] * BLOCK_N + in_tile[None, :])
            mixed = _dot_plus_rounder(operand, value.T, offsets[part][None, :])
            updated += (tl.fma(accumulators[part], decay[:, None], mixed),)
        accumulators = updated
        k += BLOCK_N * HEAD_DIM
        v += BLOCK_N * HEAD_DIM
        k_scales += 2 * BLOCK_N
        v_offsets += HEAD_DIM
    centres += kv_head * 3 * HEAD_DIM
    total = tl.max(totals, 1)
    for part in tl.static_range(PARTS):
        own = part * (HEAD_DIM // PARTS) + in_part[None, :]
        attended = (accumulators[part] - rounders[:, None]) * (1 / total)[:, None]
        attended *= tl.load(centres + 2 * HEAD_DIM + own)
        attended += tl.load(centres + HEAD_DIM + own)
        tl.store(
            out + first * HEAD_DIM + queries[:, None] * HEADS * HEAD_DIM + own, attended, queries[:, None] < seq_len
        )


def attend_in_int8(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, *prefix: Tensor) -> Tensor:
    """Do what `layers.attend` does. `q`, `k` and `v` are each contiguous, or parts of one projection."""
    batch, seq_len, heads, head_dim = q.shape
    _, own_len, kv_heads, _ = k.shape
    kv_len = own_len + (prefix[0].shape[1] if prefix else 0)
    block_n = HOPPER_BLOCK_N if is_hopper(q.device) else OTHER_BLOCK_N
    tiles = triton.cdiv(kv_len, block_n)
    parts = triton.cdiv(kv_len, STATISTICS_KEYS.value)
    keys = (k, *map(Tensor.contiguous, prefix[:1]))
    values = (v, *map(Tensor.contiguous, prefix[1:]))
    sources = {
        "k": keys,
        "v": values,
        "k_strides": tuple(stride for tensor in keys for stride in tensor.stride()[:2]),
        "v_strides": tuple(stride for tensor in values for stride in tensor.stride()[:2]),
        "attn_mask": None if attn_mask is None else attn_mask.contiguous(),
        "own_len": own_len,
        "text_len": 0 if attn_mask is None else attn_mask.shape[1],
        "kv_len": kv_len,
        "HEAD_DIM": head_dim,
    }
    statistics = q.new_empty(batch, kv_heads, parts, 5, head_dim, dtype=torch.float32)
    centres = q.new_empty(batch, kv_heads, 3, head_dim, dtype=torch.float32)
    k_out, v_out = q.new_empty(2, batch, kv_heads, tiles, block_n * head_dim, dtype=torch.int8)
    k_scales = q.new_empty(batch, kv_heads, tiles, 2, block_n, dtype=torch.float32)
    v_offsets = q.new_empty(batch, kv_heads, tiles, head_dim, dtype=torch.int32)
    q_out = q.new_empty(q.shape, dtype=torch.int8)
    q_scales = q.new_empty(q.shape[:-1], dtype=torch.float32)
    out = q.new_empty(batch, seq_len, heads * head_dim)

    _quantize_queries[batch * seq_len, triton.cdiv(heads, HEADS_AT_ONCE.value)](
        q=q,
        out=q_out,
        scales=q_scales,
        Q_STRIDE=q.stride(1),
        HEADS=heads,
        HEAD_DIM=head_dim,
        SCALE=math.log2(math.e) / math.sqrt(head_dim) / ROTATION_GROUP.value,
    )
    _statistics[parts, kv_heads, batch](**sources, out=statistics, maxnreg=255)  # With fewer it spills.
    _centres[batch * kv_heads,](statistics=statistics, out=centres, parts=parts, HEAD_DIM=head_dim)
    _quantize_keys[tiles, kv_heads, batch](
        **sources, centres=centres, k_out=k_out, v_out=v_out, k_scales=k_scales, v_offsets=v_offsets, BLOCK_N=block_n
    )
    _attend[triton.cdiv(seq_len, BLOCK_M.value), heads, batch](
        q=q_out,
        k=k_out,
        v=v_out,
        q_scales=q_scales,
        k_scales=k_scales,
        v_offsets=v_offsets,
        centres=centres,
        out=out,
        seq_len=seq_len,
        tiles=tiles,
        GROUP_SIZE=heads // kv_heads,
        HEADS=heads,
        HEAD_DIM=head_dim,
        BLOCK_N=block_n,
        num_stages=3,
    )
    return out
