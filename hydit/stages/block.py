"""A block that is written once, and its operations as PyTorch does them. `backends.fused.ops` has Triton's.

Hidden states are [batch, seq_len, dim]. A block names its layers, and the operations look up their weights.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.stages.chunks import ChunkedOps, joined_streams
from hydit.stages.layers import MASKED, Weights, apply_rope, attend, rms_norm
from hydit.stages.quantization import INT8, group_size, matmul, quantize_tokens
from hydit.stages.stage import MATMUL, WEIGHT, Attention, Outputs, Port, Runner, Stage


class Norm(NamedTuple):
    eps: float
    rms_weight: str | None = None
    """The name of the weight of an RMS norm. None makes it a layer norm with no weights."""


def all_outputs(outputs: int, inputs: int) -> slice:
    return slice(None)


def first_half(outputs: int, inputs: int) -> slice:
    return slice(outputs // 2)


def second_half(outputs: int, inputs: int) -> slice:
    return slice(outputs // 2, None)


@dataclass(frozen=True)
class Linear:
    """A linear layer of a block, which INT8 quantises."""

    name: str
    streams: tuple[str, ...] = ("seq_len",)
    """The sizes of a `StepShape` that are the lengths of its inputs."""
    has_bias: bool = False
    outputs: Callable[[int, int], slice] = all_outputs
    """Where checkpoints fuse several layers into one weight, this gives its rows from that weight's shape."""

    def tensor(self, weights: Weights, kind: str = WEIGHT) -> Tensor:
        """Return its weight, its bias or its channel_scale."""
        if self.outputs is all_outputs:
            return weights[f"{self.name}.{kind}"]
        rows = self.outputs(*weights[f"{self.name}.{WEIGHT}"].shape)
        return weights[f"{self.name}.{kind}"][rows]

    def slices(self, weight: Tensor) -> Sequence[Tensor]:
        """Split the weight by its outputs, for engines. TensorRT-RTX is faster with one that stays in the cache."""
        return [weight]


class MlpLinear(Linear):
    """The first layer of an MLP."""

    def slices(self, weight: Tensor) -> Sequence[Tensor]:
        wanted = 2 * weight.element_size()
        groups = len(weight) // group_size(len(weight))
        return weight.chunk(math.gcd(wanted, groups))  # Each slice has whole groups.


@dataclass(frozen=True, kw_only=True)
class QkvLinear(Linear):
    """The fused projection to queries, keys and values. The queries are as wide as its input."""

    q_norm: Norm
    k_norm: Norm

    def slices(self, weight: Tensor) -> Sequence[Tensor]:
        return weight.split(qkv_dims(weight.shape))


def qkv_dims(weight_shape: Sequence[int]) -> list[int]:
    outputs, q_dim = weight_shape
    kv_dim = (outputs - q_dim) // 2
    return [q_dim, kv_dim, kv_dim]


class BySet(NamedTuple):
    """A vector of a modulation that differs between the tokens of one stream."""

    table: Tensor
    """[batch, sets * dim]."""
    sets: Tensor
    """Which of those each token takes, [batch, seq_len, 1], in float32."""


Vector = Tensor | BySet


class Modulation(NamedTuple):
    """That of one residual branch. Each is [batch, dim] in float32, or a `BySet`."""

    scale: Vector
    shift: Vector
    gate: Vector

    @classmethod
    def unpack(cls, packed: Tensor, sets: Tensor | None = None) -> list["Modulation"]:
        """`packed` is [batch, 3 * branches, dim], or with `sets` [batch, 3 * branches, sets, dim]."""
        vectors = [vector if sets is None else BySet(vector.flatten(1), sets) for vector in packed.unbind(dim=1)]
        return [cls(*vectors[start : start + 3]) for start in range(0, len(vectors), 3)]


def _for_tokens(vector: Vector, dim: int) -> Tensor:
    if isinstance(vector, BySet):
        return vector.table.unflatten(1, (-1, dim)).gather(1, vector.sets.long().expand(-1, -1, dim))
    return vector[:, None]


