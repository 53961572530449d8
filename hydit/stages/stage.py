"""A step of a DiT is a list of stages: pure functions of weights and activations.

A backend decides how a stage runs. Because weights are arguments, one engine serves every block and checkpoint. This
module and `block` are all that a backend knows of a model.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from hydit.stages.layers import Weights, working_dtype_of
from hydit.stages.quantization import matmul

DIMENSIONS = ("batch", "seq_len")
"""The only sizes of an engine's tensors that vary from one request to the next."""
WEIGHT = "weight"
REFERENCE_STEP = 512
"""References are padded until they and the image are a multiple of so many tokens, so that photos share engines."""

Sizes = Mapping[str, int]
Shapes = dict[str, tuple[int, ...]]
Outputs = tuple[Tensor, ...]
Attention = Callable[..., Tensor]
LateWeights = Callable[[Sequence[str]], Iterator[Tensor]]
"""Yields these of a checkpoint's `late_names` on the device, one at a time, with their LoRAs."""


class StepShape(NamedTuple):
    """A step's batch, and the tokens of each of its streams, with any padding."""

    batch: int
    image: int
    text: int = 0
    reference: int = 0
    chunk: int = 0
    """If it is not 0, a `Block`'s linear layers take so many tokens at a time."""

    @property
    def seq_len(self) -> int:
        """The length of all streams together."""
        return self.image + self.text + self.reference

    @property
    def sizes(self) -> Sizes:
        """Return its fields, and the lengths that follow from them."""
        step = REFERENCE_STEP if self.reference else 1
        return {
            **self._asdict(),
            "seq_len": self.seq_len,
            "visual": self.image + self.reference,
            "masked": self.text + min(self.reference, REFERENCE_STEP),  # The last keys, with all the padding.
            # These two are for blocks that one of them passes through by itself.
            "image_alone": self.image + -self.image % step,
            "reference_alone": self.reference + -self.reference % step,
        }

    def matmul_lengths(self, stream: str) -> set[int]:
        """Return the numbers of tokens that a linear layer meets, whose input is one of `sizes` long."""
        length = self.sizes[stream]
        return ({min(length, self.chunk), length % self.chunk} if self.chunk else {length}) - {0}


class StepMemory(NamedTuple):
    """Estimates in bytes, beside the weights."""

    activations: float
    check: float
    """What the check against float32 takes in their place."""


class PromptMemory(NamedTuple):
    """Estimates in bytes."""

    work: float
    """While the prompts are encoded."""
    conditioning: float
    graph_inputs: float | None
    """The copies of the conditioning that graphs keep. None says that a step with it has no graph."""


@dataclass(frozen=True)
class Port:
    """A tensor that goes into a stage or comes out of it."""

    name: str
    shape: tuple[int | str, ...]
    """A name stands for one of the `sizes` of a step or of the DiT, or for a side of the weight of MATMUL."""
    dtype: torch.dtype | None = None
    """None is the type of the weight `like`, or else the DiT's working type."""
    like: str | None = None
    from_noise: Callable[[Tensor], Tensor] | None = field(default=None, compare=False)
    """Turns normal noise into plausible values, for a check on random data."""

    def settled(self, sizes: Sizes, weights: Weights, working: torch.dtype | None = None) -> "Port":
        """Return the port with a definite type, and with no names in its shape but a step's.

        `working` is the DiT's type. The weights tell it, unless they are those of a `Block` in INT8.
        """
        if WEIGHT in weights:
            sizes = dict(zip(("outputs", "inputs"), weights[WEIGHT].shape, strict=True))
        shape = tuple(sizes.get(size, size) if isinstance(size, str) else size for size in self.shape)
        dtype = self.dtype or (weights[self.like].dtype if self.like else working or working_dtype_of(weights))
        return Port(self.name, shape, dtype, from_noise=self.from_noise)

    def at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name} {dtype}[{', '.join(map(str, self.shape))}]"


def weight_ports(weights: Weights) -> tuple[Port, ...]:
    return tuple(Port(name, tuple(weights[name].shape), weights[name].dtype) for name in sorted(weights))


class Form(NamedTuple):
    """Another way to run a stage: `function(run, attention, weights, *inputs)`, which runs `stages` through `run`."""

    stages: tuple["Stage", ...]
    function: Callable[..., Outputs]


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    function: Callable[..., Outputs]
    """It takes the weights, and then the inputs."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layers: tuple[str, ...] = ("",)
    """The prefixes of the weights that it reads."""
    forms: Mapping[str, Form] = field(default_factory=dict)
    """For each value of --trt-attention that takes its attention out of the engine."""
    fused: str | None = None
    """Its form in Triton kernels, as "module:function". That takes its attention, or None, before the weights."""
    is_light: bool = False
    """Whether it does so little arithmetic that float32 costs no time."""

    def __call__(self, weights: Weights, /, *inputs: Tensor) -> Outputs:
        """Run it eagerly."""
        return self.function(weights, *inputs)

    def is_idle(self, shape: StepShape) -> bool:
        """Return whether a step of this shape has no tokens for it."""
        return any(shape.sizes.get(str(size)) == 0 for size in self.inputs[0].shape)

    def select(self, weights: Weights) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in weights.items() if name.startswith(self.layers)}

    def map_batched(self, function: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Apply `function` to the inputs that have a batch axis, and return all of them."""
        pairs = zip(self.inputs, inputs, strict=True)
        return [function(tensor) if "batch" in port.shape else tensor for port, tensor in pairs]


