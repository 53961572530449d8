"""What the DiTs that are made of `Block`s share round them. Only the blocks are stages, since all else is light."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from hydit.backends.float32 import CHUNK_TOKENS
from hydit.backends.fused.attention_choice import ranked_attentions
from hydit.catalog.layout import under
from hydit.components.streaming import stream_blocks
from hydit.errors import require_at_most
from hydit.messages import Message
from hydit.stages.block import Block
from hydit.stages.layers import Weights, working_dtype_of
from hydit.stages.stage import Attention, DiT, PromptMemory, Runner, Shapes, Stage, Step, StepMemory, StepShape

HEAD_DIM = 128
BLOCKS = "layers"
"""The stack of the main blocks, whatever a file calls it."""
PURE_NOISE = 1000
REHEARSED = (PURE_NOISE, 750, 300)  # Timesteps.
HIDDEN_COPIES = 4  # Of the hidden states, beside the MLP's.
FLOAT32_COPIES = 6  # Of the hidden states, in the check's attention.
ENCODER_WORK = 0.8e9  # Bytes, for a streamed layer of the text encoder or a block of the prompt, with its activations.


def require_text_length(states: Sequence[Sized], limit: int) -> None:
    require_at_most(Message("a prompt's token count"), max(map(len, states)), limit, Message("shorten it"))


def count_blocks(shapes: Shapes, stack: str) -> int:
    return len({name.partition(".")[0] for name in under(f"{stack}.", shapes)})


def block_names(stack: str, count: int) -> list[str]:
    return [f"{stack}.{index}" for index in range(count)]


def in_each(blocks: Iterable[str], shapes: Shapes) -> Shapes:
    return {f"{block}.{name}": shape for block in blocks for name, shape in shapes.items()}


def with_biases(layers: Shapes) -> Shapes:
    """Return the shapes of the weight and the bias of each of these linear layers."""
    weights = {f"{layer}.weight": shape for layer, shape in layers.items()}
    return weights | {f"{layer}.bias": shape[:1] for layer, shape in layers.items()}


class BlockArchitecture(ABC):
    """A family's subclass is a dataclass that has the sizes of its releases as defaults."""

    dim: int
    kv_heads: int
    version: ClassVar[str]

    @classmethod
    @abstractmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        """Raises a KeyError for a tensor that is missing."""

    @abstractmethod
    def shapes(self) -> Shapes:
        """Return the shape of every tensor, under hydit's names."""

    @property
    @abstractmethod
    def stepped_blocks(self) -> dict[str, Block]:
        """The blocks that run at every step, by their names."""

    @property
    def prompt_blocks(self) -> dict[str, Block]:
        """The blocks that run once for a prompt."""
        return {}

    @property
    def heads(self) -> int:
        return self.dim // HEAD_DIM

    def port_sizes(self) -> dict[str, int]:
        heads = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": HEAD_DIM, "rope_dim": HEAD_DIM // 2}
        return {"dim": self.dim, **heads}

    def step_flops(self, batch: int, tokens: int) -> float:
        """Return the arithmetic of a step for the image's tokens."""
        shapes = self.shapes()
        layers = ((name, layer) for name, block in self.stepped_blocks.items() for layer in block.linears)
        of_image = {f"{name}.{layer.name}.weight" for name, layer in layers if layer.streams != ("text",)}
        matrices = sum(math.prod(shapes[name]) for name in of_image)
        return 2 * batch * tokens * (matrices + len(self.stepped_blocks) * 2 * tokens * self.dim)


def matrix_names(blocks: Mapping[str, Block]) -> list[str]:
    names = (f"{name}.{layer.name}.weight" for name, block in blocks.items() for layer in block.linears)
    return list(dict.fromkeys(names))


class Rope(NamedTuple):
    axes_dims: tuple[int, ...]
    """The channels of a head for each axis of a position."""
    theta: float

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines, [..., head_dim / 2], for positions of [..., axes]."""
        angles = []
        for axis, channels in enumerate(self.axes_dims):
            exponents = torch.arange(0, channels, 2, dtype=torch.float64, device=positions.device) / channels
            angles.append((positions[..., axis, None] / self.theta**exponents).float())
        joined = torch.cat(angles, dim=-1)
        return joined.cos(), joined.sin()

    @staticmethod
    def grid(frame: int, height: int, width: int) -> Tensor:
        """Return the positions of an image's tokens, [height * width, 3], with this `frame` on the first axis."""
        return torch.cartesian_prod(torch.tensor([frame]), torch.arange(height), torch.arange(width))


