"""What an ONNX graph is exported from, in plain values that name it and that another process can read."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import torch

from hydit.backends.tensorrt.decoder import decoder_signature, meta_vae
from hydit.backends.tensorrt.export import export
from hydit.backends.tensorrt.recipes import graph_digest
from hydit.backends.tensorrt.signature import Signature
from hydit.backends.tensorrt.store import digest
from hydit.components.vae_decoder import DECODE, SCALE, decoder_input_ports
from hydit.model.ports import Port
from hydit.model.stages import STAGES
from hydit.request.sizes import Size

PlainPorts = list[list[Any]]
"""The name, shape and type of each."""


def _plain(ports: tuple[Port, ...]) -> PlainPorts:
    return [[port.name, list(port.shape), str(port.dtype).removeprefix("torch.")] for port in ports]


def _ports(plain: PlainPorts) -> tuple[Port, ...]:
    return tuple(Port(name, tuple(shape), getattr(torch, dtype)) for name, shape, dtype in plain)


@dataclass(frozen=True)
class GraphSource:
    stage: str
    inputs: PlainPorts
    weights: PlainPorts
    """Like `outputs`, empty for a decoder: they follow from `source`, but only once diffusers is imported."""
    outputs: PlainPorts
    source: str
    float32_products: bool

    @classmethod
    def of(cls, signature: Signature, float32_products: bool) -> "GraphSource":
        inputs = _plain(signature.inputs)
        if signature.stage.name == DECODE:
            return cls(DECODE, inputs, [], [], signature.source, float32_products)
        weights = _plain(signature.weights)
        outputs = _plain(signature.outputs)
        return cls(signature.stage.name, inputs, weights, outputs, signature.source, float32_products)

    @classmethod
    def of_decoder(cls, source: str, size: Size, dtype: torch.dtype, float32_products: bool) -> "GraphSource":
        return cls(DECODE, _plain(decoder_input_ports(size, dtype)), [], [], source, float32_products)

    @property
    def name(self) -> str:
        return f"{self.stage}-{digest(json.dumps([graph_digest(), asdict(self)]))[:12]}"

    def export(self) -> bytes:
        return export(self.signature(), self.float32_products)

    def signature(self) -> Signature:
        inputs = _ports(self.inputs)
        if self.stage != DECODE:
            return Signature(STAGES[self.stage], inputs, _ports(self.weights), _ports(self.outputs))
        (latents,) = inputs
        height, width = latents.at({})[2:]
        return decoder_signature(meta_vae(self.source, latents.dtype), (height * SCALE, width * SCALE))
