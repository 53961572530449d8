"""8-bit linear layers, whose epilogue has the scales, bias, GELU, residual and the next layer's quantisation."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hydit.host.devices import is_hopper
from hydit.stages.quantization import FORMATS, INT8, OutputQuantization

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LARGE_WEIGHT = 2**24  # Bytes. A larger one does not stay in the cache, so tiles that run together share its columns.


def _tiling(block_m: int, block_n: int, block_k: int, num_warps: int, num_stages: int) -> triton.Config:
    return triton.Config({"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}, num_warps, num_stages)


HOPPER_TILE = 128
# It takes 96 KB, so that one tile's epilogue overlaps another's matmul, which beat every larger and persistent tiling.
HOPPER_TILING = _tiling(HOPPER_TILE, HOPPER_TILE, HOPPER_TILE, num_warps=4, num_stages=3)
HOPPER_GROUP_M = 33  # Tiles. That is all the tokens of a usual image.
OTHER_TILINGS = (
    _tiling(128, 128, 128, num_warps=8, num_stages=3),
    _tiling(128, 128, 64, num_warps=4, num_stages=3),
    _tiling(128, 256, 64, num_warps=8, num_stages=4),
)
"""Each fits in the 99 KB of a GeForce card, where the fastest is found by timing. All give the same bits."""
OTHER_GROUP_M = 8


@triton.jit
def convert(
    values: tl.tensor, scale: tl.tensor, columns: tl.tensor, mask: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """float32 `values`, whose last axis is `columns` of a token, as DTYPE."""
    if scale is not None:
        values *= tl.load(scale + columns, mask).to(tl.float32)
    values *= 1 / STEP
    if tl.int8 == DTYPE:
        values = tl.floor(tl.clamp(values, -127, 127) + 0.5)
    return values.to(DTYPE)  # The conversion to FP8 saturates by itself.


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        tanh = 2 * tl.sigmoid(2 * x) - 1
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return tanh


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    half = 0.5 * x
    return half + half * _tanh(x * (0.7978845608 + 0.0356774081 * x * x))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    half = 0.5 * x
    return half + half * _tanh(half)


@triton.jit
def _operand(
    matrix: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    height: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Return one tile, with zeros past the last column. Rows past the last hold anything."""
    if TMA:
        tile = matrix.load([row, start])
    else:
        rows = tl.minimum(row + tl.arange(0, BLOCK_M)[:, None], height - 1)
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        pointers = matrix + rows.to(tl.int64) * K + columns
        tile = tl.load(pointers) if K % BLOCK_K == 0 else tl.load(pointers, columns < K, 0.0)
    return tile


@triton.jit
def _corner(
    M: tl.tensor, N: tl.constexpr, GROUP_M: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's first row and column. Programs go down a band of GROUP_M tiles, and then across it."""
    band_tiles = GROUP_M * tl.cdiv(N, BLOCK_N)
    top = tl.program_id(0) // band_tiles * GROUP_M
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, GROUP_M)
    row = (top + tl.program_id(0) % band_tiles % height) * BLOCK_M
    return row, tl.program_id(0) % band_tiles // height * BLOCK_N