class BlockDiT(DiT, ABC):
    attached: Sequence[Weights] = ()
    is_launch_bound = False
    takes_chunks = True
    typical_batch = 1
    trt_attentions = ("fused", "split")

    def __init__(self, arch: Any, weights: Weights) -> None:
        """Queries and keys have each head's channels as two halves. Any block's matrices may be on the host."""
        self.arch = arch
        self.weights = weights
        self.sizes = arch.port_sizes()
        self._blocks: dict[str, Block] = arch.stepped_blocks | arch.prompt_blocks
        self._weights_of = {name: under(f"{name}.", weights) for name in self._blocks}
        self._kinds = {block: self._weights_of[name] for name, block in arch.stepped_blocks.items()}
        self.kernel_modules = tuple(sorted({block.function.__module__ for block in self._blocks.values()}))
        self.dtype = working_dtype_of(weights)
        self.device = _resident_tensor(weights).device

    @abstractmethod
    def condition(self, states: Sequence[Any], latent_shape: Sequence[int]) -> Any:
        """Return the conditioning with a sample for each of these encoded prompts."""

    @abstractmethod
    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Any) -> Tensor:
        """Predict the noise less the image. `latents` is [batch, channels, height, width], in the working type."""

    def step(
        self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Any, deep: Tensor | None = None
    ) -> Step:
        """There is no step cache, so `deep` goes unused."""
        velocity = self.velocity(run, latents.to(self.dtype), timestep, conditioning)
        return Step(velocity, deep=velocity.new_empty(len(velocity), 0))

    def calls(self) -> Iterator[tuple[Stage, Weights]]:
        return ((block, self._weights_of[name]) for name, block in self.arch.stepped_blocks.items())

    def block_calls(self) -> Sequence[tuple[Stage, Weights]]:
        return list(self._kinds.items())

    def fused_attentions(self, folder: Path, shape: StepShape, precisions: Collection[str]) -> Mapping[str, Attention]:
        return ranked_attentions(folder, self, shape, precisions)

    def block_matrices(self) -> Sequence[Sequence[str]]:
        return [matrix_names({name: block}) for name, block in self.arch.stepped_blocks.items()]

    def prompt_matrices(self) -> Sequence[str]:
        return matrix_names(self.arch.prompt_blocks)

    def step_memory(self, shape: StepShape) -> StepMemory:
        """At its peak a token holds both halves of a SwiGLU, and their product."""
        dim = self.sizes["dim"]
        widest = max(len(layer.tensor(weights)) for block, weights in self._kinds.items() for layer in block.linears)
        hidden = HIDDEN_COPIES * dim
        token = 3 * widest + hidden
        values = shape.seq_len * token
        if shape.chunk:
            values = shape.seq_len * (3 * dim + hidden) + shape.chunk * token
        activations = shape.batch * values * self.dtype.itemsize
        largest = max(matrix.numel() for weights in self._kinds.values() for matrix in weights.values())
        in_float32 = 4 * (largest + CHUNK_TOKENS * token)
        check = max(shape.seq_len * FLOAT32_COPIES * 4 * dim + in_float32, activations + shape.seq_len * 2 * 4 * dim)
        return StepMemory(activations, check)

    def prompt_memory(self, prompts: int, batch: int, prefix: int) -> PromptMemory:
        return PromptMemory(ENCODER_WORK, conditioning=0, graph_inputs=0)

    def place_of(self, stage: Stage, weights: Weights) -> str:
        resident = _resident_tensor(weights)
        name = next(name for name, own in self._weights_of.items() if _resident_tensor(own) is resident)
        stack, _, index = name.rpartition(".")
        return f"block {index}" if stack == BLOCKS else f"block {index} of the {stack.replace('_', ' ')}"

    def rehearse(self, run: Runner, noise: Tensor, conditioning: Any, on_step: Callable[[int, int, int], None]) -> None:
        latents = noise
        for index, (timestep, following) in enumerate(pairwise((*REHEARSED, 0))):
            on_step(index, len(REHEARSED), timestep)
            timesteps = torch.full((1,), float(timestep), device=self.device)
            of_step = self.at_timestep(conditioning, timesteps, REHEARSED)
            velocity = self.step(run, latents, timesteps, of_step).output.float()
            latents = latents + (following - timestep) / PURE_NOISE * velocity

    def streamed(self, names: Collection[str]) -> Iterator[tuple[str, Block, Weights]]:
        """Yield these blocks in turn, with their weights on the device. Each must run before the next is asked for."""
        blocks = stream_blocks([self._weights_of[name] for name in names], self.device)
        return ((name, self._blocks[name], weights) for name, weights in zip(names, blocks, strict=True))


def _resident_tensor(weights: Weights) -> Tensor:
    """A vector never leaves the device, and so tells a streamed block too."""
    return next(tensor for tensor in weights.values() if tensor.ndim == 1)
