"""Linear layers in INT8 that need no calibration.

Activations and weights are both turned by a Hadamard matrix, in groups of channels, which spreads any outlier over its
group. Each token and each output channel then gets a scale of its own. Those scales stay outside the product, whose
steps are the format's constants, as TensorRT needs.
"""

import torch
from torch import Tensor

from hydit.stages.eight_bit import INT8, matrix_product, quantize
from hydit.stages.layers import Weights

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


def project(x: Tensor, w: Weights, *layers: str) -> list[Tensor]:
    """Return the outputs of linear layers with no bias that all read `x`, which is rounded once for all of them."""
    if ROTATION not in w:
        return [matrix_product(x, w[f"{layer}.weight"], x.dtype) for layer in layers]
    turned = _turned(x, w[ROTATION])
    peaks = turned.abs().amax(dim=-1, keepdim=True).clamp(min=LEAST_PEAK)
    token_scale = peaks / (INT8.limit * INT8.input_step)
    rounded = quantize(turned / token_scale, INT8.input_step, INT8.dtype)
    products = (matrix_product(rounded, w[f"{layer}.weight"], x.dtype) for layer in layers)
    return [bare * token_scale * w[f"{layer}.output_scale"] for layer, bare in zip(layers, products, strict=True)]
