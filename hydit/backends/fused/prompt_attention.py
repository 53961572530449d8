"""Attention to a prompt's keys, some of which are hidden, after one of PyTorch's kernels has done the picture's.

Those kernels are the fastest, but only with no mask, and cuDNN plans anew for each number of keys. Here the mask is
data and that number is an argument, so a new prompt compiles and plans nothing.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from hydit.host.private_torch import attend_with_log_totals
from hydit.stages.layers import HIDDEN

QUERIES = tl.constexpr(64)
KEYS = tl.constexpr(64)
LOG2_E = tl.constexpr(math.log2(math.e))
PAST_THE_END = tl.constexpr(HIDDEN)


@triton.jit(do_not_specialize=["tokens", "length"])
def _attend_to_prompt(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_bias: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    key_sample: tl.tensor,
    QUERY_ROW: tl.constexpr,
    KEY_ROW: tl.constexpr,
    SHARERS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    RATE: tl.constexpr,
) -> None:
    """Go on with the running softmax of Dao's FlashAttention. A ROW is the distance from one token to the next."""
    head = tl.program_id(0)
    sample = tl.program_id(2).to(tl.int64)
    channels = tl.arange(0, HEAD)[None, :]
    queries = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    rows = sample * tokens + queries[:, None]
    valid = queries[:, None] < tokens
    out += (rows * HEADS + head) * HEAD + channels
    query = tl.load(q + rows * QUERY_ROW + head * HEAD + channels, valid, 0.0)
    mixed = tl.load(out, valid, 0.0).to(tl.float32)
    peak = tl.load(log_totals + (sample * HEADS + head) * tokens + queries, queries < tokens, 0.0) * LOG2_E
    total = tl.full([QUERIES], 1.0, tl.float32)
    first_key = sample * key_sample + head // SHARERS * HEAD
    k += first_key
    v += first_key
    for start in range(0, length, KEYS):
        keys = start + tl.arange(0, KEYS)
        at = keys[:, None] * KEY_ROW + channels
        bias = tl.load(key_bias + sample * length + keys, keys < length, PAST_THE_END) * LOG2_E
        logits = tl.dot(query, tl.load(k + at, keys[:, None] < length, 0.0).T) * RATE + bias[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shares = tl.exp2(logits - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(shares, 1)
        values = tl.load(v + at, keys[:, None] < length, 0.0)
        mixed = tl.dot(shares.to(values.dtype), values, mixed * decay[:, None])
        peak = new_peak
    tl.store(out, mixed * (1 / total)[:, None], valid)


def attend_in_two(kernel: str, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor, *prefix: Tensor) -> Tensor:
    """Do what `layers.attend` does. `q`, `k` and `v` are each contiguous, or parts of one projection."""
    batch, tokens, heads, size = q.shape
    length = key_bias.shape[1]
    own = tokens if prefix else tokens - length
    out, log_totals = attend_with_log_totals(kernel, q, k[:, :own], v[:, :own])
    k, v = map(Tensor.contiguous, prefix) if prefix else (k[:, own:], v[:, own:])
    assert k.stride() == v.stride()
    _attend_to_prompt[heads, triton.cdiv(tokens, QUERIES.value), batch](
        q,
        k,
        v,
        key_bias.contiguous(),
        log_totals,
        out,
        tokens,
        length,
        k.stride(0),
        QUERY_ROW=q.stride(1),
        KEY_ROW=k.stride(1),
        SHARERS=heads // k.shape[2],
        HEADS=heads,
        HEAD=size,
        RATE=LOG2_E.value / math.sqrt(size),
        num_stages=2,
    )
    return out.flatten(2)
