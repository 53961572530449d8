"""A stage as an ONNX graph of standard operators, with its weights as inputs.

A `GraphSource` is what a graph is exported from, in plain values that name it and that another process can read.
"""

import json
import logging
import warnings
from dataclasses import asdict, dataclass
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from hydit.backends.tensorrt.signature import Signature, decoder_signature, meta_vae
from hydit.backends.tensorrt.store import digest, graph_code
from hydit.components.vae import DECODE, SCALE, VaeDecoder, decoder_input_ports
from hydit.request.sizes import Size
from hydit.stages.stage import DIMENSIONS, Outputs, Port, Stage

OPSET = 21  # Opset 23's Attention needs TensorRT 10.14, and does not build in float32.


class _Module(torch.nn.Module):
    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature = signature

    def forward(self, *tensors: Tensor) -> Outputs:
        count = len(self.signature.inputs)
        weights = {port.name: tensor for port, tensor in zip(self.signature.weights, tensors[count:], strict=True)}
        return self.signature.stage(weights, *tensors[:count])


def _translation_table(stage: Stage, float32_matmuls: bool) -> dict[Any, Any]:
    from hydit.backends.tensorrt import translations

    table: dict[Any, Any] = {
        torch.ops.aten.scaled_dot_product_attention.default: translations.attention,
        torch.ops.hydit.quantize.default: translations.quantize,
        torch.ops.hydit.dequantize.default: translations.dequantize,
    }
    if stage.is_light and float32_matmuls:
        table[torch.ops.aten.linear.default] = translations.float32_linear
    elif stage.name != DECODE:  # Its queries, keys and values would share a cast, and become float32 matmuls.
        table[torch.ops.aten.linear.default] = translations.linear
    return table


def export(signature: Signature, float32_matmuls: bool = True) -> bytes:
    """`float32_matmuls` is false for Turing, where TensorRT-RTX has none."""
    ports = signature.inputs + signature.weights
    example = dict(zip(DIMENSIONS, (3, 20), strict=True))
    dims = {name: torch.export.Dim(name) for name in DIMENSIONS}
    dynamic_axes = []
    for port in ports:
        dynamic_axes.append({axis: dims[size] for axis, size in enumerate(port.shape) if isinstance(size, str)})
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists every optional package that is absent.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Module(signature).eval(),
            tuple(torch.empty(port.at(example), dtype=port.dtype) for port in ports),
            input_names=[port.name for port in ports],
            output_names=[port.name for port in signature.outputs],
            dynamic_shapes=(tuple(dynamic_axes),),
            opset_version=OPSET,
            custom_translation_table=_translation_table(signature.stage, float32_matmuls),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    return model.SerializeToString()


PlainPorts = list[list[Any]]
"""The name, shape and type of each."""

_DECODER = f"{VaeDecoder.__module__}:VaeDecoder"


def _plain(ports: tuple[Port, ...]) -> PlainPorts:
    return [[port.name, list(port.shape), str(port.dtype).removeprefix("torch.")] for port in ports]


def _ports(plain: PlainPorts) -> tuple[Port, ...]:
    return tuple(Port(name, tuple(shape), getattr(torch, dtype)) for name, shape, dtype in plain)


@dataclass(frozen=True)
class GraphSource:
    stage: str
    function: str
    """The stage's, as "module:name"."""
    is_light: bool
    inputs: PlainPorts
    weights: PlainPorts
    """Like `outputs`, empty for a decoder: they follow from `source`, but only once diffusers is imported."""
    outputs: PlainPorts
    source: str
    float32_matmuls: bool

    @classmethod
    def of(cls, signature: Signature, float32_matmuls: bool) -> "GraphSource":
        stage = signature.stage
        inputs = _plain(signature.inputs)
        if stage.name == DECODE:
            return cls(DECODE, _DECODER, False, inputs, [], [], signature.source, float32_matmuls)
        function = f"{stage.function.__module__}:{stage.function.__qualname__}"
        ports = (inputs, _plain(signature.weights), _plain(signature.outputs))
        return cls(stage.name, function, stage.is_light, *ports, signature.source, float32_matmuls)

    @classmethod
    def of_decoder(cls, source: str, size: Size, dtype: torch.dtype, float32_matmuls: bool) -> "GraphSource":
        inputs = decoder_input_ports(json.loads(source)["config"], size, dtype)
        return cls(DECODE, _DECODER, False, _plain(inputs), [], [], source, float32_matmuls)

    @property
    def name(self) -> str:
        code = graph_code(self.function.partition(":")[0])
        return f"{self.stage}-{digest(json.dumps([code, asdict(self)]))[:12]}"

    def export(self) -> bytes:
        return export(self.signature(), self.float32_matmuls)

    def signature(self) -> Signature:
        inputs = _ports(self.inputs)
        if self.stage != DECODE:
            stage = Stage(self.stage, resolve_name(self.function), inputs, (), is_light=self.is_light)
            return Signature(stage, inputs, _ports(self.weights), _ports(self.outputs))
        (latents,) = inputs
        assert latents.dtype
        height, width = latents.at({})[2:]
        return decoder_signature(meta_vae(self.source, latents.dtype), (height * SCALE, width * SCALE))
