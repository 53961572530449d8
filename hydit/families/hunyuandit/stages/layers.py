"""HunyuanDiT's own layers: linear ones that may be in 8 bits, and attention with its layer norms.

A calibrated layer computes `quantize(x * input_scale) @ weight.T * output_scale + bias`. Either scale may be absent.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from hydit.stages.layers import Weights, linear, working_dtype_of
from hydit.stages.quantization import FORMATS, OutputQuantization, matmul

EPSILON = 1e-6


def input_format(w: Weights, name: str) -> OutputQuantization:
    """Return the form in which this linear layer reads its input."""
    dtype = w[f"{name}.weight"].dtype
    if dtype not in FORMATS:
        return OutputQuantization(dtype)
    return OutputQuantization(dtype, FORMATS[dtype].input_step, w.get(f"{name}.input_scale"))


def block_linear(x: Tensor, w: Weights, name: str) -> Tensor:
    """Apply one of a block's linear layers, in whatever precision it has."""
    if w[f"{name}.weight"].dtype not in FORMATS:
        return linear(x, w, name)
    return Epilogue.of(w, name).apply(bare_linear(x, w, name))


def bare_linear(x: Tensor, w: Weights, name: str) -> Tensor:
    """Apply a linear layer without its `Epilogue`. x may already be in an 8-bit layer's format."""
    weight = w[f"{name}.weight"].to(x.device)
    if weight.dtype not in FORMATS:
        return F.linear(x, weight)
    if x.dtype == weight.dtype:
        return matmul(x, weight, working_dtype_of(w))
    return matmul(input_format(w, name).apply(x), weight, x.dtype)


class Epilogue(NamedTuple):
    """What turns the result of `bare_linear` into the layer's output. Both are [outputs]."""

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


def norm(x: Tensor, w: Weights, name: str) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], EPSILON)


class HeadNorm(NamedTuple):
    """The layer norm, of [head_dim], and the RoPE, of [seq_len, head_dim / 2], of a query's or a key's heads."""

    weight: Tensor
    bias: Tensor
    cos: Tensor
    sin: Tensor

    @classmethod
    def of(cls, w: Weights, name: str, cos: Tensor, sin: Tensor) -> "HeadNorm":
        return cls(w[f"{name}.weight"], w[f"{name}.bias"], cos, sin)


class Epilogues(NamedTuple):
    """For each of attention's inputs that comes from `bare_linear`."""

    query: Epilogue | None = None
    key: Epilogue | None = None
    value: Epilogue | None = None


NormedAttention = Callable[..., Tensor]
"""`attend`, which also does its inputs' epilogues, their `HeadNorm`s, and its output's quantisation."""
