"""A DiT of a double block and a parallel block, with a reference stream, which no family of hydit's has yet.

It is written as a family would be. `stock_model` has the same two blocks from diffusers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from diffusers.models.transformers.transformer_flux2 import Flux2SingleTransformerBlock
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock

from hydit.backends.checks import random_like
from hydit.families.common.checkpoint import BlockCheckpoint
from hydit.families.common.dit import HEAD_DIM, BlockArchitecture, BlockDiT, in_each, with_biases
from hydit.stages.block import Block, Linear, MlpLinear, Modulation, Norm, QkvLinear, stream_ports
from hydit.stages.stage import StepShape

HEADS = 2
DIM = HEADS * HEAD_DIM
EPS = 1e-6
LAYER_NORM = Norm(EPS)
STREAMS = ("text", "image", "reference")


def qkv_linear(prefix, streams, has_bias):
    norms = {name: Norm(EPS, f"{prefix}{name}.weight") for name in ("q_norm", "k_norm")}
    return QkvLinear(f"{prefix}qkv", streams, has_bias, **norms)


class Side(NamedTuple):
    """The layers of one side of the double block."""

    qkv: QkvLinear
    out: Linear
    up: Linear
    down: Linear

    @classmethod
    def of(cls, prefix, *streams):
        kinds = {"out": Linear, "up": MlpLinear, "down": Linear}
        others = (kind(f"{prefix}{name}", streams, has_bias=True) for name, kind in kinds.items())
        return cls(qkv_linear(prefix, streams, has_bias=True), *others)


TEXT = Side.of("txt.", "text")
IMAGE = Side.of("img.", "image", "reference")
SIDES = (TEXT, IMAGE, IMAGE)
QKV = qkv_linear("", STREAMS, has_bias=False)
OUT, DOWN = (Linear(name, STREAMS) for name in ("out", "down"))
GATE, UP = (MlpLinear(name, STREAMS) for name in ("gate", "up"))


def by_stream(inputs):
    return [(x, Modulation.unpack(packed), (cos, sin)) for x, packed, cos, sin in zip(*[iter(inputs)] * 4, strict=True)]


def attend_jointly(ops, projections):
    q, k, v = (torch.cat(parts, dim=1) for parts in zip(*projections, strict=True))
    return ops.attend(q, k, v).split([q.shape[1] for q, _, _ in projections], dim=1)


def double_block(ops, *inputs):
    streams = list(zip(SIDES, by_stream(inputs), strict=True))
    projections = [
        ops.project_qkv(ops.norm_modulate(x, LAYER_NORM, attention), side.qkv, *rope)
        for side, (x, (attention, _), rope) in streams
    ]
    outputs = []
    for (side, (x, (attention, mlp), _)), attended in zip(streams, attend_jointly(ops, projections), strict=True):
        branch = ops.linear(ops.linear_input(attended), side.out)
        x, h = ops.add_gated_norm_modulate(x, branch, attention.gate, LAYER_NORM, mlp)
        outputs.append(ops.add_gated(x, ops.linear(ops.gelu(h, side.up), side.down), mlp.gate))
    return tuple(outputs)


def parallel_block(ops, *inputs):
    streams = [(x, ops.norm_modulate(x, LAYER_NORM, own), own.gate, rope) for x, (own,), rope in by_stream(inputs)]
    projections = [ops.project_qkv(h, QKV, *rope) for _, h, _, rope in streams]
    outputs = []
    for (x, h, gate, _), attended in zip(streams, attend_jointly(ops, projections), strict=True):
        x = ops.add_gated(x, ops.linear(ops.linear_input(attended), OUT), gate)
        outputs.append(ops.add_gated(x, ops.linear(ops.swiglu(h, GATE, UP), DOWN), gate))
    return tuple(outputs)


def block_of(function, branches, linears):
    inputs = tuple(port for stream in STREAMS for port in stream_ports(stream, branches))
    return Block(function.__name__, function, inputs, inputs[::4], linears=linears)


BLOCKS = {
    "double.0": block_of(double_block, 2, (*TEXT, *IMAGE)),
    "parallel.0": block_of(parallel_block, 1, (QKV, OUT, GATE, UP, DOWN)),
}


class Architecture(BlockArchitecture):
    dim = DIM
    kv_heads = HEADS
    stepped_blocks = BLOCKS

    @classmethod
    def from_shapes(cls, shapes):
        return cls()

    def shapes(self):
        norms = {"q_norm.weight": (HEAD_DIM,), "k_norm.weight": (HEAD_DIM,)}
        attention = {"qkv": (3 * DIM, DIM), "out": (DIM, DIM)}
        side = with_biases(attention | {"up": (4 * DIM, DIM), "down": (DIM, 4 * DIM)}) | norms
        parallel = attention | {"gate": (3 * DIM, DIM), "up": (3 * DIM, DIM), "down": (DIM, 3 * DIM)}
        parallel = {f"{layer}.weight": shape for layer, shape in parallel.items()} | norms
        return in_each(["double.0.txt", "double.0.img"], side) | in_each(["parallel.0"], parallel)


class Conditioning(NamedTuple):
    text: torch.Tensor
    reference: torch.Tensor
    modulations: torch.Tensor
    """[batch, streams, 9, dim]: the double block's two, and the parallel block's one."""
    angles: torch.Tensor
    """[batch, seq_len, head_dim / 2]."""

    def select_samples(self, index):
        return Conditioning(*(tensor[index] for tensor in self))


class SeamDiT(BlockDiT):
    """Its latents are the image's hidden states, [batch, image, dim]."""

    def condition(self, states, latent_shape):
        return Conditioning(*(tensor.to(self.device) for tensor in states))

    def token_count(self, latent_shape):
        return latent_shape[1]

    def step_shapes(self, batch, image, reference=0):
        return [StepShape(batch, image, TEXT_LENGTH, reference)]

    def step_shape(self, latent_shape, conditioning):
        return self.step_shapes(*latent_shape[:2], conditioning.reference.shape[1])[0]

    def velocity(self, run, latents, timestep, conditioning):
        states = (conditioning.text.to(self.dtype), latents, conditioning.reference.to(self.dtype))
        angles = conditioning.angles.split([x.shape[1] for x in states], dim=1)
        for (_, block, weights), modulations in zip(
            self.streamed(BLOCKS), conditioning.modulations.split([6, 3], dim=2), strict=True
        ):
            streams = zip(states, modulations.unbind(1), angles, strict=True)
            inputs = [tensor for x, modulation, own in streams for tensor in (x, modulation, own.cos(), own.sin())]
            states = run(block, weights, *inputs)
        return states[1]


