"""What the DiTs share whose image, references and text meet in one attention: the double block, and the conditioning.

The sequence is the image, its references and the text. The last two are padded, and a mask hides the padding. RoPE
makes the order free, and the kernels take a mask for the last keys alone.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.common.dit import BlockDiT, Rope, require_text_length
from hydit.stages.block import (
    Block,
    Linear,
    LinearInput,
    Modulation,
    Norm,
    Ops,
    QkvLinear,
    mask_port,
    stream_ports,
)
from hydit.stages.layers import MASKED, timestep_embedding
from hydit.stages.stage import REFERENCE_STEP, Outputs, Port, StepMemory, StepShape

EPSILON = 1e-6
LAYER_NORM = Norm(EPSILON)

Grid = tuple[int, int]
"""The rows and the columns of a picture's tokens."""


class Stream(NamedTuple):
    """A block's inputs for some of the tokens."""

    x: Tensor
    modulation: Tensor
    cos: Tensor
    sin: Tensor


class Side(NamedTuple):
    """The layers that a double block has for one stream."""

    qkv: QkvLinear
    out: Linear
    up: tuple[Linear, ...]
    """The first layers of its MLP, in the order that the activation takes them."""
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.out, *self.up, self.down


def double_block_of(visual: Side, text: Side, activation: Callable[[Ops], Callable[..., LinearInput]]) -> Block:
    """Return a block in which each stream has its own weights. Its inputs are two `Stream`s and the mask."""
    sides = (visual, text)

    def double_block(ops: Ops, *inputs: Tensor) -> Outputs:
        streams = [Stream(*inputs[:4]), Stream(*inputs[4:8])]
        projections = []
        for side, (x, modulation, cos, sin) in zip(sides, streams, strict=True):
            attention, _ = Modulation.unpack(modulation)
            projections.append(ops.project_qkv(ops.norm_modulate(x, LAYER_NORM, attention), side.qkv, cos, sin))
        joined = [torch.cat(parts, dim=1) for parts in zip(*projections, strict=True)]
        del projections
        attended = ops.attend(*joined, inputs[8]).split([stream.x.shape[1] for stream in streams], dim=1)
        del joined

        outputs = []
        for side, stream, h in zip(sides, streams, attended, strict=True):
            attention, feed_forward = Modulation.unpack(stream.modulation)
            branch = ops.linear(ops.linear_input(h), side.out)
            x, normed = ops.add_gated_norm_modulate(stream.x, branch, attention.gate, LAYER_NORM, feed_forward)
            activated = activation(ops)(*(ops.linear(normed, layer) for layer in side.up))
            outputs.append(ops.add_gated(x, ops.linear(activated, side.down), feed_forward.gate))
        return tuple(outputs)

    ports: list[Port] = [*stream_ports("visual", branches=2), *stream_ports("text", branches=2), mask_port("masked")]
    return Block(
        "double block", double_block, tuple(ports), (ports[0], ports[4]), linears=visual.linears + text.linears
    )


def packed_modulation(projected: Tensor, dim: int) -> Tensor:
    """Return [..., 3 * branches, dim], from a shift, a scale less 1 and a gate for each branch."""
    shift, scale, gate = projected.float().unflatten(-1, (-1, 3, dim)).unbind(-2)
    return torch.stack([1 + scale, shift, gate], dim=-2).flatten(-3, -2)


class EncodedPrompt(NamedTuple):
    states: Tensor
    """The encoder's, [tokens, width]."""
    references: Sequence[Tensor] = ()
    """The latents of each picture to edit, [channels, height, width]."""


class Joined(NamedTuple):
    """The conditioning. Its lengths are those of a `StepShape`."""

    text: Tensor
    """[batch, text, dim]."""
    references: Tensor
    """[batch, reference, dim]."""
    cos: Tensor
    """[batch, seq_len, head_dim / 2], like `sin`."""
    sin: Tensor
    attn_mask: Tensor
    """Additive attention mask, [batch, masked]."""

    def select_samples(self, index: Tensor | slice) -> "Joined":
        return Joined(*(tensor[index] for tensor in self))

    def with_length(self, text_len: int) -> "Joined":
        """Return it with its text padded, or cut."""
        more = text_len - self.text.shape[1]
        text, cos, sin = (F.pad(tensor, (0, 0, 0, more)) for tensor in (self.text, self.cos, self.sin))
        return Joined(text, self.references, cos, sin, F.pad(self.attn_mask, (0, more), value=MASKED))

    def rope_by_stream(self) -> tuple[Outputs, Outputs]:
        """Return the cosines and the sines of the image with its references, and then those of the text."""
        start = self.cos.shape[1] - self.text.shape[1]
        visual = tuple(table[:, :start].contiguous() for table in (self.cos, self.sin))
        return visual, tuple(table[:, start:].contiguous() for table in (self.cos, self.sin))


