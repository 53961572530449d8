"""8-bit linear layers, with scales, bias, GELU, the residual and the next layer's rounding in the epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hydit.backends.fused.outlet import Outlet, convert
from hydit.model.eight_bit import FORMATS
from hydit.model.layers import Weights

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Three stages of these tiles take 96 KB. That fits Ampere, and on Hopper lets one tile's epilogue overlap another's
# product, which beat every larger and every persistent tiling.
TILE, STAGES = 128, 3


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    inner = x * (0.7978845608 + 0.0356774081 * x * x)
    if INTERPRETED:
        tanh = 2 * tl.sigmoid(2 * inner) - 1
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [inner], tl.float32, True, 1)
    half = 0.5 * x
    return half + half * tanh


@triton.jit
def _matmul(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    output_scale: tl.tensor,
    residual: tl.tensor_descriptor,
    next_scale: tl.tensor,
    out: tl.tensor_descriptor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    UNIT: tl.constexpr,
    GELU: tl.constexpr,
    STEP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    SUM: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    row, column = tl.program_id(1) * TILE, tl.program_id(0) * TILE
    product = tl.zeros([TILE, TILE], SUM)
    for start in range(0, INPUTS, TILE):
        product = tl.dot(x.load([row, start]), weight.load([column, start]).T, product, out_dtype=SUM)
    columns = column + tl.arange(0, TILE)[None, :]
    valid = columns < OUTPUTS
    values = product.to(tl.float32) * UNIT
    if output_scale is not None:
        values *= tl.load(output_scale + columns, valid)
    values += tl.load(bias + columns, valid)
    if GELU:
        values = _gelu(values)
    if residual is not None:
        values += residual.load([row, column])
    out.store([row, column], convert(values, next_scale, columns, valid, STEP, out.dtype))


def _tiled(tensor: Tensor) -> TensorDescriptor:
    """Reads past the edge give zeros, and writes there are dropped."""
    return TensorDescriptor.from_tensor(tensor.flatten(0, -2), [TILE, TILE])


def project(
    x: Tensor, w: Weights, name: str, outlet: Outlet, gelu: bool = False, residual: Tensor | None = None
) -> Tensor:
    """`layers.linear`, for an x that is already in the layer's format."""
    weight = w[f"{name}.weight"]
    form = FORMATS[weight.dtype]
    out = torch.empty(*x.shape[:-1], len(weight), dtype=outlet.dtype, device=x.device)
    _matmul[triton.cdiv(len(weight), TILE), triton.cdiv(x[..., 0].numel(), TILE)](
        _tiled(x), _tiled(weight), w[f"{name}.bias"], w.get(f"{name}.output_scale"),
        None if residual is None else _tiled(residual), outlet.scale, _tiled(out),
        *weight.shape, form.input_step * form.weight_step, gelu, outlet.step, TILE, num_stages=STAGES,
    )  # fmt: skip
    return out
