"""A stage as an ONNX graph of standard operators, with its weights as inputs."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydit.model.architecture import Architecture
from hydit.model.layers import Weights
from hydit.model.stages import FLOAT32_ACTIVATIONS, Outputs, Stage, activation_shapes

OPSET = 21  # Opset 23's Attention needs TensorRT 10.14, and does not build in float32.


@dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    name: str
    shape: tuple[int | str, ...]
    dtype: torch.dtype

    def at(self, batch: int, tokens: int) -> tuple[int, ...]:
        return tuple(batch if size == "batch" else tokens if size == "tokens" else int(size) for size in self.shape)

    def __str__(self) -> str:
        return f"{self.name} {str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Signature:
    """A stage with definite types and sizes: one engine's worth."""

    stage: Stage
    inputs: tuple[Port, ...]
    weights: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @classmethod
    def of(cls, stage: Stage, arch: Architecture, weights: Weights) -> "Signature":
        shapes = activation_shapes(arch)
        used = tuple(Port(name, tuple(t.shape), t.dtype) for name, t in sorted(stage.select(weights).items()))
        dtype = next(port.dtype for port in used if port.name.endswith(".bias"))

        def ports(names: tuple[str, ...]) -> tuple[Port, ...]:
            return tuple(Port(n, shapes[n], torch.float32 if n in FLOAT32_ACTIVATIONS else dtype) for n in names)

        return cls(stage, ports(stage.inputs), used, ports(stage.outputs))

    @property
    def dtype(self) -> torch.dtype:
        return self.outputs[0].dtype


class _Module(torch.nn.Module):
    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature = signature

    def forward(self, *tensors: Tensor) -> Outputs:
        count = len(self.signature.inputs)
        weights = {port.name: tensor for port, tensor in zip(self.signature.weights, tensors[count:], strict=True)}
        return self.signature.stage.function(weights, *tensors[:count])


def _attention(query: Any, key: Any, value: Any) -> Any:
    """The plain pattern that TensorRT fuses. Scaling comes first, so that the product stays in range."""
    from onnxscript import opset21 as op

    scale = op.CastLike(op.Constant(value_float=query.shape[-1] ** -0.5), query)
    logits = op.MatMul(op.Mul(query, scale), op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(logits, axis=-1), value)


def export(signature: Signature) -> bytes:
    ports = signature.inputs + signature.weights
    dims = {"batch": torch.export.Dim("batch"), "tokens": torch.export.Dim("tokens")}
    dynamic = tuple({axis: dims[n] for axis, n in enumerate(port.shape) if isinstance(n, str)} for port in ports)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists every optional package that is absent.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Module(signature).eval(),
            tuple(torch.empty(port.at(3, 20), dtype=port.dtype) for port in ports),
            input_names=[port.name for port in ports],
            output_names=[port.name for port in signature.outputs],
            dynamic_shapes=(dynamic,),
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.scaled_dot_product_attention.default: _attention},
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    return model.SerializeToString()