class JointDiT(BlockDiT):
    masks_text = True
    rope: ClassVar[Rope]
    text_lengths: ClassVar[tuple[int, ...]]
    """The text is padded to one of these. Each has engines of its own."""
    patch: ClassVar[int] = 1
    """The latents to a side of a token."""

    @abstractmethod
    def embed_text(self, states: Tensor) -> Tensor:
        """Return an encoded prompt as hidden states, [tokens, dim]."""

    @abstractmethod
    def embed_references(self, tokens: Tensor) -> Tensor:
        """Return the hidden states, [tokens, dim], of what `tokens_of` gives."""

    @abstractmethod
    def positions(self, grids: Sequence[Grid], text_len: int) -> tuple[Tensor, Tensor]:
        """Return those of the image and its references, which have these `grids`, and those of the text."""

    def tokens_of(self, latents: Tensor) -> Tensor:
        """Return [..., tokens, values] for latents of [..., channels, height, width]."""
        return F.pixel_unshuffle(latents, self.patch).flatten(-2).mT

    def latents_of(self, tokens: Tensor, latent_shape: Sequence[int]) -> Tensor:
        return F.pixel_shuffle(tokens.mT.unflatten(-1, self._grid(latent_shape)), self.patch)

    def condition(self, states: Sequence[EncodedPrompt], latent_shape: Sequence[int]) -> Joined:
        """The references of all samples have the same shapes."""
        require_text_length([prompt.states for prompt in states], self.text_lengths[-1])
        grids = [self._grid(shape) for shape in (latent_shape, *(one.shape for one in states[0].references))]
        image, *others = map(math.prod, grids)
        longest = max(len(prompt.states) for prompt in states)
        shape = next(one for one in self.step_shapes(len(states), image, sum(others)) if longest <= one.text)

        visual_positions, text_positions = self.positions(grids, shape.text)
        positions = torch.cat([_padded(visual_positions, shape.sizes["visual"]), text_positions])
        cos, sin = self.rope.tables(positions.to(self.device))
        samples = []
        for prompt in states:
            text = self.embed_text(prompt.states.to(self.device))
            tokens = (self.tokens_of(one.to(self.device, self.dtype)) for one in prompt.references)
            references = torch.cat([text[:0], *map(self.embed_references, tokens)])
            is_padding = [torch.arange(shape.reference) >= len(references), torch.arange(shape.text) >= len(text)]
            attn_mask = MASKED * torch.cat(is_padding)[-shape.sizes["masked"] :].to(self.device)
            samples.append((_padded(text, shape.text), _padded(references, shape.reference), cos, sin, attn_mask))
        return Joined(*map(torch.stack, zip(*samples, strict=True)))

    def token_count(self, latent_shape: Sequence[int]) -> int:
        return math.prod(self._grid(latent_shape))

    def step_shapes(self, batch: int, image: int, reference: int = 0) -> Sequence[StepShape]:
        padding = -(image + reference) % REFERENCE_STEP if reference else 0
        return [StepShape(batch, image, text, reference + padding) for text in self.text_lengths]

    def step_shape(self, latent_shape: Sequence[int], conditioning: Joined) -> StepShape:
        text, reference = conditioning.text.shape[1], conditioning.references.shape[1]
        return StepShape(latent_shape[0], self.token_count(latent_shape), text, reference)

    def graph_conditionings(self, conditioning: Joined) -> Sequence[Joined]:
        return [conditioning.with_length(length) for length in reversed(self.text_lengths)]

    def step_memory(self, shape: StepShape) -> StepMemory:
        """A step also holds its references, and so does its graph. Joining streams takes one more hidden state."""
        more = shape.batch * (2 * shape.reference + shape.seq_len) * self.sizes["dim"] * self.dtype.itemsize
        return StepMemory(*(estimate + more for estimate in super().step_memory(shape)))

    def linear(self, x: Tensor, name: str) -> Tensor:
        """Apply one of the layers outside the blocks."""
        return F.linear(x.to(self.dtype), self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def time_embedding(self, timestep: Tensor, first: str, second: str) -> Tensor:
        return self.linear(F.silu(self.linear(timestep_embedding(timestep), first)), second)

    def _grid(self, latent_shape: Sequence[int]) -> Grid:
        return latent_shape[-2] // self.patch, latent_shape[-1] // self.patch


def _padded(tokens: Tensor, length: int) -> Tensor:
    return F.pad(tokens, (0, 0, 0, length - len(tokens)))
