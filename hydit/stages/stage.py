"""A step of a DiT is a list of stages: pure functions of weights and activations.

A backend decides how a stage runs. Because weights are arguments, one engine serves every block and checkpoint. This
module is all that a backend knows of a model.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from hydit.stages.eight_bit import matrix_product
from hydit.stages.layers import Weights, working_dtype_of

DIMENSIONS = ("batch", "tokens")
"""The only sizes of a stage's tensors that vary from one request to the next."""
KEY_BIAS = "key_bias"
"""The port, if a stage has one, of what its self-attention adds to the logits of the prompt's keys."""
PREFIX = ("prefix_k", "prefix_v")
"""The ports of those keys and their values, where they are not among the stage's rows.

The length of all three is free, so no engine can take them.
"""

WEIGHT = "weight"

Sizes = Mapping[str, int]
Shapes = dict[str, tuple[int, ...]]
Outputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Port:
    """A tensor that goes into a stage or comes out of it."""

    name: str
    shape: tuple[int | str, ...]
    """A name stands for one of DIMENSIONS, for one of the DiT's own `sizes`, or for a side of the weight of PRODUCT."""
    dtype: torch.dtype | None = None
    """None is the type of the weight `like`, or else the DiT's working type."""
    like: str | None = None
    from_noise: Callable[[Tensor], Tensor] | None = field(default=None, compare=False)
    """Turns normal noise into plausible values, for a check on random data."""

    def settled(self, sizes: Sizes, weights: Weights) -> "Port":
        """Return the port with a definite type, and with no names in its shape but DIMENSIONS."""
        if WEIGHT in weights:
            sizes = dict(zip(("outputs", "inputs"), weights[WEIGHT].shape, strict=True))
        shape = tuple(sizes.get(size, size) if isinstance(size, str) else size for size in self.shape)
        dtype = self.dtype or (weights[self.like].dtype if self.like else working_dtype_of(weights))
        return Port(self.name, shape, dtype, from_noise=self.from_noise)

    def at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name} {dtype}[{', '.join(map(str, self.shape))}]"


def weight_ports(weights: Weights) -> tuple[Port, ...]:
    return tuple(Port(name, tuple(weights[name].shape), weights[name].dtype) for name in sorted(weights))


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    function: Callable[..., Outputs]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layers: tuple[str, ...]
    """The prefixes of the weights that it reads."""
    split: "AttentionSplit | None" = None
    projections: "Projections | None" = None
    fused: str | None = None
    """Its form in Triton kernels, as "module:function". That takes its attention, or None, before the weights."""
    products: Callable[[Weights], Iterable[Tensor]] | None = None
    """Gives the matrices that its fused form multiplies by with PRODUCT, if it is given a `Runner` as `run_product`."""
    is_light: bool = False
    """Whether it does so little arithmetic that float32 costs no time."""

    def select(self, weights: Weights) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in weights.items() if name.startswith(self.layers)}

    def map_batched(self, function: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Apply `function` to the inputs that have a row for each sample, and return all of them."""
        pairs = zip(self.inputs, inputs, strict=True)
        return [function(tensor) if "batch" in port.shape else tensor for port, tensor in pairs]

    def queries_keys_values(self, run: "Runner", weights: Weights, inputs: Sequence[Tensor]) -> Outputs:
        """Run a stage that has a `split` as far as its self-attention, and return the arguments of `attend`."""
        assert self.split is not None
        others = [tensor for port, tensor in zip(self.inputs, inputs, strict=True) if port.name in (KEY_BIAS, *PREFIX)]
        return *self._run_part(run, self.split.before, weights, inputs), *others

    @property
    def hides_keys(self) -> bool:
        return any(port.name == KEY_BIAS for port in self.inputs)

    def run_split(
        self, run: "Runner", attention: Callable[..., Tensor], weights: Weights, inputs: Sequence[Tensor]
    ) -> Outputs:
        """Run the stage as its two halves, with the caller's own self-attention between them."""
        assert self.split is not None
        attended = attention(*self.queries_keys_values(run, weights, inputs))
        return self._run_part(run, self.split.after, weights, inputs, attended=attended)

    def _run_part(
        self, run: "Runner", part: "Stage", weights: Weights, inputs: Sequence[Tensor], **more: Tensor
    ) -> Outputs:
        named = {port.name: tensor for port, tensor in zip(self.inputs, inputs, strict=True)} | more
        return run(part, weights, *(named[port.name] for port in part.inputs))


def bare_product(w: Weights, x: Tensor) -> Outputs:
    """Multiply by one matrix, with no scales. TensorRT-RTX would apply those in a kernel of their own."""
    return (matrix_product(x, w[WEIGHT], working_dtype_of(w)),)


PRODUCT = Stage(
    "product",
    bare_product,
    inputs=(Port("x", ("batch", "tokens", "inputs"), like=WEIGHT),),
    outputs=(Port("y", ("batch", "tokens", "outputs")),),
    layers=(WEIGHT,),
)


class AttentionSplit(NamedTuple):
    """A stage is the same as `before`, then self-attention, then `after`, whose port `attended` takes the result."""

    before: Stage
    after: Stage


class Projections(NamedTuple):
    """A stage is the same as `function(run, attention, weights, *inputs)`, which runs `stages`."""

    stages: tuple[Stage, ...]
    function: Callable[..., Outputs]


class Runner(Protocol):
    """Runs stages. It leaves its inputs unchanged, and the caller owns its outputs."""

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs: ...


def run_eagerly(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    return stage.function(weights, *inputs)


class Conditioning(Protocol):
    """All that a step takes beside the latents and the timestep, as nested tuples of tensors."""

    def rows(self, index: Tensor | slice) -> Self:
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
    """The sizes that its stages' ports name, with `heads` and `head_size`."""
    attached: Sequence[Weights]
    """The weights of the networks that run beside it, such as a ControlNet."""
    is_captured: bool
    """Whether a step is worth a CUDA graph. One of a few long kernels is not."""
    typical_batch: int
    """The batch at which backends are timed against each other."""

    def calls(self) -> Iterator[tuple[Stage, Weights]]:
        """Yield every stage that a step may run, with the weights that it is given."""

    def typical_call(self) -> tuple[Stage, Weights]:
        """Return what a step spends most of its time in, for timing one backend or variant against another."""

    def place_of(self, stage: Stage, weights: Weights) -> str:
        """Name one of `calls` for a message, as in "block 3"."""

    def token_count(self, shape: Sequence[int]) -> int:
        """Return the number of the picture's own tokens, for latents of this shape."""

    def row_counts(self, tokens: int) -> tuple[int, ...]:
        """Return each value that the ports' `tokens` may have for a picture of so many, the least first.

        Where the prompt's tokens join the picture's, they are padded to one of a few lengths. A backend gets ready for
        all of those at once, so that a new prompt builds nothing.
        """
        return (tokens,)

    def row_count(self, tokens: int, conditioning: Any) -> int:
        """Return the one of `row_counts` that a step with this conditioning has."""
        return tokens

    def warm_up(self, run: Runner, shape: Sequence[int], rows: int) -> None:
        """Do the one-time work for one of the `row_counts` of these latents, so that no prompt has to wait for it."""
        return

    def step(
        self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Any, deep: Tensor | None = None
    ) -> Step:
        """Predict from `latents`, running each stage through `run`. `conditioning` is the family's own."""

    def rehearse(self, run: Runner, noise: Tensor, conditioning: Any, on_step: Callable[[int, int, int], None]) -> None:
        """Take a few steps from `noise` to a nearly clean picture. `on_step` gets their index, count and timestep."""
