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

    def rows(self, index: Tensor) -> "Conditioning":
        return Conditioning(self.extra[index], self.text_k[:, index], self.text_v[:, index])


class DiT:
    """Tensors under upstream's names, on one device."""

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
    ) -> Tensor:
        """All output channels for [batch, 4, height, width] latents. `residuals` are added to the long skips."""
        batch, _, height, width = latents.shape
        patches = F.pixel_unshuffle(latents.to(self.dtype), PATCH).flatten(2).transpose(1, 2).contiguous()
        x, c = run(EMBED, self.weights, patches, timestep, conditioning.extra)
        skips: list[Tensor] = []
        for index, (block, *text) in enumerate(zip(self.blocks, conditioning.text_k, conditioning.text_v, strict=True)):
            if index >= self.arch.depth - self.arch.skips:
                (x,) = run(MERGE, block, x, skips.pop())
            (x,) = run(BLOCK, block, x, c, *rotary, *text)
            if index < self.arch.skips:
                skips.append(x + residuals[index] if residuals else x)
        (prediction,) = run(FINAL, self.weights, x, c)
        grid = prediction.view(batch, height // PATCH, width // PATCH, PATCH, PATCH, -1)
        return grid.permute(0, 5, 1, 3, 2, 4).reshape(batch, -1, height, width)
