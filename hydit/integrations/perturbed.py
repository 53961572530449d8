"""Perturbed-attention guidance (Ahn et al., arXiv 2403.17377): in some blocks, one branch attends only to itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydit.model.dit import DiT, Step
from hydit.model.layers import Weights
from hydit.model.stages import Outputs, Runner, Stage, run_eagerly


class Perturbation(NamedTuple):
    blocks: tuple[int, ...]
    branches: int
    """Of the batch. The last is the perturbed one."""


def _own_values(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return v.flatten(2)


class PerturbedDiT(DiT):
    """Runners are bound to the whole batch, so PyTorch does the perturbed rows of those few blocks again."""

    def __init__(self, plain: DiT, perturbation: Perturbation) -> None:
        super().__init__(plain.arch, plain.weights, plain.controlnet)
        self._perturbed = {id(self.blocks[index]) for index in perturbation.blocks}
        self._branches = perturbation.branches

    def step(self, run: Runner, latents: Tensor, *arguments: Any, **options: Any) -> Step:
        rows = len(latents) // self._branches

        def run_perturbed(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
            outputs = run(stage, weights, *inputs)
            if not (rows and stage.split and id(weights) in self._perturbed):
                return outputs
            last_rows = stage.map_batched(lambda tensor: tensor[-rows:], inputs)
            (perturbed,) = stage.run_split(run_eagerly, _own_values, weights, last_rows)
            return (torch.cat([outputs[0][:-rows], perturbed]),)

        return super().step(run_perturbed, latents, *arguments, **options)
