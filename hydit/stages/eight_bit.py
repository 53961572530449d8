"""8-bit linear layers, with a calibration or with a rotation.

Such a layer computes `round(x * input_scale) @ weight.T * output_scale + bias`, where either scale may be absent.
The steps of both roundings are constants of the format, because only constant scales give 8-bit kernels in an
engine. Whatever depends on a checkpoint is in its tensors, so engines stay free of weights.

Rotated INT8 needs no calibration. Activations and weights are both turned by a Hadamard matrix, in groups of channels,
which spreads any outlier over its group. Each token and each output channel then gets a scale, outside the product.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class EightBitFormat:
    name: str
    dtype: torch.dtype
    limit: int
    """The largest stored number."""
    input_step: float
    """What a stored 1 stands for in an activation."""
    weight_step: float

    def encode(self, values: Tensor, step: float) -> Tensor:
        scaled = (values.float() / step).clamp_(-self.limit, self.limit)
        if not self.dtype.is_floating_point:
            scaled.round_()
        return scaled.to(self.dtype)


FP8 = EightBitFormat("fp8", torch.float8_e4m3fn, 448, input_step=1.0, weight_step=2**-6)
INT8 = EightBitFormat("int8", torch.int8, 127, input_step=2**-5, weight_step=2**-10)
FORMATS = {FP8.dtype: FP8, INT8.dtype: INT8}
BY_NAME = {FP8.name: FP8, INT8.name: INT8}


class OutputQuantization(NamedTuple):
    """The form in which a kernel leaves its result, for the next linear layer to read."""

    dtype: torch.dtype
    step: float = 1.0
    scale: Tensor | None = None

    @classmethod
    def into(cls, w: Mapping[str, Tensor], layer: str) -> "OutputQuantization":
        dtype = w[f"{layer}.weight"].dtype
        if dtype not in FORMATS:
            return cls(dtype)
        return cls(dtype, FORMATS[dtype].input_step, w.get(f"{layer}.input_scale"))

    def apply(self, x: Tensor) -> Tensor:
        if self.dtype not in FORMATS:
            return x
        if self.scale is not None:
            x = x * self.scale
        return quantize(x, self.step, self.dtype)


# These two are operators of their own so that the ONNX export can replace them with Q and DQ nodes.
@torch.library.custom_op("hydit::quantize", mutates_args=())
def quantize(x: Tensor, step: float, dtype: torch.dtype) -> Tensor:
    return FORMATS[dtype].encode(x, step)


@torch.library.custom_op("hydit::dequantize", mutates_args=())
def dequantize(x: Tensor, step: float, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True).mul_(step)


for _operator in (quantize, dequantize):
    _operator.register_fake(lambda x, step, dtype: torch.empty_like(x, dtype=dtype))


def matrix_product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x @ weight.T` in `dtype`, for operands of one type, in the form for which TensorRT-RTX is fast.

    `x` goes in as a matrix. For a batch of one, each call would otherwise transpose the weight, and in INT8 then take
    five times as long. Only `linear` is exported with the casts that ask for sums in float32. INT8 and bf16 have wide
    sums anyway, and with the casts, two layers that read one input would have their weights joined at each call.
    """
    rows = x.flatten(0, -2)
    has_wide_sums = weight.dtype in (INT8.dtype, torch.bfloat16)
    if form := FORMATS.get(weight.dtype):
        rows = dequantize(rows, form.input_step, dtype)
        weight = dequantize(weight, form.weight_step, dtype)
    return (rows @ weight.T if has_wide_sums else F.linear(rows, weight)).unflatten(0, x.shape[:-1])


GROUP = 128
ROTATION = "rotation.weight"
"""The name of the Hadamard matrix among a block's weights. A block without it is not in 8 bits."""
LEAST_PEAK = 1e-20  # It keeps a row of zeros from being divided by zero.


def hadamard() -> Tensor:
    """Return Sylvester's matrix of ones and minus ones. The weights take the factor that would normalise it."""
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def _turned(x: Tensor, rotation: Tensor) -> Tensor:
    return (x.unflatten(-1, (-1, GROUP)) @ rotation).flatten(-2)


def convert_weight(weight: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    """Return a layer's INT8 weight, and the scale of each of its output channels in the type that it had."""
    turned = _turned(weight.float(), rotation / GROUP)
    peaks = turned.abs().amax(dim=1).clamp(min=LEAST_PEAK)
    scale = (peaks / (INT8.limit * INT8.weight_step)).to(weight.dtype)
    return INT8.encode(turned.div_(scale[:, None]), INT8.weight_step), scale


def project(x: Tensor, w: Mapping[str, Tensor], *layers: str) -> list[Tensor]:
    """Return the outputs of linear layers with no bias that all read `x`, which is rounded once for all of them."""
    if ROTATION not in w:
        return [matrix_product(x, w[f"{layer}.weight"], x.dtype) for layer in layers]
    turned = _turned(x, w[ROTATION])
    peaks = turned.abs().amax(dim=-1, keepdim=True).clamp(min=LEAST_PEAK)
    token_scale = peaks / (INT8.limit * INT8.input_step)
    rounded = quantize(turned / token_scale, INT8.input_step, INT8.dtype)
    products = (matrix_product(rounded, w[f"{layer}.weight"], x.dtype) for layer in layers)
    return [bare * token_scale * w[f"{layer}.output_scale"] for layer, bare in zip(layers, products, strict=True)]
