"""The DiT's arithmetic, as functions of tensors. Attention tensors are [batch, tokens, heads, head size]."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.model.architecture import FREQUENCIES
from hydit.model.eight_bit import FORMATS, dequantize, quantize

EPSILON = 1e-6

Weights = Mapping[str, Tensor]


def working_dtype_of(weights: Weights) -> torch.dtype:
    """The type of the activations that go with these weights. Biases are never in 8 bits."""
    return next(tensor.dtype for name, tensor in weights.items() if name.endswith(".bias"))


def linear(x: Tensor, w: Weights, name: str) -> Tensor:
    """A matrix that --low-vram keeps on the host visits the device for this call."""
    weight = w[f"{name}.weight"].to(x.device)
    bias = w[f"{name}.bias"]
    if weight.dtype not in FORMATS:
        return F.linear(x, weight, bias)

    form = FORMATS[weight.dtype]
    if f"{name}.input_scale" in w:
        x = x * w[f"{name}.input_scale"]
    quantized = quantize(x, form.input_step, form.dtype)
    y = F.linear(dequantize(quantized, form.input_step, x.dtype), dequantize(weight, form.weight_step, x.dtype))
    if f"{name}.output_scale" in w:
        y = y * w[f"{name}.output_scale"]
    return y + bias


def mlp(x: Tensor, w: Weights, name: str) -> Tensor:
    return linear(F.silu(linear(x, w, f"{name}.0")), w, f"{name}.2")


def norm(x: Tensor, w: Weights, name: str) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], EPSILON)


def timestep_embedding(values: Tensor) -> Tensor:
    """Cosines, then sines, in float32: 16 bits cannot hold the angles."""
    half = FREQUENCIES // 2
    rates = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32, device=values.device) / half)
    angles = values.float()[..., None] * rates
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each channel with its partner in the head's other half, in float32. Tables are [tokens, head size / 2]."""
    first, second = x.float().chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Returns [batch, tokens, heads * head size]."""
    mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return mixed.transpose(1, 2).flatten(2)


class HeadNorm(NamedTuple):
    """The layer norm and the rotation that each head of a query or key gets."""

    weight: Tensor
    bias: Tensor
    cos: Tensor
    sin: Tensor

    @classmethod
    def of(cls, w: Weights, name: str, cos: Tensor, sin: Tensor) -> "HeadNorm":
        return cls(w[f"{name}.weight"], w[f"{name}.bias"], cos, sin)

    def apply(self, x: Tensor) -> Tensor:
        return rotate(F.layer_norm(x, x.shape[-1:], self.weight, self.bias, EPSILON), self.cos, self.sin)


class NormedAttention(Protocol):
    """What `normed_attention` does, by any means."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, query_norm: HeadNorm, key_norm: HeadNorm | None = None
    ) -> Tensor: ...


def normed_attention(q: Tensor, k: Tensor, v: Tensor, query_norm: HeadNorm, key_norm: HeadNorm | None = None) -> Tensor:
    """The text's keys have no `key_norm`: they are normalised once for each prompt."""
    return attend(query_norm.apply(q), key_norm.apply(k) if key_norm else k, v)
