"""The ONNX for operators whose usual translation TensorRT would sum in 16 bits, or would not know.

TensorRT reads casts to float32 around a matmul as a request: it keeps the 16-bit operands, and sums in float32. The
result has to be cast back before anything is added to it, or the operands are widened too, at half the speed.
"""

from typing import Any

import numpy as np
from onnx import TensorProto
from onnxscript import ir
from onnxscript import opset21 as op

Value = Any
"""A tensor of the graph that is being traced."""

FEW_KEYS = 512  # The text has 333.
LARGEST_SUM = 2**15  # Half of fp16's range.


def _float32(x: Value) -> Value:
    return op.Cast(x, to=TensorProto.FLOAT)


def _constant(value: float, onnx_type: int) -> Value:
    array = np.array(value, ir.DataType(onnx_type).numpy())
    return op.Constant(value=ir.tensor(array))


def _matmul_summed_in_float32(left: Value, right: Value) -> Value:
    return op.CastLike(op.MatMul(_float32(left), _float32(right)), left)


def linear(x: Value, weight: Value, bias: Value = None) -> Value:
    y = _matmul_summed_in_float32(x, op.Transpose(weight, perm=[1, 0]))
    return y if bias is None else op.Add(y, bias)


def float32_linear(x: Value, weight: Value, bias: Value) -> Value:
    """Multiply in float32, which suits matmuls too small to cost time.

    Unlike `linear`, it sums in float32 on TensorRT-RTX 1.5 too.
    """
    y = op.MatMul(_float32(x), _float32(op.Transpose(weight, perm=[1, 0])))
    return op.CastLike(op.Add(y, _float32(bias)), x)


def attention(query: Value, key: Value, value: Value) -> Value:
    """Return the pattern that TensorRT fuses into one kernel.

    Tensors are [batch, heads, tokens, head size].

    Scaling comes first, so that the logits stay in range. The cast before the softmax makes the kernel keep them in
    float32; without it, large logits round so coarsely that a block is 5% wrong.

    The kernel sums the weighted values before it divides by the weights' sum. In fp16, even attention over 4096 values
    of mean 16 would overflow.
    """
    scale = op.CastLike(op.Constant(value_float=query.shape[-1] ** -0.5), query)
    query = op.Mul(query, scale)
    keys = key.shape[2]
    key = op.Transpose(key, perm=[0, 1, 3, 2])
    if isinstance(keys, int) and keys <= FEW_KEYS:
        # The text and the IP-Adapter share their queries, and a shared cast would keep both from being fused.
        logits = op.MatMul(query, key)
        return _mix_normalized_values(_softmax(logits), value, keys)
    logits = _matmul_summed_in_float32(query, key)
    return _matmul_summed_in_float32(_softmax(logits), value)


def _softmax(logits: Value) -> Value:
    return op.CastLike(op.Softmax(_float32(logits), axis=-1), logits)


def _mix_normalized_values(probabilities: Value, value: Value, keys: int) -> Value:
    """Centre each channel, and shrink it until no sum can overflow. For few keys this is the cheaper cure.

    The scale has to depend on the values: TensorRT cancels a constant one against its inverse.
    """
    key_axis = op.Constant(value_ints=[2])
    mean = op.CastLike(op.ReduceMean(_float32(value), key_axis), value)
    centred = op.Sub(_float32(value), _float32(mean))
    peak = op.ReduceMax(op.Abs(centred), key_axis)
    excess = op.Mul(peak, op.Constant(value_float=keys / LARGEST_SUM))
    scale = op.CastLike(op.Max(excess, op.Constant(value_float=1.0)), value)
    normalized = op.CastLike(op.Div(centred, _float32(scale)), value)
    mixed = op.MatMul(probabilities, normalized)
    return op.Add(op.Mul(mixed, scale), mean)


def quantize(x: Value, step: float, dtype: int) -> Value:
    return op.QuantizeLinear(x, _constant(step, x.dtype), _constant(0, dtype))


def dequantize(x: Value, step: float, dtype: int) -> Value:
    return op.DequantizeLinear(x, _constant(step, dtype), _constant(0, x.dtype))
