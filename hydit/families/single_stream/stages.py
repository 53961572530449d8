"""The block: a modulated norm, rotary attention with normed queries and keys, SwiGLU, and gated residuals.

The family works out the `modulation`: a scale, a shift and a gate for the attention, and then the same for SwiGLU. The
weights say the rest. A block that has weights for its norms has RMS norms, and one with none has layer norms. Some norm
each branch's output too, and some multiply the attended values by a sigmoid.

All but the attention treats each token alone, so rows of padding change nothing as long as `key_bias` hides them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.stages.eight_bit import GROUP, ROTATION, project
from hydit.stages.layers import HIDDEN, Weights, attend, rms_norm, rotate
from hydit.stages.stage import KEY_BIAS, PREFIX, AttentionSplit, Outputs, Port, Stage

RMS_EPSILON = 1e-5
LAYER_NORM_EPSILON = 1e-6
"""A block with layer norms has this in the norms of its queries and keys too."""
QKV = "attention.qkv"
OUT = "attention.out"
SIGMOID = "attention.gate"
GATE = "feed_forward.w1"
UP = "feed_forward.w3"
DOWN = "feed_forward.w2"
MATRICES = (QKV, SIGMOID, OUT, GATE, UP, DOWN)
"""The linear layers, which INT8 converts."""


def epsilon_of(w: Weights) -> float:
    return RMS_EPSILON if "attention_norm1.weight" in w or "ffn_norm1.weight" in w else LAYER_NORM_EPSILON


def split_qkv(projected: Tensor, width: int) -> Sequence[Tensor]:
    """Return the queries, the keys and the values. The last two may have fewer heads."""
    key_width = (projected.shape[-1] - width) // 2
    return projected.split([width, key_width, key_width], dim=-1)


def _modulated(x: Tensor, w: Weights, norm: str, modulation: Tensor) -> Tensor:
    if f"{norm}.weight" in w:
        normed = rms_norm(x, w[f"{norm}.weight"], RMS_EPSILON)
    else:
        normed = F.layer_norm(x.float(), x.shape[-1:], eps=LAYER_NORM_EPSILON)
    return (normed * modulation[:, None, 0] + modulation[:, None, 1]).to(x.dtype)


def _added(x: Tensor, branch: Tensor, w: Weights, norm: str, modulation: Tensor) -> Tensor:
    if f"{norm}.weight" in w:
        branch = rms_norm(branch, w[f"{norm}.weight"], RMS_EPSILON)
    return x + (branch * modulation[:, None, 2]).to(x.dtype)


def before_attention(w: Weights, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
    def turned(heads: Tensor, norm: str) -> Tensor:
        return rotate(rms_norm(heads, w[f"attention.{norm}.weight"], epsilon_of(w)), cos, sin).to(x.dtype)

    (projected,) = project(_modulated(x, w, "attention_norm1", modulation[:, :3]), w, QKV)
    q, k, v = (part.unflatten(-1, (-1, 2 * cos.shape[-1])) for part in split_qkv(projected, x.shape[-1]))
    return turned(q, "q_norm"), turned(k, "k_norm"), v


def after_attention(w: Weights, x: Tensor, modulation: Tensor, attended: Tensor) -> Outputs:
    first, second = modulation.chunk(2, dim=1)
    if f"{SIGMOID}.weight" in w:
        (gate,) = project(_modulated(x, w, "attention_norm1", first), w, SIGMOID)
        attended = attended * gate.sigmoid()
    (branch,) = project(attended, w, OUT)
    x = _added(x, branch, w, "attention_norm2", first)
    gate, up = project(_modulated(x, w, "ffn_norm1", second), w, GATE, UP)
    (branch,) = project(F.silu(gate) * up, w, DOWN)
    return (_added(x, branch, w, "ffn_norm2", second),)


def block(w: Weights, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, *others: Tensor) -> Outputs:
    """`others` are the further arguments of `attend`."""
    q, k, v = before_attention(w, x, modulation, cos, sin)
    return after_attention(w, x, modulation, attend(q, k, v, *others))


def slices(w: Weights, layer: str) -> Sequence[Tensor]:
    """Return a layer's weight in slices of its outputs. TensorRT-RTX is faster with one that stays in the cache."""
    weight = w[f"{layer}.weight"]
    if layer == QKV:
        return [part.T for part in split_qkv(weight.T, weight.shape[1])]
    if layer in (GATE, UP):
        wanted = 2 * weight.element_size()
        return weight.chunk(max(math.gcd(wanted * GROUP, len(weight)) // GROUP, 1))  # Each has whole groups.
    return [weight]


def _all_slices(w: Weights) -> list[Tensor]:
    return [part for layer in MATRICES if f"{layer}.weight" in w for part in slices(w, layer)]


def _hiding_half(noise: Tensor) -> Tensor:
    return HIDDEN * (noise > 0)


def block_stage(has_sigmoid: bool = False, has_prefix: bool = False) -> Stage:
    """Return the block of a family. The prompt's keys are those of the last rows, or else a prefix of their own."""
    x = Port("x", ("batch", "tokens", "width"))
    y = replace(x, name="y")
    modulation = Port("modulation", ("batch", 6, "width"), torch.float32, from_noise=lambda noise: 0.5 + noise / 4)
    cos = Port("cos", ("batch", "tokens", "half_head"), torch.float32, from_noise=torch.cos)
    sin = replace(cos, name="sin", from_noise=torch.sin)
    q = Port("q", ("batch", "tokens", "heads", "head_size"))
    keys = [Port(name, ("batch", "tokens", "key_heads", "head_size")) for name in "kv"]
    others = [Port(KEY_BIAS, ("batch", "prompt"), torch.float32, from_noise=_hiding_half)]
    if has_prefix:
        others += [Port(name, ("batch", "prompt", "key_heads", "head_size")) for name in PREFIX]

    first_layers = ("attention_norm1", QKV, "attention.q_norm", "attention.k_norm", ROTATION)
    last_layers = (OUT, "attention_norm2", "ffn_norm", "feed_forward", ROTATION)
    for_sigmoid = ("attention_norm1", SIGMOID) if has_sigmoid else ()
    before = Stage("stream_before", before_attention, (x, modulation, cos, sin), (q, *keys), first_layers)
    attended = replace(x, name="attended")
    after = Stage("stream_after", after_attention, (x, modulation, attended), (y,), last_layers + for_sigmoid)
    return Stage(
        "stream_block",
        block,
        inputs=(*before.inputs, *others),
        outputs=(y,),
        layers=before.layers + after.layers,
        split=AttentionSplit(before, after),
        fused=f"{__package__}.fused:block",
        products=_all_slices,
    )
