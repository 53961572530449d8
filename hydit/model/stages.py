"""One step of the DiT, cut into stages: pure functions of weights and activations.

A backend decides how a stage runs. Because weights are arguments, one engine serves every block and checkpoint.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.model.architecture import Architecture
from hydit.model.eight_bit import OutputQuantization
from hydit.model.layers import (
    EPSILON,
    Epilogue,
    Epilogues,
    HeadNorm,
    NormedAttention,
    Weights,
    attend,
    linear,
    mlp,
    norm,
    product,
    rotate,
    timestep_embedding,
    working_dtype_of,
)
from hydit.model.ports import UNBATCHED, Port, activation_ports

Outputs = tuple[Tensor, ...]


def embed(w: Weights, patches: Tensor, timestep: Tensor, extra: Tensor) -> Outputs:
    """The hidden states x, and the vector c that modulates every block."""
    x = embed_patches(patches, w)
    time = mlp(timestep_embedding(timestep).to(extra.dtype), w, "t_embedder.mlp")
    return x, F.silu(time + extra)


def embed_patches(patches: Tensor, w: Weights) -> Tensor:
    return F.linear(patches, w["x_embedder.proj.weight"].flatten(1), w["x_embedder.proj.bias"])


def merge(w: Weights, x: Tensor, skip: Tensor) -> Outputs:
    joined = torch.cat([x, skip], dim=-1)
    return (linear(norm(joined, w, "skip_norm"), w, "skip_linear"),)


def qkv_projection(w: Weights, x: Tensor, c: Tensor) -> Outputs:
    """Without its epilogue, which attention does in passing. In an engine that would be a kernel of its own."""
    return (product(_modulated(w, x, c), w, "attn1.Wqkv"),)


def _modulated(w: Weights, x: Tensor, c: Tensor) -> Tensor:
    return norm(x, w, "norm1") + linear(c, w, "default_modulation.1")[:, None]


def query_projection(w: Weights, x: Tensor, attended: Tensor) -> Outputs:
    """From self-attention's result to the queries of cross-attention, likewise without their epilogue."""
    x = x + linear(attended, w, "attn1.out_proj")
    return x, product(norm(x, w, "norm3"), w, "attn2.q_proj")


def feed_forward(w: Weights, x: Tensor, attended: Tensor) -> Outputs:
    """From cross-attention's result to the end of the block."""
    x = x + linear(attended, w, "attn2.out_proj")
    rows = norm(x, w, "norm2").flatten(0, 1)  # As a matrix, so that TensorRT puts the GELU in the product's epilogue.
    hidden = F.gelu(linear(rows, w, "mlp.fc1"), approximate="tanh")
    return (x + linear(hidden, w, "mlp.fc2").view_as(x),)


