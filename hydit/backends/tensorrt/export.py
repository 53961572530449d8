"""A stage as an ONNX graph of standard operators, with its weights as inputs."""

import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydit.backends.tensorrt.signature import Signature
from hydit.model.stages import Outputs

OPSET = 21  # Opset 23's Attention needs TensorRT 10.14, and does not build in float32.


class _Module(torch.nn.Module):
    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature = signature

    def forward(self, *tensors: Tensor) -> Outputs:
        count = len(self.signature.inputs)
        weights = {port.name: tensor for port, tensor in zip(self.signature.weights, tensors[count:], strict=True)}
        return self.signature.stage.function(weights, *tensors[:count])


def _attention(query: Any, key: Any, value: Any) -> Any:
    """The plain pattern that TensorRT fuses into one kernel.

    Scaling comes first, so that products stay in range. The casts around the softmax make the kernel keep its logits
    in float32; without them, large logits round so coarsely that a block is 5% wrong.
    """
    from onnx import TensorProto
    from onnxscript import opset21 as op

    scale = op.CastLike(op.Constant(value_float=query.shape[-1] ** -0.5), query)
    logits = op.MatMul(op.Mul(query, scale), op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.CastLike(op.Softmax(op.Cast(logits, to=TensorProto.FLOAT), axis=-1), value), value)


def _constant(value: float, onnx_type: int) -> Any:
    from onnxscript import ir
    from onnxscript import opset21 as op

    return op.Constant(value=ir.tensor(np.array(value, ir.DataType(onnx_type).numpy())))


def _quantize(x: Any, step: float, dtype: int) -> Any:
    from onnxscript import opset21 as op

    return op.QuantizeLinear(x, _constant(step, x.dtype), _constant(0, dtype))


def _dequantize(x: Any, step: float, dtype: int) -> Any:
    from onnxscript import opset21 as op

    return op.DequantizeLinear(x, _constant(step, dtype), _constant(0, x.dtype))


def export(signature: Signature) -> bytes:
    ports = signature.inputs + signature.weights
    example = {"batch": 3, "tokens": 20}
    dims = {name: torch.export.Dim(name) for name in example}
    dynamic = tuple({axis: dims[n] for axis, n in enumerate(port.shape) if isinstance(n, str)} for port in ports)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists every optional package that is absent.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Module(signature).eval(),
            tuple(torch.empty(port.at(example), dtype=port.dtype) for port in ports),
            input_names=[port.name for port in ports],
            output_names=[port.name for port in signature.outputs],
            dynamic_shapes=(dynamic,),
            opset_version=OPSET,
            custom_translation_table={
                torch.ops.aten.scaled_dot_product_attention.default: _attention,
                torch.ops.hydit.encode.default: _quantize,
                torch.ops.hydit.decode.default: _dequantize,
            },
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    return model.SerializeToString()
