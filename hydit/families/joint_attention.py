"""What the DiTs share whose image, references and text meet in one attention: the double block, and the conditioning.

The sequence is the image, its references and the text. The last two are padded, and a mask hides the padding. RoPE
makes the order free, and the kernels take a mask for the last keys alone.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.families.common.dit import BlockDiT, Rope, require_text_length
from hydit.pictures.colour import flattened
from hydit.pictures.fitting import centre_of, fitted, reflected_to
from hydit.request.features import Defaults
from hydit.request.request import Job
from hydit.stages.block import (
    Block,
    Linear,
    LinearInput,
    Modulation,
    Norm,
    Ops,
    Projection,
    QkvLinear,
    mask_port,
    sets_port,
    stream_ports,
)
from hydit.stages.layers import MASKED, timestep_embedding
from hydit.stages.stage import REFERENCE_STEP, Outputs, Port, StepMemory, StepShape

EPSILON = 1e-6
LAYER_NORM = Norm(EPSILON)
FRAGMENTED_COPIES = 5
"""Of the hidden states, in 16 bits: the memory that one kind of block frees in pieces too small for the next."""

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


def double_block_of(
    visual: Side, text: Side, activation: Callable[[Ops], Callable[..., LinearInput]], visual_sets: int = 1
) -> Block:
    """Return a block in which each stream has its own weights.

    Its inputs are two `Stream`s and the mask, and with several `visual_sets` of modulations, each visual token's set.
    """
    sides = (visual, text)

    def double_block(ops: Ops, *inputs: Tensor) -> Outputs:
        streams = [Stream(*inputs[:4]), Stream(*inputs[4:8])]
        attn_mask, *sets = inputs[8:]
        modulations = [Modulation.unpack(streams[0].modulation, *sets), Modulation.unpack(streams[1].modulation)]
        projections = [
            Projection(ops.norm_modulate(x, LAYER_NORM, attention), side.qkv, cos, sin)
            for side, (x, _, cos, sin), (attention, _) in zip(sides, streams, modulations, strict=True)
        ]
        joined = ops.project_joined_qkv(projections)
        del projections
        attended = ops.attend(*joined, attn_mask).split([stream.x.shape[1] for stream in streams], dim=1)
        del joined

        outputs = []
        for side, stream, (attention, feed_forward), h in zip(sides, streams, modulations, attended, strict=True):
            branch = ops.linear(ops.linear_input(h), side.out)
            x, normed = ops.add_gated_norm_modulate(stream.x, branch, attention.gate, LAYER_NORM, feed_forward)
            activated = activation(ops)(normed, *side.up)
            outputs.append(ops.add_gated(x, ops.linear(activated, side.down), feed_forward.gate))
        return tuple(outputs)

    ports: list[Port] = [*stream_ports("visual", 2, visual_sets), *stream_ports("text", 2), mask_port("masked")]
    ports += [sets_port("visual", visual_sets)] if visual_sets > 1 else []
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


def reference_pictures(job: Job, defaults: Defaults) -> Iterator[Image.Image]:
    """Yield the pictures to edit as a model takes them that does not enlarge them: shrunk, and cropped or padded."""
    for index, (picture, size) in enumerate(zip(map(flattened, job.edit), job.edited_sizes(defaults), strict=True)):
        if index == 0 and job.is_masked_edit:
            yield fitted(picture, size, job.fit)
            continue
        height, width = defaults.shrunk_size(picture.height, picture.width, len(job.edit))
        shrunk = picture.resize((width, height), Image.Resampling.LANCZOS)
        yield reflected_to(shrunk, size) if defaults.editing.pads(len(job.edit)) else centre_of(shrunk, size)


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
    extras: tuple[Tensor, ...] = ()
    """A family's own, each with a batch axis."""

    def select_samples(self, index: Tensor | slice) -> "Joined":
        text, references, cos, sin, attn_mask = (tensor[index] for tensor in self[:5])
        return Joined(text, references, cos, sin, attn_mask, tuple(tensor[index] for tensor in self.extras))

    def with_length(self, text_len: int) -> "Joined":
        """Return it with its text padded, or cut."""
        more = text_len - self.text.shape[1]
        text, cos, sin = (F.pad(tensor, (0, 0, 0, more)) for tensor in (self.text, self.cos, self.sin))
        return self._replace(text=text, cos=cos, sin=sin, attn_mask=F.pad(self.attn_mask, (0, more), value=MASKED))

    def rope_by_stream(self) -> tuple[Outputs, Outputs]:
        """Return the cosines and the sines of the image with its references, and then those of the text."""
        start = self.cos.shape[1] - self.text.shape[1]
        visual = tuple(table[:, :start].contiguous() for table in (self.cos, self.sin))
        return visual, tuple(table[:, start:].contiguous() for table in (self.cos, self.sin))


