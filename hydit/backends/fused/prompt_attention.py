"""Attention to a prompt's keys, some of which are masked, after one of PyTorch's kernels has done the image's.

Those kernels are the fastest, but only with no mask, and cuDNN plans anew for each number of keys. Here the mask is
data and that number is an argument, so a new prompt compiles and plans nothing.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from hydit.host.private_torch import attend_with_logsumexp
from hydit.stages.layers import MASKED

BLOCK_M = tl.constexpr(64)
BLOCK_N = tl.constexpr(64)
LOG2_E = tl.constexpr(math.log2(math.e))
PAST_THE_END = tl.constexpr(MASKED)


@triton.jit(do_not_specialize=["seq_len", "text_len"])
def _attend_to_prompt(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    attn_mask: tl.tensor,
    logsumexp: tl.tensor,
    out: tl.tensor,
    seq_len: tl.tensor,
    text_len: tl.tensor,
    k_batch_stride: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """Go on with the running softmax of Dao's FlashAttention. Q_STRIDE and K_STRIDE are those of a token."""
    head = tl.program_id(0)
    sample = tl.program_id(2).to(tl.int64)
    channels = tl.arange(0, HEAD_DIM)[None, :]
    queries = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens = sample * seq_len + queries[:, None]
    mask = queries[:, None] < seq_len
    out += (tokens * HEADS + head) * HEAD_DIM + channels
    query = tl.load(q + tokens * Q_STRIDE + head * HEAD_DIM + channels, mask, 0.0)
    accumulator = tl.load(out, mask, 0.0).to(tl.float32)
    running_max = tl.load(logsumexp + (sample * HEADS + head) * seq_len + queries, queries < seq_len, 0.0) * LOG2_E
    total = tl.full([BLOCK_M], 1.0, tl.float32)
    first_key = sample * k_batch_stride + head // GROUP_SIZE * HEAD_DIM
    k += first_key
    v += first_key
    for start in range(0, text_len, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        offsets = keys[:, None] * K_STRIDE + channels
        bias = tl.load(attn_mask + sample * text_len + keys, keys < text_len, PAST_THE_END) * LOG2_E
        logits = tl.dot(query, tl.load(k + offsets, keys[:, None] < text_len, 0.0).T) * SCALE + bias[None, :]
        new_max = tl.maximum(running_max, tl.max(logits, 1))
        probabilities = tl.exp2(logits - new_max[:, None])
        decay = tl.exp2(running_max - new_max)
        total = total * decay + tl.sum(probabilities, 1)
        values = tl.load(v + offsets, keys[:, None] < text_len, 0.0)
        accumulator = tl.dot(probabilities.to(values.dtype), values, accumulator * decay[:, None])
        running_max = new_max
    tl.store(out, accumulator * (1 / total)[:, None], mask)


def attend_in_two(kernel: str, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor, *prefix: Tensor) -> Tensor:
    """Do what `layers.attend` does. `q`, `k` and `v` are each contiguous, or parts of one projection."""
    batch, seq_len, heads, head_dim = q.shape
    text_len = attn_mask.shape[1]
    image_len = seq_len if prefix else seq_len - text_len
    out, logsumexp = attend_with_logsumexp(kernel, q, k[:, :image_len], v[:, :image_len])
    k, v = map(Tensor.contiguous, prefix) if prefix else (k[:, image_len:], v[:, image_len:])
    assert k.stride() == v.stride()
    _attend_to_prompt[heads, triton.cdiv(seq_len, BLOCK_M.value), batch](
        q=q,
        k=k,
        v=v,
        attn_mask=attn_mask.contiguous(),
        logsumexp=logsumexp,
        out=out,
        seq_len=seq_len,
        text_len=text_len,
        k_batch_stride=k.stride(0),
        Q_STRIDE=q.stride(1),
        K_STRIDE=k.stride(1),
        GROUP_SIZE=heads // k.shape[2],
        HEADS=heads,
        HEAD_DIM=head_dim,
        SCALE=LOG2_E.value / math.sqrt(head_dim),
        num_stages=2,
    )
    return out.flatten(2)
