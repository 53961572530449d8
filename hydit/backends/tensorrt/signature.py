"""The inputs and outputs of one engine."""

from dataclasses import dataclass

import torch

from hydit.model.architecture import Architecture
from hydit.model.dit import DiT
from hydit.model.layers import Weights, working_dtype_of
from hydit.model.ports import Port, weight_ports
from hydit.model.stages import Stage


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
        used = stage.select(weights)
        dtype = working_dtype_of(used)
        return cls(stage, stage.input_ports(arch, dtype), weight_ports(used), stage.output_ports(arch, dtype))

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.weights + self.outputs

    def meta_weights(self) -> Weights:
        return {port.name: torch.empty(port.at({}), dtype=port.dtype, device="meta") for port in self.weights}


def stage_signatures(stage: Stage, arch: Architecture, weights: Weights, attention: str) -> list[Signature]:
    """`attention` is the value of --trt-attention."""
    stages = []
    if stage.split is None or attention != "split":
        stages.append(stage)
    if stage.split is not None and attention != "engine":
        stages += stage.split
    return [Signature.of(one, arch, weights) for one in stages]


def signatures(dit: DiT, attention: str = "auto") -> list[Signature]:
    """One for each engine that a step of `dit` may call."""
    found = []
    for stage, weights in dit.calls():
        found += stage_signatures(stage, dit.arch, weights, attention)
    return list(dict.fromkeys(found))


def shared_signatures(dit: DiT) -> list[Signature]:
    """The engines that every attention variant calls."""
    split = signatures(dit, "split")
    return [signature for signature in signatures(dit, "engine") if signature in split]