TEXT_LENGTH = 5


@dataclass(frozen=True)
class SeamCheckpoint(BlockCheckpoint):
    dit_class = SeamDiT


def stock_model():
    """Return diffusers' two blocks with random weights, and a checkpoint of the same weights."""
    double = QwenImageTransformerBlock(DIM, HEADS, HEAD_DIM, zero_cond_t=True)
    parallel = Flux2SingleTransformerBlock(DIM, HEADS, HEAD_DIM)
    for block in (double, parallel):
        block.requires_grad_(False).load_state_dict(random_like(block.state_dict(), torch.Generator().manual_seed(0)))

    attn = double.attn
    layers = {
        "double.0.txt.qkv": [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj],
        "double.0.txt.q_norm": [attn.norm_added_q],
        "double.0.txt.k_norm": [attn.norm_added_k],
        "double.0.txt.out": [attn.to_add_out],
        "double.0.txt.up": [double.txt_mlp.net[0].proj],
        "double.0.txt.down": [double.txt_mlp.net[2]],
        "double.0.img.qkv": [attn.to_q, attn.to_k, attn.to_v],
        "double.0.img.q_norm": [attn.norm_q],
        "double.0.img.k_norm": [attn.norm_k],
        "double.0.img.out": [attn.to_out[0]],
        "double.0.img.up": [double.img_mlp.net[0].proj],
        "double.0.img.down": [double.img_mlp.net[2]],
        "parallel.0.q_norm": [parallel.attn.norm_q],
        "parallel.0.k_norm": [parallel.attn.norm_k],
    }
    weights = {
        f"{name}.{kind}": torch.cat([getattr(part, kind) for part in parts])
        for name, parts in layers.items()
        for kind in parts[0].state_dict()
    }
    matrices = (*parallel.attn.to_qkv_mlp_proj.weight.chunk(3), *parallel.attn.to_out.weight.split([DIM, 3 * DIM], 1))
    for name, matrix in zip(("qkv", "gate", "up", "out", "down"), matrices, strict=True):
        weights[f"parallel.0.{name}.weight"] = matrix
    return double, parallel, SeamCheckpoint(Architecture(), weights)


def stock_case(double, parallel, image_length, reference_length):
    """Return seeded latents, the argument of `condition`, and what diffusers' blocks make of them."""
    generator = torch.Generator().manual_seed(1)
    lengths = (TEXT_LENGTH, image_length, reference_length)
    text, image, reference = (torch.randn(2, length, DIM, generator=generator) for length in lengths)
    angles = torch.randn(sum(lengths), HEAD_DIM // 2, generator=generator)
    time, time_zero = torch.randn(2, 2, DIM, generator=generator)
    of_parallel = torch.randn(2, len(STREAMS), 3 * DIM, generator=generator)

    text_freqs, image_freqs = torch.polar(torch.ones_like(angles), angles).split([TEXT_LENGTH, sum(lengths[1:])])
    is_reference = (torch.arange(sum(lengths[1:])) >= image_length).long().expand(2, -1)
    arguments = (torch.cat([image, reference], 1), text, None, torch.cat([time, time_zero]), (image_freqs, text_freqs))
    joined = torch.cat(double(*arguments, modulate_index=is_reference), dim=1)
    rope = (angles.cos().repeat_interleave(2, 1), angles.sin().repeat_interleave(2, 1))
    joined = parallel(joined, None, of_parallel.repeat_interleave(torch.tensor(lengths), dim=1), rope)

    of_double = torch.stack([double.txt_mod(time), double.img_mod(time), double.img_mod(time_zero)], dim=1)
    shift, scale, gate = torch.cat([of_double, of_parallel], dim=2).unflatten(2, (3, 3, DIM)).unbind(3)
    modulations = torch.stack([1 + scale, shift, gate], dim=3).flatten(2, 3)
    return image, (text, reference, modulations, angles.expand(2, -1, -1)), joined.split(lengths, dim=1)[1]
