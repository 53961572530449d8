"""The DiT: its weights, and the order in which a step calls the stages."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.model.architecture import PATCH, Architecture
from hydit.model.layers import Weights
from hydit.model.stages import BLOCK, EMBED, FINAL, MERGE, Runner, Stage


class Conditioning(NamedTuple):
    extra: Tensor
    """[batch, width], added to the timestep's embedding."""
    text_k: Tensor
    """[depth, batch, text length, heads, head size], like `text_v`."""
    text_v: Tensor

    def rows(self, index: Tensor | slice) -> "Conditioning":
        return Conditioning(self.extra[index], self.text_k[:, index], self.text_v[:, index])


class Step(NamedTuple):
    output: Tensor
    """All output channels, in the shape of the latents."""
    deep: Tensor
    """The input of the last block."""


class DiT:
    """Tensors under upstream's names, on one device, in the order of `rotary.reorder_heads`."""

    def __init__(self, arch: Architecture, weights: Weights) -> None:
        self.arch = arch
        self.weights = weights
        self.blocks = [
            {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
            for prefix in (f"blocks.{index}." for index in range(arch.depth))
        ]
        self.dtype = weights["x_embedder.proj.weight"].dtype
        self.device = weights["x_embedder.proj.weight"].device

    @classmethod
    def outline(cls, arch: Architecture, dtype: torch.dtype) -> "DiT":
        """Shapes and types with no data, which is all that building engines needs."""
        return cls(
            arch, {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in arch.shapes().items()}
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> "DiT":
        return DiT(self.arch, {name: t.to(device, dtype).contiguous() for name, t in self.weights.items()})

    def calls(self) -> Iterator[tuple[Stage, Weights]]:
        """Every stage that a step runs, with the weights that it is given."""
        yield EMBED, self.weights
        yield from ((BLOCK, block) for block in self.blocks)
        yield from ((MERGE, block) for block in self.blocks[-self.arch.skips :])
        yield FINAL, self.weights

    def step(
        self,
        run: Runner,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        rotary: tuple[Tensor, Tensor],
        residuals: Sequence[Tensor] = (),
        deep: Tensor | None = None,
    ) -> Step:
        """`residuals` are added to the long skips. Given an earlier step's `deep`, only the outer two blocks run."""
        batch, _, height, width = latents.shape
        patches = F.pixel_unshuffle(latents.to(self.dtype), PATCH).flatten(2).transpose(1, 2).contiguous()
        x, c = run(EMBED, self.weights, patches, timestep, conditioning.extra)
        skips: list[Tensor] = []
        last = self.arch.depth - 1
        for index in range(self.arch.depth) if deep is None else (0, last):
            block = self.blocks[index]
            if index == last:
                x = deep = x if deep is None else deep
            if index > last - self.arch.skips:
                (x,) = run(MERGE, block, x, skips.pop())
            (x,) = run(BLOCK, block, x, c, *rotary, conditioning.text_k[index], conditioning.text_v[index])
            if index < self.arch.skips:
                skips.append(x + residuals[index] if residuals else x)
        assert deep is not None
        (prediction,) = run(FINAL, self.weights, x, c)
        grid = prediction.view(batch, height // PATCH, width // PATCH, PATCH, PATCH, -1)
        return Step(grid.permute(0, 5, 1, 3, 2, 4).reshape(batch, -1, height, width), deep)