class JointDiT(BlockDiT):
    masks_text = True
    rope: ClassVar[Rope]
    patch: ClassVar[int] = 1
    """The latents to a side of a token."""

    @abstractmethod
    def text_lengths(self, reference: int) -> Sequence[int]:
        """Return those that the text is padded to, beside so many tokens of references. Each has its own engines."""

    @abstractmethod
    def embed_text(self, states: Tensor) -> Tensor:
        """Return an encoded prompt as hidden states, [tokens, dim]."""

    @abstractmethod
    def embed_references(self, tokens: Tensor) -> Tensor:
        """Return the hidden states, [tokens, dim], of what `tokens_of` gives."""

    @abstractmethod
    def positions(self, grids: Sequence[Grid], text_len: int, prompt: Any) -> tuple[Tensor, Tensor]:
        """Return those of the image and its references, which have these `grids`, and those of the text."""

    def tokens_of(self, latents: Tensor) -> Tensor:
        """Return [..., tokens, values] for latents of [..., channels, height, width]."""
        return F.pixel_unshuffle(latents, self.patch).flatten(-2).mT

    def latents_of(self, tokens: Tensor, latent_shape: Sequence[int]) -> Tensor:
        return F.pixel_shuffle(tokens.mT.unflatten(-1, self._grid(latent_shape)), self.patch)

    def condition(self, states: Sequence[Any], latent_shape: Sequence[int]) -> Joined:
        """Each of `states` is an `EncodedPrompt`. Their references have the same shapes."""
        grids = [self._grid(shape) for shape in (latent_shape, *(one.shape for one in states[0].references))]
        image, *others = map(math.prod, grids)
        require_text_length([prompt.states for prompt in states], self.text_lengths(sum(others))[-1])
        longest = max(len(prompt.states) for prompt in states)
        shape = next(one for one in self.step_shapes(len(states), image, sum(others)) if longest <= one.text)

        visual_positions, text_positions = self.positions(grids, shape.text, states[0])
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
        text, references, cos, sin, attn_mask = map(torch.stack, zip(*samples, strict=True))
        return Joined(text, references, cos, sin, attn_mask)

    def token_count(self, latent_shape: Sequence[int]) -> int:
        return math.prod(self._grid(latent_shape))

    def step_shapes(self, batch: int, image: int, reference: int = 0) -> Sequence[StepShape]:
        padding = -(image + reference) % REFERENCE_STEP if reference else 0
        return [StepShape(batch, image, text, reference + padding) for text in self.text_lengths(reference)]

    def step_shape(self, latent_shape: Sequence[int], conditioning: Joined) -> StepShape:
        text, reference = conditioning.text.shape[1], conditioning.references.shape[1]
        return StepShape(latent_shape[0], self.token_count(latent_shape), text, reference)

    def graph_conditionings(self, conditioning: Joined) -> Sequence[Joined]:
        lengths = self.text_lengths(conditioning.references.shape[1])
        return [conditioning.with_length(length) for length in reversed(lengths)]

    def step_memory(self, shape: StepShape) -> StepMemory:
        """A step also holds its references, and so does its graph. Joining streams takes one more hidden state."""
        tokens = 2 * shape.reference + shape.seq_len
        if all(weight.is_floating_point() for weight in self.weights.values()):
            tokens += FRAGMENTED_COPIES * (shape.chunk or shape.seq_len)
        more = shape.batch * tokens * self.sizes["dim"] * self.dtype.itemsize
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
