"""What the DiTs share round their blocks: sizes, rotary tables, and the rows that a prompt takes.

Only the blocks are stages, since all else is light. The main ones are `layers.N`, whatever a file calls them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.backends.attention import without_plans
from hydit.errors import require_at_most
from hydit.families.single_stream.stages import MATRICES
from hydit.messages import Message
from hydit.stages.layers import HIDDEN, Weights, working_dtype_of
from hydit.stages.stage import Runner, Shapes, Sizes, Stage, Step
from hydit.weights.layout import under

HEAD_SIZE = 128
BLOCKS = "layers"
PURE_NOISE = 1000
REHEARSED = (PURE_NOISE, 750, 300)  # Timesteps.
TEXT_ROWS = (128, 512)
"""A prompt that joins the picture's rows is padded to one of these. Each has engines of its own."""
MAX_TEXT_TOKENS = TEXT_ROWS[-1]


def count_blocks(shapes: Shapes, stack: str) -> int:
    return len({name.partition(".")[0] for name in under(f"{stack}.", shapes)})


def block_names(stack: str, count: int) -> list[str]:
    return [f"{stack}.{index}" for index in range(count)]


def block_shapes(width: int, hidden_width: int, key_heads: int, norms: Sequence[str]) -> Shapes:
    shapes = {
        "attention.qkv": (width + 2 * key_heads * HEAD_SIZE, width),
        "attention.out": (width, width),
        "attention.q_norm": (HEAD_SIZE,),
        "attention.k_norm": (HEAD_SIZE,),
        "feed_forward.w1": (hidden_width, width),
        "feed_forward.w3": (hidden_width, width),
        "feed_forward.w2": (width, hidden_width),
        **dict.fromkeys(norms, (width,)),
    }
    return {f"{layer}.weight": shape for layer, shape in shapes.items()}


def in_each(blocks: Sequence[str], shapes: Shapes) -> Shapes:
    return {f"{block}.{name}": shape for block in blocks for name, shape in shapes.items()}


def with_biases(layers: Shapes) -> Shapes:
    """Return the shapes of the weight and the bias of each of these linear layers."""
    weights = {f"{layer}.weight": shape for layer, shape in layers.items()}
    return weights | {f"{layer}.bias": shape[:1] for layer, shape in layers.items()}


