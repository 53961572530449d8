"""The last thing that each kernel does: put its result in the form that the next linear layer reads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydit.model.eight_bit import OutputQuantization


@triton.jit
def convert(
    values: tl.tensor, scale: tl.tensor, columns: tl.tensor, valid: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """float32 `values`, whose last axis is `columns` of a row, as DTYPE."""
    if scale is not None:
        values *= tl.load(scale + columns, valid).to(tl.float32)
    values *= 1 / STEP
    if tl.int8 == DTYPE:
        values = tl.floor(tl.clamp(values, -127, 127) + 0.5)
    return values.to(DTYPE)  # The conversion to FP8 saturates by itself.


@triton.jit
def _convert_rows(
    x: tl.tensor, scale: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    valid = columns < WIDTH
    values = tl.load(x + at, valid).to(tl.float32)
    tl.store(out + at, convert(values, scale, columns, valid, STEP, out.dtype.element_ty), valid)


def quantize_output(x: Tensor, quantization: OutputQuantization) -> Tensor:
    """For a result that another library computed."""
    if x.dtype == quantization.dtype:
        return x
    out = torch.empty(x.shape, dtype=quantization.dtype, device=x.device)
    width = x.shape[-1]
    block = 2048
    grid = (x.numel() // width, triton.cdiv(width, block))
    _convert_rows[grid](x.contiguous(), quantization.scale, out, width, block, quantization.step)
    return out
