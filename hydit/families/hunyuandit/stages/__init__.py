"""HunyuanDiT's stages. Engines are named after this package's code, so it imports only `hydit.stages`.

`_SHAPES` has the shape of each argument.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.hunyuandit.stages.layers import (
    EPSILON,
    Epilogue,
    Epilogues,
    HeadNorm,
    NormedAttention,
    bare_linear,
    block_linear,
    input_format,
    norm,
)
from hydit.stages.layers import Weights, apply_rope, attend, linear, mlp, timestep_embedding
from hydit.stages.stage import Attention, Form, Outputs, Port, Runner, Stage


def embed(w: Weights, patches: Tensor, timestep: Tensor, extra: Tensor) -> Outputs:
    """Return the hidden states x, and the vector c that modulates every block."""
    x = embed_patches(patches, w)
    time = mlp(timestep_embedding(timestep).to(extra.dtype), w, "t_embedder.mlp")
    return x, F.silu(time + extra)


def embed_patches(patches: Tensor, w: Weights) -> Tensor:
    return F.linear(patches, w["x_embedder.proj.weight"].flatten(1), w["x_embedder.proj.bias"])


def merge(w: Weights, x: Tensor, skip: Tensor) -> Outputs:
    joined = torch.cat([x, skip], dim=-1)
    return (linear(norm(joined, w, "skip_norm"), w, "skip_linear"),)


def qkv_projection(w: Weights, x: Tensor, c: Tensor) -> Outputs:
    """Project without the epilogue, which attention does in passing. In an engine that would be a kernel of its own."""
    return (bare_linear(_modulated(w, x, c), w, "attn1.Wqkv"),)


def _modulated(w: Weights, x: Tensor, c: Tensor) -> Tensor:
    return norm(x, w, "norm1") + linear(c, w, "default_modulation.1")[:, None]


def query_projection(w: Weights, x: Tensor, attended: Tensor) -> Outputs:
    """Go from self-attention's result to the queries of cross-attention, likewise without their epilogue."""
    x = x + block_linear(attended, w, "attn1.out_proj")
    return x, bare_linear(norm(x, w, "norm3"), w, "attn2.q_proj")


def feed_forward(w: Weights, x: Tensor, attended: Tensor) -> Outputs:
    """Go from cross-attention's result to the end of the block."""
    x = x + block_linear(attended, w, "attn2.out_proj")
    matrix = norm(x, w, "norm2").flatten(0, 1)  # As a matrix, so that TensorRT puts the GELU in the matmul's epilogue.
    hidden = F.gelu(block_linear(matrix, w, "mlp.fc1"), approximate="tanh")
    return (x + block_linear(hidden, w, "mlp.fc2").view_as(x),)