@dataclass(frozen=True)
class StreamArchitecture(ABC):
    """A family's subclass has the sizes of its releases as defaults."""

    depth: int
    width: int
    hidden_width: int
    key_heads: int
    text_width: int

    version: ClassVar[str]

    @classmethod
    @abstractmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        """Raises a KeyError for a tensor that is missing."""

    @abstractmethod
    def shapes(self) -> Shapes:
        """Return the shape of every tensor, under hydit's names."""

    @staticmethod
    def block_sizes(shapes: Shapes, block: str = f"{BLOCKS}.0") -> tuple[int, int, int]:
        """Return a block's width, its hidden width and its heads of keys."""
        width, hidden_width = shapes[f"{block}.feed_forward.w2.weight"]
        return width, hidden_width, (shapes[f"{block}.attention.qkv.weight"][0] - width) // (2 * HEAD_SIZE)

    @property
    def heads(self) -> int:
        return self.width // HEAD_SIZE

    @property
    def stepped_blocks(self) -> list[str]:
        """The blocks that run at every step."""
        return block_names(BLOCKS, self.depth)

    @property
    def prompt_blocks(self) -> list[str]:
        """The blocks that run once for a prompt."""
        return []

    def port_sizes(self) -> Sizes:
        """The prompt's keys are of any number in a step, and this one in a check on random data."""
        heads = {"heads": self.heads, "key_heads": self.key_heads, "head_size": HEAD_SIZE, "half_head": HEAD_SIZE // 2}
        return {"width": self.width, "prompt": TEXT_ROWS[0], **heads}

    def step_flops(self, batch: int, tokens: int) -> float:
        """Return the arithmetic of a step for the picture's own tokens."""
        block = under(f"{BLOCKS}.0.", self.shapes())
        products = sum(math.prod(shape) for name, shape in block.items() if name.startswith(MATRICES))
        return batch * len(self.stepped_blocks) * 2 * tokens * (products + 2 * tokens * self.width)


class Rotary(NamedTuple):
    channels: tuple[int, int, int]
    """The channels of a head that turn with a token's place in the text, with its row, and with its column."""
    base: float

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines, [..., head size / 2], for positions of [..., 3]."""
        angles = []
        for axis, channels in enumerate(self.channels):
            exponents = torch.arange(0, channels, 2, dtype=torch.float64, device=positions.device) / channels
            angles.append((positions[..., axis, None] / self.base**exponents).float())
        joined = torch.cat(angles, dim=-1)
        return joined.cos(), joined.sin()


def grid_positions(place: int, rows: int, columns: int) -> Tensor:
    """Return the positions of a picture's tokens, which all have one `place` in the text."""
    return torch.cartesian_prod(torch.tensor([place]), torch.arange(rows), torch.arange(columns))


def without_shifts(projected: Tensor) -> Tensor:
    """Return a block's modulation from [..., 4 * width]: a scale less 1 and a gate before its tanh, and two more."""
    scales, gates = projected.float().unflatten(-1, (2, 2, -1)).unbind(-2)
    return torch.stack([1 + scales, torch.zeros_like(scales), gates.tanh()], dim=-2).flatten(-3, -2)


class JoinedText(NamedTuple):
    """The conditioning of a DiT whose rows are the picture's tokens and then the text's, with a row for each sample."""

    text: Tensor
    """[batch, one of TEXT_ROWS, width]."""
    cos: Tensor
    sin: Tensor
    key_bias: Tensor
    """That of the text's rows."""

    @classmethod
    def of(cls, texts: Sequence[Tensor], positions: Sequence[Tensor], rotary: Rotary) -> "JoinedText":
        """Each sample has its refined text, and the positions of its picture's tokens and then of that text's."""
        longest = max(map(len, texts))
        text_rows = next(rows for rows in TEXT_ROWS if longest <= rows)
        columns = []
        for text, own in zip(texts, positions, strict=True):
            spare = (0, 0, 0, text_rows - len(text))
            columns.append(
                (F.pad(text, spare), F.pad(own, spare), F.pad(torch.zeros(len(text)), spare[2:], value=HIDDEN))
            )
        text, joined, key_bias = (torch.stack(column).to(texts[0].device) for column in zip(*columns, strict=True))
        return cls(text, *rotary.tables(joined), key_bias)

    def rows(self, index: Tensor | slice) -> "JoinedText":
        return JoinedText(*(tensor[index] for tensor in self))


def require_text_length(states: Sequence[Sized], limit: int = MAX_TEXT_TOKENS) -> None:
    require_at_most(Message("a prompt's token count"), max(map(len, states)), limit, Message("shorten it"))


class StreamDiT(ABC):
    attached: Sequence[Weights] = ()
    is_captured = False
    typical_batch = 1
    block: ClassVar[Stage]
    rotary: ClassVar[Rotary]

    def __init__(self, arch: Any, weights: Weights) -> None:
        """Queries and keys have each head's channels as two halves. Any block's matrices may be on the host."""
        self.arch = arch
        self.weights = weights
        self.sizes = arch.port_sizes()
        self._blocks = {name: under(f"{name}.", weights) for name in arch.stepped_blocks + arch.prompt_blocks}
        self.dtype = working_dtype_of(weights)
        self.device = self._anchor(self.typical_call()[1]).device

    @abstractmethod
    def condition(self, states: Sequence[Any], shape: Sequence[int]) -> Any:
        """Return a row for each of these encoded prompts, for latents of this shape."""

    @abstractmethod
    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Any) -> Tensor:
        """Predict the noise less the picture. The latents have the working type."""

    def step(
        self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Any, deep: Tensor | None = None
    ) -> Step:
        """There is no step cache, so `deep` goes unused."""
        velocity = self.velocity(run, latents.to(self.dtype), timestep, conditioning)
        return Step(velocity, deep=velocity.new_empty(len(velocity), 0))

    def calls(self) -> Iterator[tuple[Stage, Weights]]:
        return ((self.block, self._blocks[name]) for name in self.arch.stepped_blocks)

    def typical_call(self) -> tuple[Stage, Weights]:
        return self.block, self._blocks[f"{BLOCKS}.0"]

    def place_of(self, stage: Stage, weights: Weights) -> str:
        name = next(name for name, own in self._blocks.items() if self._anchor(own) is self._anchor(weights))
        stack, _, index = name.rpartition(".")
        return f"block {index}" if stack == BLOCKS else f"block {index} of the {stack.replace('_', ' ')}"

    def token_count(self, shape: Sequence[int]) -> int:
        return shape[-2] * shape[-1] // 4

    def row_counts(self, tokens: int) -> tuple[int, ...]:
        return tuple(tokens + rows for rows in TEXT_ROWS)

    def row_count(self, tokens: int, conditioning: Any) -> int:
        return conditioning.cos.shape[1]

    def warm_up(self, run: Runner, shape: Sequence[int], rows: int) -> None:
        """cuDNN takes longer than a step to plan its attention to each number of rows."""
        _, *longer = self.row_counts(self.token_count(shape))
        if rows in longer:
            sizes = {**self.sizes, "batch": shape[0], "tokens": rows, "prompt": TEXT_ROWS[1 + longer.index(rows)]}
            inputs = (
                torch.zeros(port.at(sizes), dtype=port.dtype or self.dtype, device=self.device)
                for port in self.block.inputs
            )
            run(self.block, self.on_device(f"{BLOCKS}.0"), *inputs)

    def rehearse(self, run: Runner, noise: Tensor, conditioning: Any, on_step: Callable[[int, int, int], None]) -> None:
        latents = noise
        for index, (timestep, following) in enumerate(pairwise((*REHEARSED, 0))):
            on_step(index, len(REHEARSED), timestep)
            timesteps = torch.full((1,), float(timestep), device=self.device)
            velocity = self.step(run, latents, timesteps, conditioning).output.float()
            latents = latents + (following - timestep) / PURE_NOISE * velocity

    def on_device(self, block: str) -> Weights:
        """Return a block's weights. A matrix that --low-vram keeps on the host visits the device for one call."""
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in self._blocks[block].items()}

    def run_unmodulated(self, blocks: Sequence[str], x: Tensor, positions: Tensor) -> Tensor:
        """Run some of the prompt's blocks eagerly on `x`, whose samples all have these positions."""
        cos, sin = self.rotary.tables(positions.to(self.device)[None])
        modulation = torch.tensor([1.0, 0.0, 1.0] * 2, device=self.device).view(1, 6, 1)
        with without_plans():
            for name in blocks:
                (x,) = self.block.function(self.on_device(name), x, modulation, cos, sin)
        return x

    @staticmethod
    def _anchor(block: Weights) -> Tensor:
        """Return a tensor that never leaves the device, and so tells a streamed block too."""
        return block["attention.q_norm.weight"]