def before_attention(w: Weights, x: Tensor, c: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
    head_size = 2 * cos.shape[1]
    qkv = linear(_modulated(w, x, c), w, "attn1.Wqkv")
    q, k, v = qkv.unflatten(-1, (3, -1, head_size)).unbind(2)
    q = rotate(norm(q, w, "attn1.q_norm"), cos, sin)
    k = rotate(norm(k, w, "attn1.k_norm"), cos, sin)
    return q, k, v


def after_attention(
    w: Weights, x: Tensor, attended: Tensor, cos: Tensor, sin: Tensor, text_k: Tensor, text_v: Tensor, *ip_kv: Tensor
) -> Outputs:
    """`ip_kv` is an IP-Adapter's keys and values, which the same queries attend to apart from the text."""
    x = x + linear(attended, w, "attn1.out_proj")
    query = linear(norm(x, w, "norm3"), w, "attn2.q_proj")
    q = query.unflatten(-1, text_k.shape[2:])
    q = rotate(norm(q, w, "attn2.q_norm"), cos, sin)
    attended = attend(q, text_k, text_v)
    if ip_kv:
        attended = attended + attend(q, *ip_kv)
    return feed_forward(w, x, attended)


def block(w: Weights, x: Tensor, c: Tensor, cos: Tensor, sin: Tensor, *context: Tensor) -> Outputs:
    q, k, v = before_attention(w, x, c, cos, sin)
    return after_attention(w, x, attend(q, k, v), cos, sin, *context)


def block_from_projections(run: "Runner", attention: NormedAttention, w: Weights, *inputs: Tensor) -> Outputs:
    """`block`, with its products with weights in three stages, and all its attention the caller's."""
    x, c, cos, sin, text_k, text_v, *ip_kv = inputs
    heads = text_k.shape[2:]
    (qkv,) = run(QKV_PROJECTION, w, x, c)
    q, k, v = qkv.unflatten(-1, (3, *heads)).unbind(2)
    query_norm = HeadNorm.of(w, "attn1.q_norm", cos, sin)
    key_norm = HeadNorm.of(w, "attn1.k_norm", cos, sin)
    epilogues = Epilogues(*Epilogue.of(w, "attn1.Wqkv").chunk(3))
    attended = attention(q, k, v, query_norm, key_norm, OutputQuantization.into(w, "attn1.out_proj"), epilogues)

    x, query = run(QUERY_PROJECTION, w, x, attended)
    epilogues = Epilogues(query=Epilogue.of(w, "attn2.q_proj"))
    query_norm = HeadNorm.of(w, "attn2.q_norm", cos, sin)
    attend_to = partial(attention, query.unflatten(-1, heads), query_norm=query_norm, epilogues=epilogues)
    quantization = OutputQuantization.into(w, "attn2.out_proj")
    if ip_kv:
        attended = quantization.apply(attend_to(text_k, text_v) + attend_to(*ip_kv))
    else:
        attended = attend_to(text_k, text_v, quantization=quantization)
    return run(FEED_FORWARD, w, x, attended)


def final(w: Weights, x: Tensor, c: Tensor) -> Outputs:
    shift, scale = linear(c, w, "final_layer.adaLN_modulation.1")[:, None].chunk(2, dim=-1)
    modulated = F.layer_norm(x, x.shape[-1:], eps=EPSILON) * (1 + scale) + shift
    return (linear(modulated, w, "final_layer.linear"),)


@dataclass(frozen=True)
class Stage:
    name: str
    function: Callable[..., Outputs]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[str, ...]
    """Prefixes of the weights that it reads."""
    split: "AttentionSplit | None" = None
    projections: "Projections | None" = None
    is_light: bool = False
    """Whether it does so little arithmetic that float32 costs no time."""
    opening_layer: str | None = None
    """If set, `attended` arrives in this layer's format: scaled and rounded, if that is 8 bits."""

    def select(self, weights: Weights) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in weights.items() if name.startswith(self.layers)}

    def input_ports(self, arch: Architecture, weights: Weights) -> tuple[Port, ...]:
        ports = activation_ports(self.inputs, arch, working_dtype_of(weights))
        if self.opening_layer is None:
            return ports
        dtype = weights[f"{self.opening_layer}.weight"].dtype
        return tuple(replace(port, dtype=dtype) if port.name == "attended" else port for port in ports)

    def output_ports(self, arch: Architecture, dtype: torch.dtype) -> tuple[Port, ...]:
        return activation_ports(self.outputs, arch, dtype)

    def map_batched(self, function: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Apply `function` to the inputs that have a row for each sample."""
        named = zip(self.inputs, inputs, strict=True)
        return [tensor if name in UNBATCHED else function(tensor) for name, tensor in named]

    def queries_keys_values(self, run: "Runner", weights: Weights, inputs: Sequence[Tensor]) -> Outputs:
        """Run a stage that has a `split` as far as its self-attention."""
        assert self.split is not None
        named = dict(zip(self.inputs, inputs, strict=True))
        return run(self.split.before, weights, *(named[name] for name in self.split.before.inputs))

    def run_split(
        self, run: "Runner", attention: Callable[..., Tensor], weights: Weights, inputs: Sequence[Tensor]
    ) -> Outputs:
        """Run it as its two halves, with the caller's own self-attention between them."""
        assert self.split is not None
        named = dict(zip(self.inputs, inputs, strict=True))
        named["attended"] = attention(*self.queries_keys_values(run, weights, inputs))
        return run(self.split.after, weights, *(named[name] for name in self.split.after.inputs))


class AttentionSplit(NamedTuple):
    """A stage is the same as `before`, then self-attention over what that returns, then `after`."""

    before: Stage
    after: Stage


class Projections(NamedTuple):
    """A stage is the same as `function(run, attention, weights, *inputs)`, which runs `stages`."""

    stages: tuple[Stage, ...]
    function: Callable[..., Outputs]


def _without_input_scale(layer: str) -> tuple[str, ...]:
    return (f"{layer}.weight", f"{layer}.output_scale", f"{layer}.bias")


EMBED = Stage("embed", embed, ("patches", "timestep", "extra"), ("x", "c"), ("x_embedder", "t_embedder"), is_light=True)
MERGE = Stage("merge", merge, ("x", "skip"), ("y",), ("skip_",))
FINAL = Stage("final", final, ("x", "c"), ("prediction",), ("final_layer",), is_light=True)
QKV_PROJECTION = Stage(
    "qkv_projection", qkv_projection, ("x", "c"), ("qkv",), ("norm1", "default_modulation", "attn1.Wqkv.weight")
)
QUERY_PROJECTION = Stage(
    "query_projection",
    query_projection,
    ("x", "attended"),
    ("y", "query"),
    (*_without_input_scale("attn1.out_proj"), "norm3", "attn2.q_proj.weight"),
    opening_layer="attn1.out_proj",
)
FEED_FORWARD = Stage(
    "feed_forward",
    feed_forward,
    ("x", "attended"),
    ("y",),
    (*_without_input_scale("attn2.out_proj"), "norm2", "mlp"),
    opening_layer="attn2.out_proj",
)
BEFORE_ATTENTION = Stage(
    "before_attention",
    before_attention,
    ("x", "c", "cos", "sin"),
    ("q", "k", "v"),
    ("norm1", "default_modulation", "attn1.Wqkv", "attn1.q_norm", "attn1.k_norm"),
)
AFTER_ATTENTION = Stage(
    "after_attention",
    after_attention,
    ("x", "attended", "cos", "sin", "text_k", "text_v"),
    ("y",),
    ("attn1.out_proj", "norm3", "attn2.q_", "attn2.out_proj", "norm2", "mlp"),
)
BLOCK = Stage(
    "block",
    block,
    ("x", "c", "cos", "sin", "text_k", "text_v"),
    ("y",),
    BEFORE_ATTENTION.layers + AFTER_ATTENTION.layers,
    AttentionSplit(BEFORE_ATTENTION, AFTER_ATTENTION),
    Projections((QKV_PROJECTION, QUERY_PROJECTION, FEED_FORWARD), block_from_projections),
)
AFTER_ATTENTION_IP_ADAPTER = replace(
    AFTER_ATTENTION, name="after_attention_ip_adapter", inputs=(*AFTER_ATTENTION.inputs, "ip_k", "ip_v")
)
BLOCK_IP_ADAPTER = replace(
    BLOCK,
    name="block_ip_adapter",
    inputs=(*BLOCK.inputs, "ip_k", "ip_v"),
    split=AttentionSplit(BEFORE_ATTENTION, AFTER_ATTENTION_IP_ADAPTER),
)
STAGES = {
    stage.name: stage
    for stage in (
        EMBED,
        MERGE,
        FINAL,
        QKV_PROJECTION,
        QUERY_PROJECTION,
        FEED_FORWARD,
        BEFORE_ATTENTION,
        AFTER_ATTENTION,
        BLOCK,
        AFTER_ATTENTION_IP_ADAPTER,
        BLOCK_IP_ADAPTER,
    )
}


class Runner(Protocol):
    """Runs stages. It leaves its inputs unchanged, and the caller owns its outputs."""

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs: ...


def run_eagerly(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    return stage.function(weights, *inputs)
