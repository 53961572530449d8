"""The inputs and outputs of one engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hydit.model.architecture import Architecture
from hydit.model.dit import DiT
from hydit.model.layers import Weights, working_dtype_of
from hydit.model.ports import Port, weight_ports
from hydit.model.stages import Stage

PORTABLE_ATTENTIONS = ("engine", "split")
"""The values of --trt-attention that run on every GPU."""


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
        return cls(stage, stage.input_ports(arch, used), weight_ports(used), stage.output_ports(arch, dtype))

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.weights + self.outputs

    def meta_weights(self) -> Weights:
        return {port.name: torch.empty(port.at({}), dtype=port.dtype, device="meta") for port in self.weights}


def _stages_for(stage: Stage, attention: str) -> Sequence[Stage]:
    if attention == "split" and stage.split:
        return stage.split
    if attention == "hopper" and stage.projections:
        return stage.projections.stages
    return [stage]


def stage_signatures(stage: Stage, arch: Architecture, weights: Weights, attention: str) -> list[Signature]:
    """`attention` is a value of --trt-attention other than "auto"."""
    return [Signature.of(one, arch, weights) for one in _stages_for(stage, attention)]


def signatures(dit: DiT, *attentions: str) -> list[Signature]:
    """One for each engine that a step of `dit` may call with these attentions, or else with the portable ones."""
    found = []
    for stage, weights in dit.calls():
        for attention in attentions or PORTABLE_ATTENTIONS:
            found += stage_signatures(stage, dit.arch, weights, attention)
    return list(dict.fromkeys(found))


def shared_signatures(dit: DiT) -> list[Signature]:
    """The engines that every attention variant calls."""
    split = signatures(dit, "split")
    return [signature for signature in signatures(dit, "engine") if signature in split]
