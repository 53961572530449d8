"""Plain layers, as functions of tensors. Attention tensors are [batch, tokens, heads, head size]."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.stages.eight_bit import FORMATS, OutputQuantization, matrix_product

EPSILON = 1e-6
FREQUENCIES = 256
HIDDEN = -1e9  # It is finite, since a kernel's running softmax would subtract one infinity from another.

Weights = Mapping[str, Tensor]


def working_dtype_of(weights: Weights) -> torch.dtype:
    """Return the type of the activations that go with these weights: that of a bias, or else of a plain matrix.

    With neither, they give bare 8-bit products, which are always within the range of fp16.
    """
    biases = (tensor.dtype for name, tensor in weights.items() if name.endswith(".bias"))
    matrices = (tensor.dtype for tensor in weights.values() if tensor.ndim == 2 and tensor.dtype not in FORMATS)
    return next(itertools.chain(biases, matrices), torch.float16)


def linear(x: Tensor, w: Weights, name: str) -> Tensor:
    """A matrix that --low-vram keeps on the host visits the device for this call."""
    weight = w[f"{name}.weight"]
    if weight.dtype not in FORMATS:
        return F.linear(x, weight.to(x.device), w[f"{name}.bias"])
    return Epilogue.of(w, name).apply(product(x, w, name))


def product(x: Tensor, w: Weights, name: str) -> Tensor:
    """Apply a linear layer without its `Epilogue`. x may already be in an 8-bit layer's format."""
    weight = w[f"{name}.weight"].to(x.device)
    if weight.dtype not in FORMATS:
        return F.linear(x, weight)

    if x.dtype == weight.dtype:
        dtype = working_dtype_of(w)
    else:
        dtype = x.dtype
        x = OutputQuantization.into(w, name).apply(x)
    return matrix_product(x, weight, dtype)


class Epilogue(NamedTuple):
    """What turns a linear layer's `product` into its output."""

    scale: Tensor | None
    bias: Tensor

    @classmethod
    def of(cls, w: Weights, name: str) -> "Epilogue":
        return cls(w.get(f"{name}.output_scale"), w[f"{name}.bias"])

    def apply(self, x: Tensor) -> Tensor:
        if self.scale is not None:
            x = x * self.scale
        return x + self.bias

    def chunk(self, count: int) -> list["Epilogue"]:
        """Split it for the parts of a fused projection."""
        scales = [None] * count if self.scale is None else self.scale.chunk(count)
        return list(map(Epilogue, scales, self.bias.chunk(count)))


def mlp(x: Tensor, w: Weights, name: str) -> Tensor:
    return linear(F.silu(linear(x, w, f"{name}.0")), w, f"{name}.2")


def norm(x: Tensor, w: Weights, name: str) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], EPSILON)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Return the result in float32. It is written out, since the ONNX exporter lacks the operator of a GPU."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight.float()


def timestep_embedding(values: Tensor) -> Tensor:
    """Return the cosines, then sines, in float32: 16 bits cannot hold the angles."""
    half = FREQUENCIES // 2
    rates = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32, device=values.device) / half)
    angles = values.float()[..., None] * rates
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each channel with its partner in the head's other half, in float32.

    The tables are [tokens, head size / 2], and may have a batch axis before those.
    """
    first, second = x.float().chunk(2, dim=-1)
    cos = cos.unsqueeze(-2)
    sin = sin.unsqueeze(-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None = None, *prefix: Tensor) -> Tensor:
    """Return the attended values, [batch, tokens, heads * head size].

    `key_bias` has a row for each sample, and is added to the logits of the last keys, as many as it has columns. HIDDEN
    there hides a key. A `prefix` is those last keys and their values, where they lie apart from the others. Several
    heads of queries may share one of keys.
    """
    if prefix:
        k, v = map(partial(torch.cat, dim=1), zip((k, v), prefix, strict=True))
    if k.shape[2] < q.shape[2]:
        sharers = q.shape[2] // k.shape[2]
        k, v = (heads.unsqueeze(3).expand(-1, -1, -1, sharers, -1).flatten(2, 3) for heads in (k, v))
    mask = None
    if key_bias is not None:
        mask = F.pad(key_bias, (k.shape[1] - key_bias.shape[1], 0))[:, None, None].to(q.dtype)
    mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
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


class Epilogues(NamedTuple):
    """For each of attention's inputs that is still a bare `product`."""

    query: Epilogue | None = None
    key: Epilogue | None = None
    value: Epilogue | None = None


NO_EPILOGUES = Epilogues()


NormedAttention = Callable[..., Tensor]
"""What `normed_attention` does, by any means."""


def normed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_norm: HeadNorm,
    key_norm: HeadNorm | None = None,
    quantization: OutputQuantization | None = None,
    epilogues: Epilogues = NO_EPILOGUES,
) -> Tensor:
    """The text's keys have no `key_norm`: they are normalised once for each prompt."""
    q, k, v = map(_finished, (q, k, v), epilogues)
    attended = attend(query_norm.apply(q), key_norm.apply(k) if key_norm else k, v)
    return quantization.apply(attended) if quantization else attended


def _finished(heads: Tensor, epilogue: Epilogue | None) -> Tensor:
    return epilogue.apply(heads.flatten(2)).view(heads.shape) if epilogue else heads
