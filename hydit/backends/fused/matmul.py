"""8-bit linear layers, whose epilogue has the scales, bias, GELU, residual and the next layer's rounding."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hydit.backends.fused.norms import convert
from hydit.host.gpu import HOPPER
from hydit.stages.eight_bit import FORMATS, OutputQuantization
from hydit.stages.layers import Weights

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LARGE_WEIGHT = 2**24  # Bytes. A larger one does not stay in the cache, so tiles that run together share its columns.


def _tiling(rows: int, columns: int, depth: int, num_warps: int, num_stages: int) -> triton.Config:
    return triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps, num_stages)


# It takes 96 KB, so that one tile's epilogue overlaps another's product, which beat every larger and persistent tiling.
HOPPER_TILING = _tiling(128, 128, 128, num_warps=4, num_stages=3)
HOPPER_BAND = 33  # Tiles. That is all the rows of a usual picture.
OTHER_TILINGS = (
    _tiling(128, 128, 128, num_warps=8, num_stages=3),
    _tiling(128, 128, 64, num_warps=4, num_stages=3),
    _tiling(128, 256, 64, num_warps=8, num_stages=4),
)
"""Each fits in the 99 KB of a GeForce card, where the fastest is found by timing. All give the same bits."""
OTHER_BAND = 8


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
def _operand(
    matrix: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Return one tile, with zeros past the last column. Rows past the last hold anything."""
    if TMA:
        tile = matrix.load([row, start])
    else:
        rows = tl.minimum(row + tl.arange(0, ROWS)[:, None], height - 1)
        columns = start + tl.arange(0, DEPTH)[None, :]
        pointers = matrix + rows.to(tl.int64) * WIDTH + columns
        tile = tl.load(pointers) if WIDTH % DEPTH == 0 else tl.load(pointers, columns < WIDTH, 0.0)
    return tile


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output_scale: tl.tensor,
    token_scale: tl.tensor,
    residual: tl.tensor,
    next_scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SUM: tl.constexpr,
    UNIT: tl.constexpr,
    GELU: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
    BAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Programs go down a band of rows, which is BAND tiles high, and then across it."""
    band_tiles = BAND * tl.cdiv(OUTPUTS, COLUMNS)
    top = tl.program_id(0) // band_tiles * BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, BAND)
    row = (top + tl.program_id(0) % band_tiles % height) * ROWS
    column = tl.program_id(0) % band_tiles // height * COLUMNS
    product = tl.zeros([ROWS, COLUMNS], SUM)
    for start in range(0, INPUTS, DEPTH):
        left = _operand(x, row, start, rows, INPUTS, ROWS, DEPTH, TMA)
        right = _operand(weight, column, start, OUTPUTS, INPUTS, COLUMNS, DEPTH, TMA)
        product = tl.dot(left, right.T, product, out_dtype=SUM)
    tokens = row + tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, COLUMNS)[None, :]
    valid = columns < OUTPUTS
    at = tokens.to(tl.int64) * OUTPUTS + columns
    inside = (tokens < rows) & valid
    values = product.to(tl.float32) * UNIT
    if output_scale is not None:
        values *= tl.load(output_scale + columns, valid)
    if token_scale is not None:
        values *= tl.load(token_scale + tokens, tokens < rows)
    if bias is not None:
        values += tl.load(bias + columns, valid)
    if GELU:
        values = _gelu(values)
    if residual is not None:
        values += residual.load([row, column]) if TMA else tl.load(residual + at, inside)
    if TMA:
        out.store([row, column], convert(values, next_scale, columns, valid, STEP, out.dtype))
    else:
        tl.store(out + at, convert(values, next_scale, columns, valid, STEP, out.dtype.element_ty), inside)


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER


def tilings(device: torch.device, has_residual: bool) -> tuple[triton.Config, ...]:
    """Beside a tile of the residual, all but the first of the others would spill."""
    if is_hopper(device):
        return (HOPPER_TILING,)
    return OTHER_TILINGS if device.type == "cuda" and not has_residual else OTHER_TILINGS[:1]


@cache
def _tuned_matmul(choices: tuple[triton.Config, ...]) -> Any:
    """Triton times the first product of each kind, and keeps the winner beside its compiled kernels."""
    return triton.autotune(list(choices), key=[], cache_results=True)(_matmul)


def project(
    x: Tensor,
    w: Weights,
    name: str,
    quantization: OutputQuantization,
    gelu: bool = False,
    residual: Tensor | None = None,
    token_scale: Tensor | None = None,
) -> Tensor:
    """Do what `layers.linear` does, for an x that is already in the layer's format.

    The product is multiplied by each token's `token_scale`.
    """
    weight = w[f"{name}.weight"]
    tma = is_hopper(x.device)
    rows = x[..., 0].numel()
    form = FORMATS[weight.dtype]
    out = torch.empty(*x.shape[:-1], len(weight), dtype=quantization.dtype, device=x.device)

    def tiled(tensor: Tensor | None) -> Tensor | TensorDescriptor | None:
        if not tma or tensor is None:
            return tensor
        return TensorDescriptor.from_tensor(tensor.flatten(0, -2), [HOPPER_TILING.kwargs["ROWS"]] * 2)

    def grid(tiling: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(rows, tiling["ROWS"]) * triton.cdiv(len(weight), tiling["COLUMNS"]),)

    hopper_band = HOPPER_BAND if weight.nbytes > LARGE_WEIGHT else 1
    _tuned_matmul(tilings(x.device, residual is not None))[grid](
        tiled(x),
        tiled(weight),
        w.get(f"{name}.bias"),
        w.get(f"{name}.output_scale"),
        token_scale,
        tiled(residual),
        quantization.scale,
        tiled(out),
        rows,
        OUTPUTS=weight.shape[0],
        INPUTS=weight.shape[1],
        SUM=tl.float32 if form.dtype.is_floating_point else tl.int32,
        UNIT=form.input_step * form.weight_step,
        GELU=gelu,
        STEP=quantization.step,
        TMA=tma,
        BAND=hopper_band if tma else OTHER_BAND,
    )
    return out
