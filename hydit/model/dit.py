"""The DiT: its weights, and the order in which a step calls the stages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.model.architecture import PATCH, Architecture
from hydit.model.layers import Weights, linear
from hydit.model.stages import BLOCK, BLOCK_WITH_PICTURE, EMBED, FINAL, MERGE, Runner, Stage

Value = TypeVar("Value")


class Conditioning(NamedTuple):
    extra: Tensor
    """[batch, width], added to the timestep's embedding."""
    text_k: Tensor
    """[depth, batch, text length, heads, head size], like `text_v`."""
    text_v: Tensor
    picture: tuple[Tensor, ...] = ()
    """An IP-Adapter's keys and values, laid out like the text's."""
    steering: "Steering | None" = None

    def rows(self, index: Tensor | slice) -> "Conditioning":
        picture = tuple(tensor[:, index] for tensor in self.picture)
        steering = self.steering and self.steering.rows(index)
        return Conditioning(self.extra[index], self.text_k[:, index], self.text_v[:, index], picture, steering)


class Steering(NamedTuple):
    """What a ControlNet needs at every step."""

    conditioning: Conditioning
    hint: Tensor
    """[batch, tokens, width], added to the embedded latents."""
    weights: Tensor
    """One for each block."""

    def rows(self, index: Tensor | slice) -> "Steering":
        return Steering(self.conditioning.rows(index), self.hint[index], self.weights)


class Step(NamedTuple):
    output: Tensor
    """All output channels, in the shape of the latents."""
    deep: Tensor
    """The input of the last block."""


def by_block(named: Mapping[str, Value]) -> list[dict[str, Value]]:
    """The entries of each block, under their names within it."""
    blocks: dict[int, dict[str, Value]] = defaultdict(dict)
    for name, value in named.items():
        if name.startswith("blocks."):
            _, index, short = name.split(".", 2)
            blocks[int(index)][short] = value
    return [blocks[index] for index in range(len(blocks))]


def patches_of(latents: Tensor) -> Tensor:
    return F.pixel_unshuffle(latents, PATCH).flatten(2).transpose(1, 2).contiguous()


class Network:
    """Tensors under upstream's names, on one device, in the order of `rotary.reorder_heads`."""

    def __init__(self, arch: Architecture, weights: Weights) -> None:
        self.arch, self.weights, self.blocks = arch, weights, by_block(weights)
        bias = next(tensor for name, tensor in weights.items() if name.endswith(".bias"))
        self.dtype, self.device = bias.dtype, bias.device


class ControlNet(Network):
    def residuals(
        self, run: Runner, patches: Tensor, timestep: Tensor, steering: Steering, rotary: tuple[Tensor, Tensor]
    ) -> Iterator[Tensor]:
        """Each block runs when its residual is asked for, so a cached step runs only the first."""
        text = steering.conditioning
        x, c = run(EMBED, self.weights, patches, timestep, text.extra)
        x = x + steering.hint
        for index, block in enumerate(self.blocks):
            (x,) = run(BLOCK, block, x, c, *rotary, text.text_k[index], text.text_v[index])
            yield linear(x, self.weights, f"after_proj_list.{index}") * steering.weights[index]


class DiT(Network):
    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        controlnet: ControlNet | None = None,
        ip_adapter: Network | None = None,
    ) -> None:
        super().__init__(arch, weights)
        self.controlnet, self.ip_adapter = controlnet, ip_adapter

    @classmethod
    def outline(cls, arch: Architecture, dtype: torch.dtype) -> "DiT":
        """Shapes and types with no data, which is all that building engines needs."""
        return cls(
            arch, {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in arch.shapes().items()}
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> "DiT":
        return DiT(self.arch, {name: t.to(device, dtype).contiguous() for name, t in self.weights.items()})

    def calls(self) -> Iterator[tuple[Stage, Weights]]:
        """Every stage that a step may run, with the weights that it is given."""
        yield EMBED, self.weights
        yield from ((BLOCK, block) for block in self.blocks)
        yield from ((MERGE, block) for block in self.blocks[-self.arch.skips :])
        yield FINAL, self.weights
        if self.controlnet:
            yield from ((BLOCK, block) for block in self.controlnet.blocks)
        if self.ip_adapter:
            yield from ((BLOCK_WITH_PICTURE, block) for block in self.blocks)

    def step(
        self,
        run: Runner,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        rotary: tuple[Tensor, Tensor],
        residuals: Iterable[Tensor] = (),
        deep: Tensor | None = None,
    ) -> Step:
        """`residuals` are added to the long skips. Given an earlier step's `deep`, only the outer two blocks run."""
        batch, _, height, width = latents.shape
        patches = patches_of(latents.to(self.dtype))
        if self.controlnet and conditioning.steering:
            residuals = self.controlnet.residuals(run, patches, timestep, conditioning.steering, rotary)
        residuals, stage = iter(residuals), BLOCK_WITH_PICTURE if conditioning.picture else BLOCK
        context = (conditioning.text_k, conditioning.text_v, *conditioning.picture)
        x, c = run(EMBED, self.weights, patches, timestep, conditioning.extra)
        skips: list[Tensor] = []
        last = self.arch.depth - 1
        for index in range(self.arch.depth) if deep is None else (0, last):
            block = self.blocks[index]
            if index == last:
                x = deep = x if deep is None else deep
            if index > last - self.arch.skips:
                (x,) = run(MERGE, block, x, skips.pop())
            (x,) = run(stage, block, x, c, *rotary, *(tensor[index] for tensor in context))
            if index < self.arch.skips:
                skips.append(x if (residual := next(residuals, None)) is None else x + residual)
        assert deep is not None
        (prediction,) = run(FINAL, self.weights, x, c)
        grid = prediction.view(batch, height // PATCH, width // PATCH, PATCH, PATCH, -1)
        return Step(grid.permute(0, 5, 1, 3, 2, 4).reshape(batch, -1, height, width), deep)
