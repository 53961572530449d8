"""The inputs and outputs of one engine."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from hydit.model.architecture import Architecture
from hydit.model.layers import Weights
from hydit.model.stages import FLOAT32_ACTIVATIONS, Stage, activation_shapes

Sizes = Mapping[str, int]
"""A value for each dimension that varies."""


@dataclass(frozen=True)
class Port:
    name: str
    shape: tuple[int | str, ...]
    dtype: torch.dtype

    def at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def __str__(self) -> str:
        return f"{self.name} {str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


def weight_ports(weights: Weights) -> tuple[Port, ...]:
    return tuple(Port(name, tuple(weights[name].shape), weights[name].dtype) for name in sorted(weights))


@dataclass(frozen=True)
class Signature:
    """A stage with definite types and sizes."""

    stage: Stage
    inputs: tuple[Port, ...]
    weights: tuple[Port, ...]
    outputs: tuple[Port, ...]
    source: str = ""
    """Whatever else decides the graph, where another library defines it."""

    @classmethod
    def of(cls, stage: Stage, arch: Architecture, weights: Weights) -> "Signature":
        shapes, used = activation_shapes(arch), weight_ports(stage.select(weights))
        dtype = next(port.dtype for port in used if port.name.endswith(".bias"))

        def ports(names: tuple[str, ...]) -> tuple[Port, ...]:
            return tuple(Port(n, shapes[n], torch.float32 if n in FLOAT32_ACTIVATIONS else dtype) for n in names)

        return cls(stage, ports(stage.inputs), used, ports(stage.outputs))

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.weights + self.outputs

    def outline(self) -> Weights:
        return {port.name: torch.empty(port.at({}), dtype=port.dtype, device="meta") for port in self.weights}