def before_attention(w: Weights, x: Tensor, c: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
    head_dim = 2 * cos.shape[1]
    qkv = block_linear(_modulated(w, x, c), w, "attn1.Wqkv")
    q, k, v = qkv.unflatten(-1, (3, -1, head_dim)).unbind(2)
    q = apply_rope(norm(q, w, "attn1.q_norm"), cos, sin)
    k = apply_rope(norm(k, w, "attn1.k_norm"), cos, sin)
    return q, k, v


def after_attention(
    w: Weights, x: Tensor, attended: Tensor, cos: Tensor, sin: Tensor, text_k: Tensor, text_v: Tensor, *ip_kv: Tensor
) -> Outputs:
    """`ip_kv` is an IP-Adapter's keys and values, which the same queries attend to apart from the text."""
    x = x + block_linear(attended, w, "attn1.out_proj")
    query = block_linear(norm(x, w, "norm3"), w, "attn2.q_proj")
    q = query.unflatten(-1, text_k.shape[2:])
    q = apply_rope(norm(q, w, "attn2.q_norm"), cos, sin)
    attended = attend(q, text_k, text_v)
    if ip_kv:
        attended = attended + attend(q, *ip_kv)
    return feed_forward(w, x, attended)


def block(w: Weights, x: Tensor, c: Tensor, cos: Tensor, sin: Tensor, *context: Tensor) -> Outputs:
    q, k, v = before_attention(w, x, c, cos, sin)
    return after_attention(w, x, attend(q, k, v), cos, sin, *context)


def block_from_halves(after: Stage, run: Runner, attention: Attention, w: Weights, *inputs: Tensor) -> Outputs:
    """`block`, as two stages with the caller's self-attention between them."""
    x, c, cos, sin, *context = inputs
    attended = attention(*run(BEFORE_ATTENTION, w, x, c, cos, sin))
    return run(after, w, x, attended, cos, sin, *context)


def block_from_projections(run: Runner, attention: NormedAttention, w: Weights, *inputs: Tensor) -> Outputs:
    """`block`, with its matmuls with weights in three stages, and all its attention the caller's."""
    x, c, cos, sin, text_k, text_v, *ip_kv = inputs
    heads = text_k.shape[2:]
    (qkv,) = run(QKV_PROJECTION, w, x, c)
    q, k, v = qkv.unflatten(-1, (3, *heads)).unbind(2)
    query_norm = HeadNorm.of(w, "attn1.q_norm", cos, sin)
    key_norm = HeadNorm.of(w, "attn1.k_norm", cos, sin)
    epilogues = Epilogues(*Epilogue.of(w, "attn1.Wqkv").chunk(3))
    attended = attention(q, k, v, query_norm, key_norm, input_format(w, "attn1.out_proj"), epilogues)

    x, query = run(QUERY_PROJECTION, w, x, attended)
    epilogues = Epilogues(query=Epilogue.of(w, "attn2.q_proj"))
    query_norm = HeadNorm.of(w, "attn2.q_norm", cos, sin)
    attend_to = partial(attention, query.unflatten(-1, heads), query_norm=query_norm, epilogues=epilogues)
    quantization = input_format(w, "attn2.out_proj")
    if ip_kv:
        attended = quantization.apply(attend_to(text_k, text_v) + attend_to(*ip_kv))
    else:
        attended = attend_to(text_k, text_v, quantization=quantization)
    return run(FEED_FORWARD, w, x, attended)


def final(w: Weights, x: Tensor, c: Tensor) -> Outputs:
    shift, scale = linear(c, w, "final_layer.adaLN_modulation.1")[:, None].chunk(2, dim=-1)
    modulated = F.layer_norm(x, x.shape[-1:], eps=EPSILON) * (1 + scale) + shift
    return (linear(modulated, w, "final_layer.linear"),)


_SHAPES: dict[str, tuple[int | str, ...]] = {
    "timestep": ("batch",),
    "patches": ("batch", "seq_len", "patch"),
    "prediction": ("batch", "seq_len", "predicted_patch"),
    **dict.fromkeys(("extra", "c"), ("batch", "dim")),
    **dict.fromkeys(("x", "y", "skip", "attended", "query"), ("batch", "seq_len", "dim")),
    "qkv": ("batch", "seq_len", "qkv_dim"),
    **dict.fromkeys(("q", "k", "v"), ("batch", "seq_len", "heads", "head_dim")),
    **dict.fromkeys(("text_k", "text_v"), ("batch", "text_length", "heads", "head_dim")),
    **dict.fromkeys(("ip_k", "ip_v"), ("batch", "reference_length", "heads", "head_dim")),
    **dict.fromkeys(("cos", "sin"), ("seq_len", "rope_dim")),
}
_IN_FLOAT32 = {"cos": torch.cos, "sin": torch.sin, "timestep": lambda noise: (noise.sigmoid() * 999).round()}
"""Each comes with what makes its values out of noise."""


def _ports(*names: str) -> tuple[Port, ...]:
    dtypes = dict.fromkeys(_IN_FLOAT32, torch.float32)
    return tuple(Port(name, _SHAPES[name], dtypes.get(name), from_noise=_IN_FLOAT32.get(name)) for name in names)


def _attended_for(layer: str) -> tuple[Port, ...]:
    """Attention's result arrives in this layer's format: scaled and quantised, if that is 8 bits."""
    return *_ports("x"), Port("attended", _SHAPES["attended"], like=f"{layer}.weight")


def _without_input_scale(layer: str) -> tuple[str, ...]:
    return (f"{layer}.weight", f"{layer}.output_scale", f"{layer}.bias")


_FUSED = "hydit.families.hunyuandit.fused"

EMBED = Stage(
    "embed",
    embed,
    _ports("patches", "timestep", "extra"),
    _ports("x", "c"),
    ("x_embedder", "t_embedder"),
    is_light=True,
)
MERGE = Stage("merge", merge, _ports("x", "skip"), _ports("y"), ("skip_",), fused=f"{_FUSED}:fused_merge")
FINAL = Stage("final", final, _ports("x", "c"), _ports("prediction"), ("final_layer",), is_light=True)
QKV_PROJECTION = Stage(
    "qkv_projection",
    qkv_projection,
    _ports("x", "c"),
    _ports("qkv"),
    ("norm1", "default_modulation", "attn1.Wqkv.weight"),
)
QUERY_PROJECTION = Stage(
    "query_projection",
    query_projection,
    _attended_for("attn1.out_proj"),
    _ports("y", "query"),
    (*_without_input_scale("attn1.out_proj"), "norm3", "attn2.q_proj.weight"),
)
FEED_FORWARD = Stage(
    "feed_forward",
    feed_forward,
    _attended_for("attn2.out_proj"),
    _ports("y"),
    (*_without_input_scale("attn2.out_proj"), "norm2", "mlp"),
)
BEFORE_ATTENTION = Stage(
    "before_attention",
    before_attention,
    _ports("x", "c", "cos", "sin"),
    _ports("q", "k", "v"),
    ("norm1", "default_modulation", "attn1.Wqkv", "attn1.q_norm", "attn1.k_norm"),
)
AFTER_ATTENTION = Stage(
    "after_attention",
    after_attention,
    _ports("x", "attended", "cos", "sin", "text_k", "text_v"),
    _ports("y"),
    ("attn1.out_proj", "norm3", "attn2.q_", "attn2.out_proj", "norm2", "mlp"),
)
AFTER_ATTENTION_IP_ADAPTER = replace(
    AFTER_ATTENTION, name="after_attention_ip_adapter", inputs=AFTER_ATTENTION.inputs + _ports("ip_k", "ip_v")
)


def _block_stage(name: str, after: Stage, *context: str) -> Stage:
    forms = {
        "split": Form((BEFORE_ATTENTION, after), partial(block_from_halves, after)),
        "hopper": Form((QKV_PROJECTION, QUERY_PROJECTION, FEED_FORWARD), block_from_projections),
    }
    inputs = _ports("x", "c", "cos", "sin", "text_k", "text_v", *context)
    return Stage(
        name, block, inputs, _ports("y"), BEFORE_ATTENTION.layers + after.layers, forms, f"{_FUSED}:fused_block"
    )


BLOCK = _block_stage("block", AFTER_ATTENTION)
BLOCK_IP_ADAPTER = _block_stage("block_ip_adapter", AFTER_ATTENTION_IP_ADAPTER, "ip_k", "ip_v")
