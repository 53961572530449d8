"""The DiT: its weights, and the order in which a step calls the stages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.model.architecture import PATCH, Architecture
from hydit.model.layers import Weights, linear
from hydit.model.stages import BLOCK, BLOCK_IP_ADAPTER, EMBED, FINAL, MERGE, Runner, Stage

Value = TypeVar("Value")


class Conditioning(NamedTuple):
    extra: Tensor
    """[batch, width], added to the timestep's embedding."""
    text_k: Tensor
    """[depth, batch, text length, heads, head size], like `text_v`."""
    text_v: Tensor
    ip_kv: tuple[Tensor, ...] = ()
    """An IP-Adapter's keys and values, laid out like the text's."""
    controlnet: "ControlNetInputs | None" = None

    def rows(self, index: Tensor | slice) -> "Conditioning":
        return Conditioning(
            self.extra[index],
            self.text_k[:, index],
            self.text_v[:, index],
            tuple(tensor[:, index] for tensor in self.ip_kv),
            self.controlnet and self.controlnet.rows(index),
        )

    def context(self, block: int) -> list[Tensor]:
        """The keys and values that one block attends to."""
        return [tensor[block] for tensor in (self.text_k, self.text_v, *self.ip_kv)]


class ControlNetInputs(NamedTuple):
    """What a ControlNet needs at every step."""

    conditioning: Conditioning
    hint: Tensor
    """[batch, tokens, width], added to the embedded latents."""
    weights: Tensor
    """One for each block."""

    def rows(self, index: Tensor | slice) -> "ControlNetInputs":
        return ControlNetInputs(self.conditioning.rows(index), self.hint[index], self.weights)


class Step(NamedTuple):
    output: Tensor
    """All output channels, in the shape of the latents."""
    deep: Tensor
    """The input of the last block."""


def group_by_block(named: Mapping[str, Value]) -> list[dict[str, Value]]:
    """The entries of each block, under their names within it."""
    blocks: dict[int, dict[str, Value]] = defaultdict(dict)
    for name, value in named.items():
        if name.startswith("blocks."):
            _, index, short = name.split(".", 2)
            blocks[int(index)][short] = value
    return [blocks[index] for index in range(len(blocks))]


def patchify(latents: Tensor) -> Tensor:
    return F.pixel_unshuffle(latents, PATCH).flatten(2).transpose(1, 2).contiguous()


def unpatchify(patches: Tensor, height: int, width: int) -> Tensor:
    batch = len(patches)
    grid = patches.view(batch, height // PATCH, width // PATCH, PATCH, PATCH, -1)
    return grid.permute(0, 5, 1, 3, 2, 4).reshape(batch, -1, height, width)


class Network:
    """Tensors under upstream's names, on one device, in the order of `rotary.reorder_heads`."""

    def __init__(self, arch: Architecture, weights: Weights) -> None:
        self.arch = arch
        self.weights = weights
        self.blocks = group_by_block(weights)
        bias = next(tensor for name, tensor in weights.items() if name.endswith(".bias"))  # Never left on the host.
        self.dtype = bias.dtype
        self.device = bias.device


class ControlNet(Network):
    def residuals(
        self, run: Runner, patches: Tensor, timestep: Tensor, inputs: ControlNetInputs, rotary: tuple[Tensor, Tensor]
    ) -> Iterator[Tensor]:
        """Each block runs when its residual is asked for, so a cached step runs only the first."""
        x, c = run(EMBED, self.weights, patches, timestep, inputs.conditioning.extra)
        x = x + inputs.hint
        for index, block in enumerate(self.blocks):
            (x,) = run(BLOCK, block, x, c, *rotary, *inputs.conditioning.context(index))
            yield linear(x, self.weights, f"after_proj_list.{index}") * inputs.weights[index]


class DiT(Network):
    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        controlnet: ControlNet | None = None,
        ip_adapter: Network | None = None,
    ) -> None:
        super().__init__(arch, weights)
        self.controlnet = controlnet
        self.ip_adapter = ip_adapter

    @classmethod
    def meta(cls, arch: Architecture, dtype: torch.dtype) -> "DiT":
        """Of meta tensors: shapes and types with no data, which is all that building engines needs."""
        weights = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in arch.shapes().items()}
        return cls(arch, weights)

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
            yield from ((BLOCK_IP_ADAPTER, block) for block in self.blocks)

    def typical_call(self) -> tuple[Stage, Weights]:
        """What a step spends most of its time in, for timing one backend or variant against another."""
        return BLOCK, self.blocks[self.arch.depth // 2]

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
        patches = patchify(latents.to(self.dtype))
        if self.controlnet and conditioning.controlnet:
            residuals = self.controlnet.residuals(run, patches, timestep, conditioning.controlnet, rotary)
        residuals = iter(residuals)
        block_stage = BLOCK_IP_ADAPTER if conditioning.ip_kv else BLOCK
        last = self.arch.depth - 1
        indexes = range(self.arch.depth) if deep is None else (0, last)

        x, c = run(EMBED, self.weights, patches, timestep, conditioning.extra)
        skips: list[Tensor] = []
        for index in indexes:
            block = self.blocks[index]
            if index == last and deep is None:
                deep = x
            elif index == last and deep is not None:
                x = deep
            if index > last - self.arch.skips:
                (x,) = run(MERGE, block, x, skips.pop())
            (x,) = run(block_stage, block, x, c, *rotary, *conditioning.context(index))
            if index < self.arch.skips:
                residual = next(residuals, None)
                skips.append(x if residual is None else x + residual)
        assert deep is not None
        (prediction,) = run(FINAL, self.weights, x, c)
        return Step(unpatchify(prediction, *latents.shape[2:]), deep)