def bare_matmul(w: Weights, x: Tensor) -> Outputs:
    """Multiply by one matrix, with no scales and no bias. TensorRT-RTX would apply those in a kernel of their own."""
    return (matmul(x, w[WEIGHT], working_dtype_of(w)),)


MATMUL = Stage(
    "matmul",
    bare_matmul,
    inputs=(Port("x", ("batch", "seq_len", "inputs"), like=WEIGHT),),
    outputs=(Port("y", ("batch", "seq_len", "outputs")),),
)


class Runner(Protocol):
    """Runs stages. It leaves its inputs unchanged, and the caller owns its outputs."""

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs: ...


def run_eagerly(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    return stage(weights, *inputs)


class Conditioning(Protocol):
    """All that a step takes beside the latents and the timestep, as nested tuples of tensors."""

    def select_samples(self, index: Tensor | slice) -> Self:
        """Return the conditioning of these samples alone."""


class Step(NamedTuple):
    output: Tensor
    """The prediction, in the shape of the latents. Any further channels are not used."""
    deep: Tensor
    """What a later step can take in the place of the deep blocks' result."""


class DiT(Protocol):
    """A family's transformer: its weights, and the order in which a step calls the stages."""

    weights: Weights
    dtype: torch.dtype
    device: torch.device
    sizes: Sizes
    """The sizes that its stages' ports name, with `heads` and `head_dim`."""
    attached: Sequence[Weights]
    """The weights of the networks that run beside it, such as a ControlNet."""
    is_launch_bound: bool
    """Whether its kernels are so short that even a lone picture repays a CUDA graph."""
    takes_chunks: bool
    """Whether it heeds the `chunk` of a `StepShape`."""
    typical_batch: int
    """The batch at which backends are timed against each other."""
    trt_attentions: tuple[str, ...]
    """The values of --trt-attention that it takes."""
    kernel_modules: tuple[str, ...]
    """The family's modules and packages whose code decides what `fa` computes."""
    masks_text: bool = False
    """Whether its self-attention takes an `attn_mask`."""
    has_prefix: bool = False
    """Whether its self-attention takes a `prefix`, whose length differs with each prompt."""

    def calls(self) -> Iterator[tuple[Stage, Weights]]:
        """Yield every stage that a step may run, with the weights that it is given."""

    def block_calls(self) -> Sequence[tuple[Stage, Weights]]:
        """Return one of `calls` for each kind of block. Backends and variants are timed on these."""

    def fused_attentions(
        self, folder: Path, shape: StepShape, precisions: Collection[str]
    ) -> Mapping[str, Attention | None]:
        """Return the kernels that can do its attention beside Triton's, fastest first. `folder` is the engines'.

        `precisions` are those of `Settings.attention_precisions`.
        """

    def block_matrices(self) -> Sequence[Sequence[str]]:
        """Return the names of each block's large weights, in the order of a step. They may lie on the host."""

    def prompt_matrices(self) -> Sequence[str]:
        """Return the names of the large weights that no step reads. They may lie on the host too."""

    def step_memory(self, shape: StepShape) -> StepMemory:
        """Estimate it for a backend with fused kernels."""

    def prompt_memory(self, prompts: int, batch: int, prefix: int) -> PromptMemory:
        """`prefix` is about the most tokens that one of the prompts has, with its pictures to edit."""

    def graph_conditionings(self, conditioning: Any) -> Sequence[Any]:
        """Return it at each length of text that gets a graph, the longest first. One that is too long gets none."""
        return [conditioning]

    def place_of(self, stage: Stage, weights: Weights) -> str:
        """Name one of `calls` for a message, as in "block 3"."""

    def token_count(self, latent_shape: Sequence[int]) -> int:
        """Return the number of the image's tokens, before any padding."""

    def step_shapes(self, batch: int, image: int, reference: int = 0) -> Sequence[StepShape]:
        """Return each shape that a step may have with so many tokens of images, the shortest first.

        A text stream is padded to one of a few lengths. A backend gets ready for all of those at once, so that a new
        prompt builds nothing.
        """
        return [StepShape(batch, image, reference=reference)]

    def step_shape(self, latent_shape: Sequence[int], conditioning: Any) -> StepShape:
        """Return the one of `step_shapes` that a step with this conditioning has."""
        return StepShape(latent_shape[0], self.token_count(latent_shape))

    def warm_up(self, run: Runner, shape: StepShape) -> None:
        """Do the one-time work for one of `step_shapes`, so that no prompt has to wait for it."""
        return

    def use_late_weights(self, read: LateWeights) -> None:
        """It is called once the DiT is loaded, and whenever its weights have changed."""
        return

    def at_timestep(self, conditioning: Any, timesteps: Tensor, schedule: Sequence[float]) -> Any:
        """Return the conditioning with all that a step at these timesteps needs from the host.

        `schedule` has the timesteps of the whole run, as far as they are known.
        """
        return conditioning

    def guide(self, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Return the guided prediction from those of the two branches."""
        return negative + scale * (positive - negative)

    def step(
        self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Any, deep: Tensor | None = None
    ) -> Step:
        """Predict from `latents`, running each stage through `run`. `conditioning` is the family's own."""

    def rehearse(self, run: Runner, noise: Tensor, conditioning: Any, on_step: Callable[[int, int, int], None]) -> None:
        """Take a few steps from `noise` to a nearly clean picture. `on_step` gets their index, count and timestep."""