class LinearInput(NamedTuple):
    values: Tensor
    """[batch, seq_len, inputs]. In a quantised block they are rotated, and in INT8."""
    token_scale: Tensor | None = None
    """[batch, seq_len, 1], in a quantised block."""


class LinearOutput(NamedTuple):
    """It stands for `cat(slices) * token_scale * channel_scale + bias`, which its reader works out in passing."""

    slices: tuple[Tensor, ...]
    """Each is [batch, seq_len, some of the outputs]."""
    token_scale: Tensor | None = None
    channel_scale: Tensor | None = None
    bias: Tensor | None = None


class Projection(NamedTuple):
    """The arguments of `project_qkv`."""

    x: LinearInput
    layer: QkvLinear
    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class Ops:
    """The operations for one call of a block."""

    weights: Weights
    dtype: torch.dtype
    is_quantized: bool
    attend: Attention
    """It does what `layers.attend` does."""
    run: Runner | None
    """If given, it does each matmul, as the stage MATMUL."""

    def linear_input(self, x: Tensor) -> LinearInput:
        return LinearInput(*quantize_tokens(x)) if self.is_quantized else LinearInput(x)

    def linear(self, x: LinearInput, layer: Linear) -> LinearOutput:
        weight = layer.tensor(self.weights)
        if self.run:
            slices = tuple(self.run(MATMUL, {WEIGHT: part}, x.values)[0] for part in layer.slices(weight))
        else:
            slices = (matmul(x.values, weight, self.dtype),)
        channel_scale = layer.tensor(self.weights, "channel_scale") if self.is_quantized else None
        return LinearOutput(slices, x.token_scale, channel_scale, self._bias(layer))

    def norm_modulate(self, x: Tensor, norm: Norm, modulation: Modulation) -> LinearInput:
        dim = x.shape[-1]
        modulated = self._norm(x, norm) * _for_tokens(modulation.scale, dim) + _for_tokens(modulation.shift, dim)
        return self.linear_input(modulated.to(self.dtype))

    def project_qkv(self, x: LinearInput, layer: QkvLinear, cos: Tensor, sin: Tensor) -> Outputs:
        """Return q, k and v as `attend` takes them. The first two get their norms, and then RoPE.

        `cos` and `sin` are [batch, seq_len, head_dim / 2].
        """
        dims = qkv_dims(layer.tensor(self.weights).shape)
        parts = self._value(self.linear(x, layer)).split(dims, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, 2 * cos.shape[-1])) for part in parts)
        q = apply_rope(self._norm(q, layer.q_norm), cos, sin).to(self.dtype)
        k = apply_rope(self._norm(k, layer.k_norm), cos, sin).to(self.dtype)
        return q, k, v

    def project_joined_qkv(self, streams: Sequence[Projection]) -> Outputs:
        """Return q, k and v with the tokens of one stream after those of another."""
        return joined_streams([self.project_qkv(*stream) for stream in streams])

    def sigmoid_gate(self, x: Tensor, gate: LinearOutput) -> LinearInput:
        """It may overwrite `x`."""
        return self.linear_input(x * self._value(gate).sigmoid())

    def swiglu(self, x: LinearInput, gate: Linear, up: Linear, leading: Tensor | None = None) -> LinearInput:
        """The channels of `leading` go before the result's, for a layer that takes both."""
        activated = F.silu(self._value(self.linear(x, gate))) * self._value(self.linear(x, up))
        return self.linear_input(activated if leading is None else torch.cat([leading, activated], dim=-1))

    def gelu(self, x: LinearInput, up: Linear) -> LinearInput:
        return self.linear_input(F.gelu(self._value(self.linear(x, up)), approximate="tanh"))

    def add_gated(self, x: Tensor, branch: LinearOutput, gate: Vector, branch_norm: Norm | None = None) -> Tensor:
        """Return `x + branch_norm(branch) * gate`."""
        added = self._value(branch)
        if branch_norm:
            added = self._norm(added, branch_norm)
        return x + (added * _for_tokens(gate, x.shape[-1])).to(self.dtype)

    def add_gated_norm_modulate(
        self,
        x: Tensor,
        branch: LinearOutput,
        gate: Vector,
        norm: Norm,
        modulation: Modulation,
        branch_norm: Norm | None = None,
    ) -> tuple[Tensor, LinearInput]:
        """End one branch and begin the next, which a kernel can do in one pass."""
        x = self.add_gated(x, branch, gate, branch_norm)
        return x, self.norm_modulate(x, norm, modulation)

    def _bias(self, layer: Linear) -> Tensor | None:
        return layer.tensor(self.weights, "bias") if layer.has_bias else None

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.rms_weight:
            return rms_norm(x, self.weights[norm.rms_weight], norm.eps)
        return F.layer_norm(x.float(), x.shape[-1:], eps=norm.eps)

    def _value(self, output: LinearOutput) -> Tensor:
        y = torch.cat(output.slices, dim=-1) if len(output.slices) > 1 else output.slices[0]
        y = y.to(self.dtype)
        if output.token_scale is not None and output.channel_scale is not None:
            y = (y * output.token_scale).mul_(output.channel_scale).to(self.dtype)
        return y if output.bias is None else y + output.bias