@triton.jit(do_not_specialize=["M"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    channel_scale: tl.tensor,
    token_scale: tl.tensor,
    residual: tl.tensor,
    next_scale: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    UNIT: tl.constexpr,
    GELU: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
    GROUP_M: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column = _corner(M, N, GROUP_M, BLOCK_M, BLOCK_N)
    accumulator = tl.zeros([BLOCK_M, BLOCK_N], ACC_DTYPE)
    for start in range(0, K, BLOCK_K):
        left = _operand(x, row, start, M, K, BLOCK_M, BLOCK_K, TMA)
        right = _operand(weight, column, start, N, K, BLOCK_N, BLOCK_K, TMA)
        accumulator = tl.dot(left, right.T, accumulator, out_dtype=ACC_DTYPE)
    tokens = row + tl.arange(0, BLOCK_M)[:, None]
    columns = column + tl.arange(0, BLOCK_N)[None, :]
    mask = columns < N
    offsets = tokens.to(tl.int64) * N + columns
    inside = (tokens < M) & mask
    values = accumulator.to(tl.float32) * UNIT
    if channel_scale is not None:
        values *= tl.load(channel_scale + columns, mask)
    if token_scale is not None:
        values *= tl.load(token_scale + tokens, tokens < M)
    if bias is not None:
        values += tl.load(bias + columns, mask)
    if GELU:
        values = gelu(values)
    if residual is not None:
        values += residual.load([row, column]) if TMA else tl.load(residual + offsets, inside)
    if TMA:
        out.store([row, column], convert(values, next_scale, columns, mask, STEP, out.dtype))
    else:
        tl.store(out + offsets, convert(values, next_scale, columns, mask, STEP, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["M"])
def _swiglu_matmul(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    token_scale: tl.tensor,
    gate_scale: tl.tensor,
    up_scale: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    UNIT: tl.constexpr,
    TMA: tl.constexpr,
    GROUP_M: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each weight has half of a tile's columns. The tile is transposed, so that Hopper's instructions stay as wide."""
    HALF: tl.constexpr = BLOCK_N // 2
    row, column = _corner(M, N, GROUP_M, BLOCK_M, HALF)
    gates = tl.zeros([HALF, BLOCK_M], tl.int32)
    ups = tl.zeros([HALF, BLOCK_M], tl.int32)
    for start in range(0, K, BLOCK_K):
        inputs = _operand(x, row, start, M, K, BLOCK_M, BLOCK_K, TMA).T
        gate_tile = _operand(gate, column, start, N, K, HALF, BLOCK_K, TMA)
        up_tile = _operand(up, column, start, N, K, HALF, BLOCK_K, TMA)
        gates = tl.dot(gate_tile, inputs, gates, out_dtype=tl.int32)
        ups = tl.dot(up_tile, inputs, ups, out_dtype=tl.int32)
    tokens = row + tl.arange(0, BLOCK_M)[None, :]
    columns = column + tl.arange(0, HALF)[:, None]
    scale = tl.load(token_scale + tokens, tokens < M) * UNIT
    gated = gates.to(tl.float32) * scale * tl.load(gate_scale + columns, columns < N)
    values = ups.to(tl.float32) * scale * tl.load(up_scale + columns, columns < N) * silu(gated)
    if TMA:
        out.store([row, column], values.to(out.dtype).T)
    else:
        tl.store(out + tokens.to(tl.int64) * N + columns, values, (tokens < M) & (columns < N))


def tilings(device: torch.device, has_residual: bool) -> tuple[triton.Config, ...]:
    """Beside a tile of the residual, all but the first of the others would spill."""
    if is_hopper(device):
        return (HOPPER_TILING,)
    return OTHER_TILINGS if device.type == "cuda" and not has_residual else OTHER_TILINGS[:1]


@cache
def _tuned(kernel: Any, choices: tuple[triton.Config, ...]) -> Any:
    """Triton times the first matmul of each kind, and keeps the winner beside its compiled kernels."""
    return triton.autotune(list(choices), key=[], cache_results=True)(kernel)


def _tiled(tensor: Tensor | None, rows: int = HOPPER_TILE, columns: int = HOPPER_TILE) -> Any:
    """Return it as a kernel takes it: on Hopper as a descriptor for the copy engine, and elsewhere as it is."""
    if tensor is None or not is_hopper(tensor.device):
        return tensor
    return TensorDescriptor.from_tensor(tensor.flatten(0, -2), [rows, columns])


def _group_m(device: torch.device, weight_bytes: int) -> int:
    if not is_hopper(device):
        return OTHER_GROUP_M
    return HOPPER_GROUP_M if weight_bytes > LARGE_WEIGHT else 1


def quantized_matmul(
    x: Tensor,
    weight: Tensor,
    output: OutputQuantization,
    *,
    token_scale: Tensor | None = None,
    channel_scale: Tensor | None = None,
    bias: Tensor | None = None,
    with_gelu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Return `gelu(x @ weight.T * token_scale * channel_scale + bias) + residual`, in the form of `output`.

    x is [..., K] and `weight` is [N, K], in one 8-bit format.
    """
    tokens = x.numel() // x.shape[-1]
    form = FORMATS[weight.dtype]
    out = torch.empty(*x.shape[:-1], len(weight), dtype=output.dtype, device=x.device)

    def grid(tiling: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(tokens, tiling["BLOCK_M"]) * triton.cdiv(len(weight), tiling["BLOCK_N"]),)

    _tuned(_matmul, tilings(x.device, residual is not None))[grid](
        x=_tiled(x),
        weight=_tiled(weight),
        bias=bias,
        channel_scale=channel_scale,
        token_scale=token_scale,
        residual=_tiled(residual),
        next_scale=output.scale,
        out=_tiled(out),
        M=tokens,
        N=weight.shape[0],
        K=weight.shape[1],
        ACC_DTYPE=tl.float32 if form.dtype.is_floating_point else tl.int32,
        UNIT=form.input_step * form.weight_step,
        GELU=with_gelu,
        STEP=output.step,
        TMA=is_hopper(x.device),
        GROUP_M=_group_m(x.device, weight.nbytes),
    )
    return out


def swiglu_matmul(
    x: Tensor, token_scale: Tensor, gate: Tensor, gate_scale: Tensor, up: Tensor, up_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return `silu(x @ gate.T) * (x @ up.T)` for operands in INT8. Neither product reaches memory."""
    tokens = x.numel() // x.shape[-1]
    out = torch.empty(*x.shape[:-1], len(up), dtype=dtype, device=x.device)

    def grid(tiling: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(tokens, tiling["BLOCK_M"]) * triton.cdiv(len(up), tiling["BLOCK_N"] // 2),)

    _tuned(_swiglu_matmul, tilings(x.device, has_residual=False))[grid](
        x=_tiled(x),
        gate=_tiled(gate, rows=HOPPER_TILE // 2),
        up=_tiled(up, rows=HOPPER_TILE // 2),
        token_scale=token_scale,
        gate_scale=gate_scale,
        up_scale=up_scale,
        out=_tiled(out, columns=HOPPER_TILE // 2),
        M=tokens,
        N=up.shape[0],
        K=up.shape[1],
        UNIT=INT8.input_step * INT8.weight_step,
        TMA=is_hopper(x.device),
        GROUP_M=_group_m(x.device, gate.nbytes + up.nbytes),
        maxnreg=None if is_hopper(x.device) else 255,  # For 12.0, ptxas would otherwise stop at 128, and spill.
    )
    return out
