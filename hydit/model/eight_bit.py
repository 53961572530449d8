"""8-bit linear layers.

Such a layer computes `round(x * input_scale) @ weight.T * output_scale + bias`, where either scale may be absent.
The steps of both roundings are constants of the format, because only constant scales give 8-bit kernels in an
engine. Whatever depends on a checkpoint is in its tensors, so engines stay free of weights.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    limit: int
    """The largest stored number."""
    input_step: float
    """What a stored 1 stands for in an activation."""
    weight_step: float

    def encode(self, values: Tensor, step: float) -> Tensor:
        scaled = (values.float() / step).clamp_(-self.limit, self.limit)
        return (scaled if self.dtype.is_floating_point else scaled.round_()).to(self.dtype)


FP8 = Format("fp8", torch.float8_e4m3fn, 448, input_step=1.0, weight_step=2**-6)
INT8 = Format("int8", torch.int8, 127, input_step=2**-5, weight_step=2**-10)
FORMATS = {FP8.dtype: FP8, INT8.dtype: INT8}
BY_NAME = {FP8.name: FP8, INT8.name: INT8}


# These two are operators of their own so that the ONNX export can replace them with Q and DQ nodes.
@torch.library.custom_op("hydit::encode", mutates_args=())
def encode(x: Tensor, step: float, dtype: torch.dtype) -> Tensor:
    return FORMATS[dtype].encode(x, step)


@torch.library.custom_op("hydit::decode", mutates_args=())
def decode(x: Tensor, step: float, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True).mul_(step)


for _operator in (encode, decode):
    _operator.register_fake(lambda x, step, dtype: torch.empty_like(x, dtype=dtype))