@dataclass(frozen=True, eq=False, kw_only=True)
class Block(Stage):
    """Its `function` takes `Ops` in the place of the weights. Its first input is hidden states."""

    linears: tuple[Linear, ...]

    @classmethod
    def of_one_stream(cls, function: Callable[..., Outputs], linears: tuple[Linear, ...], *text_ports: Port) -> "Block":
        """It has two residual branches. `text_ports` are the further arguments of `attend`."""
        x, *others = stream_ports("seq_len", branches=2)
        return cls("block", function, inputs=(x, *others, *text_ports), outputs=(x,), linears=linears)

    def __call__(
        self,
        weights: Weights,
        /,
        *inputs: Tensor,
        ops: type[Ops] = Ops,
        attention: Attention | None = None,
        run: Runner | None = None,
        chunk: int = 0,
    ) -> Outputs:
        """`chunk` is as in a `StepShape`."""
        is_quantized = weights[f"{self.linears[0].name}.weight"].dtype == INT8.dtype
        own = ops(weights, inputs[0].dtype, is_quantized, attention or attend, run)
        return self.function(ChunkedOps(own, chunk) if chunk else own, *inputs)


def run_in_chunks(chunk: int, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    """Run a stage eagerly, and in chunks if it is a `Block`."""
    return stage(weights, *inputs, chunk=chunk) if isinstance(stage, Block) else stage(weights, *inputs)


def stream_ports(stream: str, branches: int, sets: int = 1) -> tuple[Port, ...]:
    """Return a stream's hidden states, its packed `Modulation` for so many branches, and its RoPE's tables."""
    modulation = ("batch", 3 * branches, sets, "dim") if sets > 1 else ("batch", 3 * branches, "dim")
    return (
        Port("x", ("batch", stream, "dim")),
        Port("modulation", modulation, torch.float32, from_noise=lambda noise: 0.5 + noise / 4),
        Port("cos", ("batch", stream, "rope_dim"), torch.float32, from_noise=torch.cos),
        Port("sin", ("batch", stream, "rope_dim"), torch.float32, from_noise=torch.sin),
    )


def sets_port(stream: str, sets: int) -> Port:
    """Return the port of the `sets` of a `BySet`."""
    return Port("sets", ("batch", stream, 1), torch.float32, from_noise=lambda noise: (8 * noise).floor() % sets)


def mask_port(length: str) -> Port:
    return Port("attn_mask", ("batch", length), torch.float32, from_noise=lambda noise: MASKED * (noise > 0))
