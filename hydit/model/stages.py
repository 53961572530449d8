"""One step of the DiT, cut into stages: pure functions of weights and activations.

A backend decides how a stage runs. Because weights are arguments, one engine serves every block and checkpoint.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.model.architecture import LATENT_CHANNELS, PATCH, PICTURE_TOKENS, Architecture
from hydit.model.layers import EPSILON, Weights, attend, linear, norm, perceptron, rotate, sinusoid

Outputs = tuple[Tensor, ...]


def embed(w: Weights, patches: Tensor, timestep: Tensor, extra: Tensor) -> Outputs:
    x = F.linear(patches, w["x_embedder.proj.weight"].flatten(1), w["x_embedder.proj.bias"])
    return x, F.silu(perceptron(sinusoid(timestep).to(extra.dtype), w, "t_embedder.mlp") + extra)


def merge(w: Weights, x: Tensor, skip: Tensor) -> Outputs:
    return (linear(norm(torch.cat([x, skip], dim=-1), w, "skip_norm"), w, "skip_linear"),)


def before_attention(w: Weights, x: Tensor, c: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
    shifted = norm(x, w, "norm1") + linear(c, w, "default_modulation.1")[:, None]
    q, k, v = linear(shifted, w, "attn1.Wqkv").unflatten(-1, (3, -1, 2 * cos.shape[1])).unbind(2)
    return rotate(norm(q, w, "attn1.q_norm"), cos, sin), rotate(norm(k, w, "attn1.k_norm"), cos, sin), v


def after_attention(
    w: Weights, x: Tensor, mixed: Tensor, cos: Tensor, sin: Tensor, text_k: Tensor, text_v: Tensor, *picture: Tensor
) -> Outputs:
    """`picture` is an IP-Adapter's keys and values, which the same queries attend to apart from the text."""
    x = x + linear(mixed, w, "attn1.out_proj")
    q = linear(norm(x, w, "norm3"), w, "attn2.q_proj").unflatten(-1, text_k.shape[2:])
    q = rotate(norm(q, w, "attn2.q_norm"), cos, sin)
    mixed = attend(q, text_k, text_v)
    x = x + linear(mixed + attend(q, *picture) if picture else mixed, w, "attn2.out_proj")
    # As a matrix, so that TensorRT puts the GELU in the product's epilogue.
    hidden = F.gelu(linear(norm(x, w, "norm2").flatten(0, 1), w, "mlp.fc1"), approximate="tanh")
    return (x + linear(hidden, w, "mlp.fc2").view_as(x),)


def block(w: Weights, x: Tensor, c: Tensor, cos: Tensor, sin: Tensor, *context: Tensor) -> Outputs:
    return after_attention(w, x, attend(*before_attention(w, x, c, cos, sin)), cos, sin, *context)


def final(w: Weights, x: Tensor, c: Tensor) -> Outputs:
    shift, scale = linear(c, w, "final_layer.adaLN_modulation.1")[:, None].chunk(2, dim=-1)
    return (linear(F.layer_norm(x, x.shape[-1:], eps=EPSILON) * (1 + scale) + shift, w, "final_layer.linear"),)


@dataclass(frozen=True)
class Stage:
    function: Callable[..., Outputs]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[str, ...]
    """Prefixes of the weights that it reads."""

    @property
    def name(self) -> str:
        return self.function.__name__ + "_with_picture" * ("picture_k" in self.inputs)

    def select(self, weights: Weights) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in weights.items() if name.startswith(self.layers)}


EMBED = Stage(embed, ("patches", "timestep", "extra"), ("x", "c"), ("x_embedder", "t_embedder"))
MERGE = Stage(merge, ("x", "skip"), ("y",), ("skip_",))
BEFORE_ATTENTION = Stage(
    before_attention,
    ("x", "c", "cos", "sin"),
    ("q", "k", "v"),
    ("norm1", "default_modulation", "attn1.Wqkv", "attn1.q_norm", "attn1.k_norm"),
)
AFTER_ATTENTION = Stage(
    after_attention,
    ("x", "mixed", "cos", "sin", "text_k", "text_v"),
    ("y",),
    ("attn1.out_proj", "norm3", "attn2.q_", "attn2.out_proj", "norm2", "mlp"),
)
BLOCK = Stage(
    block, ("x", "c", "cos", "sin", "text_k", "text_v"), ("y",), BEFORE_ATTENTION.layers + AFTER_ATTENTION.layers
)
FINAL = Stage(final, ("x", "c"), ("prediction",), ("final_layer",))
BLOCK_WITH_PICTURE, AFTER_ATTENTION_WITH_PICTURE = (
    replace(stage, inputs=(*stage.inputs, "picture_k", "picture_v")) for stage in (BLOCK, AFTER_ATTENTION)
)
SECOND_HALVES = {BLOCK: AFTER_ATTENTION, BLOCK_WITH_PICTURE: AFTER_ATTENTION_WITH_PICTURE}
"""Each kind of block is BEFORE_ATTENTION, self-attention, and then this."""

FLOAT32_ACTIVATIONS = ("timestep", "cos", "sin")


def activation_shapes(arch: Architecture) -> dict[str, tuple[int | str, ...]]:
    """The shape of every input and output of a stage. Only "batch" and "tokens" vary."""
    heads = (arch.heads, arch.head_size)
    return {
        "timestep": ("batch",),
        "patches": ("batch", "tokens", PATCH**2 * LATENT_CHANNELS),
        "prediction": ("batch", "tokens", PATCH**2 * arch.out_channels),
        **dict.fromkeys(("extra", "c"), ("batch", arch.width)),
        **dict.fromkeys(("x", "y", "skip", "mixed"), ("batch", "tokens", arch.width)),
        **dict.fromkeys(("q", "k", "v"), ("batch", "tokens", *heads)),
        **dict.fromkeys(("text_k", "text_v"), ("batch", arch.text_length, *heads)),
        **dict.fromkeys(("picture_k", "picture_v"), ("batch", PICTURE_TOKENS, *heads)),
        **dict.fromkeys(("cos", "sin"), ("tokens", arch.head_size // 2)),
    }


class Runner(Protocol):
    """Runs stages. It leaves its inputs unchanged, and the caller owns its outputs."""

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs: ...


def run_eagerly(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    return stage.function(weights, *inputs)
