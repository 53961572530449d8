"""Qwen-Image 2.1's block, sizes and tensors, which ComfyUI names as diffusers does, and the rest of its DiT.

The text and the pictures to edit are a prefix, which sees neither the new picture nor the timestep. So its keys and
values are worked out once, and a step has one stream, the new image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.backends.attention import without_plans
from hydit.families.common.checkpoint import BlockCheckpoint
from hydit.families.common.dit import (
    BLOCKS,
    ENCODER_WORK,
    HEAD_DIM,
    BlockDiT,
    Rope,
    count_blocks,
    in_each,
)
from hydit.families.qwen_image import FAMILY
from hydit.families.single_stream import (
    DIFFUSERS_BLOCK,
    TEXT_LENGTHS,
    Layers,
    SingleStreamArchitecture,
    without_shifts,
)
from hydit.stages.block import Block, Modulation, Norm, Ops, mask_port
from hydit.stages.layers import FREQUENCIES, MASKED, attend, rms_norm, timestep_embedding
from hydit.stages.stage import Outputs, Port, PromptMemory, Runner, Shapes, StepShape
from hydit.weights.naming import Naming

CHANNELS = 64
TOKENS_PER_SLOT = 4
"""The encoder has one token for so many of a picture's latents."""
PREFIX_CHUNK = 2048  # Tokens. Several pictures to edit would otherwise take more memory than a step.

EPSILON = 1e-6
LAYERS = Layers.with_qk_norms(EPSILON)
LAYER_NORM = Norm(EPSILON)


def block(ops: Ops, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, *prefix: Tensor) -> Outputs:
    """`prefix` is the mask, the keys and the values of the prefix."""
    attention, feed_forward = Modulation.unpack(modulation)
    h = ops.norm_modulate(x, LAYER_NORM, attention)
    h = ops.linear_input(ops.attend(*ops.project_qkv(h, LAYERS.qkv, cos, sin), *prefix))
    x, h = ops.add_gated_norm_modulate(x, ops.linear(h, LAYERS.out), attention.gate, LAYER_NORM, feed_forward)
    h = ops.swiglu(h, LAYERS.gate, LAYERS.up)
    return (ops.add_gated(x, ops.linear(h, LAYERS.down), feed_forward.gate),)


_PREFIX_PORTS = (Port(name, ("batch", "prefix", "kv_heads", "head_dim")) for name in ("prefix_k", "prefix_v"))
BLOCK = Block.of_one_stream(block, LAYERS, mask_port("prefix"), *_PREFIX_PORTS)


@dataclass(frozen=True)
class Architecture(SingleStreamArchitecture):
    depth: int = 32
    dim: int = 4096
    mlp_dim: int = 12288
    kv_heads: int = 32
    text_dim: int = 4096

    version = "7B"
    block = BLOCK

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        return cls(count_blocks(shapes, BLOCKS), *cls.block_sizes(shapes), shapes["txt_in.in_layer.weight"][1])

    def port_sizes(self) -> dict[str, int]:
        """The prefix is of any length in a step, and of this one in a check on random data."""
        return super().port_sizes() | {"prefix": 128}

    def shapes(self) -> Shapes:
        dim = self.dim
        layers = {
            "img_in": (dim, CHANNELS),
            "time_text_embed.timestep_embedder.linear_1": (dim, FREQUENCIES),
            "time_text_embed.timestep_embedder.linear_2": (dim, dim),
            "txt_in.text_norm": (self.text_dim,),
            "txt_in.in_layer": (dim, self.text_dim),
            "txt_in.out_layer": (dim, dim),
            "modulation.1": (4 * dim, dim),
            "norm_out.linear": (dim, dim),
            "proj_out": (CHANNELS, dim),
        }
        blocks = in_each(self.stepped_blocks, self.block_shapes(dim, self.mlp_dim, self.kv_heads))
        return {f"{layer}.weight": shape for layer, shape in layers.items()} | blocks


class EncodedPrompt(NamedTuple):
    states: Tensor
    """The encoder's, [tokens, text_dim]."""
    is_slot: Tensor
    """For each of those, whether it stands for a part of a picture."""
    pictures: Sequence[Tensor]
    """The latents of each picture to edit, [channels, height, width]."""


class Prefixes(NamedTuple):
    """The conditioning. Samples with the same prompt share its keys and values, which are large."""

    keys: Tensor
    """[depth, prompts, prefix_len, heads, head_dim], like `values`."""
    values: Tensor
    prompt: Tensor
    """For each sample, which of those it has, [batch]."""
    attn_mask: Tensor
    """Additive attention mask, [batch, prefix_len]."""
    cos: Tensor
    """[batch, seq_len, head_dim / 2], like `sin`."""
    sin: Tensor

    def select_samples(self, index: Tensor | slice) -> "Prefixes":
        return Prefixes(self.keys, self.values, *(tensor[index] for tensor in self[2:]))

    def with_length(self, prefix_len: int) -> "Prefixes":
        """Return it with its prefix padded, or cut."""
        more = prefix_len - self.attn_mask.shape[1]
        if not more:
            return self
        keys, values = (F.pad(tensor, (0, 0, 0, 0, 0, more)) for tensor in (self.keys, self.values))
        return self._replace(keys=keys, values=values, attn_mask=F.pad(self.attn_mask, (0, more), value=MASKED))


class _Segment(NamedTuple):
    """A run of text, whose tokens see only those before them, or a picture, whose tokens all see each other."""

    x: Tensor
    positions: Tensor
    is_text: bool


def _centred_grid(frame: int, height: int, width: int) -> Tensor:
    return Rope.grid(frame, height, width) - torch.tensor([0, height - height // 2, width - width // 2])


def _attend_in_order(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[_Segment]) -> Tensor:
    attended = []
    start = 0
    for segment in segments:
        end = start + len(segment.x)
        own = q[:, start:end], k[:, :end], v[:, :end]
        if segment.is_text:
            is_seen = torch.ones(end - start, end, dtype=torch.bool, device=q.device).tril(start)
            queries, keys, values = (heads.transpose(1, 2) for heads in own)
            output = F.scaled_dot_product_attention(queries, keys, values, is_seen)
            attended.append(output.transpose(1, 2).flatten(2))
        else:
            attended.append(attend(*own))
        start = end
    return torch.cat(attended, dim=1)


class QwenImageDiT(BlockDiT):
    masks_text = True
    has_prefix = True
    rope = Rope((16, 56, 56), 10000.0)

    def token_count(self, latent_shape: Sequence[int]) -> int:
        return latent_shape[-2] * latent_shape[-1]

    def condition(self, states: Sequence[EncodedPrompt], latent_shape: Sequence[int]) -> Prefixes:
        """A prompt that is the same object as an earlier one is not worked out again."""
        distinct = list({id(state): state for state in states}.values())
        layouts = list(map(self._segments, distinct))
        lengths = torch.tensor([sum(len(segment.x) for segment in segments) for segments, _ in layouts])
        longest = int(lengths.max())
        prefix_len = next((length for length in TEXT_LENGTHS if longest <= length), longest)
        size = (self.arch.depth, len(distinct), prefix_len, self.arch.kv_heads, HEAD_DIM)
        keys, values = torch.zeros((2, *size), dtype=self.dtype, device=self.device)
        for index, (segments, _) in enumerate(layouts):
            self._fill(keys[:, index], values[:, index], segments)

        attn_mask = MASKED * (torch.arange(size[2]) >= lengths[:, None])
        positions = torch.stack([_centred_grid(frame, *latent_shape[-2:]) for _, frame in layouts])
        own = torch.arange(len(distinct), device=self.device)
        shared = Prefixes(keys, values, own, attn_mask.to(self.device), *self.rope.tables(positions.to(self.device)))
        return shared.select_samples(own[[list(map(id, distinct)).index(id(state)) for state in states]])

    def graph_conditionings(self, conditioning: Prefixes) -> Sequence[Prefixes]:
        """A graph would keep a copy of a picture's keys and values, of 2 GB."""
        if conditioning.attn_mask.shape[1] not in TEXT_LENGTHS:
            return []
        return [conditioning.with_length(length) for length in reversed(TEXT_LENGTHS)]

    def prompt_memory(self, prompts: int, batch: int, prefix: int) -> PromptMemory:
        in_block = 2 * self.arch.kv_heads * HEAD_DIM * self.dtype.itemsize  # A token's key and value.
        in_prompts = prompts * self.arch.depth * in_block
        length = max(prefix, TEXT_LENGTHS[-1])
        eager = self.step_memory(StepShape(1, length, chunk=PREFIX_CHUNK)).activations
        graph_inputs = in_prompts * sum(TEXT_LENGTHS) if length == TEXT_LENGTHS[-1] else None
        return PromptMemory(ENCODER_WORK + 2 * eager, length * (in_prompts + batch * in_block), graph_inputs)

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Prefixes) -> Tensor:
        keys, values, prompt, attn_mask, cos, sin = conditioning
        time = self._time(timestep)
        modulation = self._modulation(time)
        x = self._linear(latents.flatten(2).transpose(1, 2), "img_in")
        own = slice(None) if keys.shape[1] == len(prompt) == 1 else prompt  # A slice copies nothing.
        for (_, _, weights), k, v in zip(self.streamed(self.arch.stepped_blocks), keys, values, strict=True):
            (x,) = run(BLOCK, weights, x, modulation, cos, sin, attn_mask, k[own], v[own])
        scale = 1 + self._linear(time, "norm_out.linear")
        normed = F.layer_norm(x, x.shape[-1:], eps=EPSILON) * scale[:, None]
        return self._linear(normed, "proj_out").transpose(1, 2).reshape(latents.shape)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x.to(self.device, self.dtype), self.weights[f"{name}.weight"])

    def _time(self, timestep: Tensor) -> Tensor:
        """Return the timestep's embedding, after the SiLU that each of its readers begins with."""
        hidden = F.silu(self._linear(timestep_embedding(timestep), "time_text_embed.timestep_embedder.linear_1"))
        return F.silu(self._linear(hidden, "time_text_embed.timestep_embedder.linear_2"))

    def _modulation(self, time: Tensor) -> Tensor:
        """All blocks have the same."""
        return without_shifts(self._linear(time, "modulation.1"))

    def _segments(self, prompt: EncodedPrompt) -> tuple[list[_Segment], int]:
        """Return the prefix, and the frame that follows it. A picture takes as many frames as its longer side."""
        normed = rms_norm(prompt.states.to(self.device), self.weights["txt_in.text_norm.weight"], EPSILON)
        text = self._linear(F.gelu(self._linear(normed, "txt_in.in_layer"), approximate="tanh"), "txt_in.out_layer")
        is_slot = prompt.is_slot.tolist()
        segments = []
        start = 0
        frame = 0
        for picture in (*prompt.pictures, None):
            end = len(text) if picture is None else is_slot.index(True, start)
            if end > start:
                positions = torch.arange(frame, frame + end - start)[:, None].expand(-1, 3)
                segments.append(_Segment(text[start:end], positions, is_text=True))
                frame += end - start
            if picture is not None:
                x = self._linear(picture.flatten(1).T, "img_in")
                segments.append(_Segment(x, _centred_grid(frame, *picture.shape[1:]), is_text=False))
                frame += max(picture.shape[1:])
                start = end + len(x) // TOKENS_PER_SLOT
        return segments, frame

    def _fill(self, keys: Tensor, values: Tensor, segments: Sequence[_Segment]) -> None:
        """Run the prefix through the blocks eagerly, at timestep 0, and keep each one's keys and values."""
        x = torch.cat([segment.x for segment in segments])[None]
        cos, sin = self.rope.tables(torch.cat([segment.positions for segment in segments])[None].to(self.device))
        modulation = self._modulation(self._time(torch.zeros(1, device=self.device)))

        def attend_and_keep(index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys[index, : k.shape[1]] = k[0]
            values[index, : v.shape[1]] = v[0]
            return _attend_in_order(q, k, v, segments)

        with without_plans():
            for index, (_, _, weights) in enumerate(self.streamed(self.arch.stepped_blocks)):
                attention = partial(attend_and_keep, index)
                (x,) = BLOCK(weights, x, modulation, cos, sin, attention=attention, chunk=PREFIX_CHUNK)


_DIFFUSERS = {
    **DIFFUSERS_BLOCK,
    ".feed_forward.w1.": ".img_mlp.gate_layer.",
    ".feed_forward.w3.": ".img_mlp.proj.",
    ".feed_forward.w2.": ".img_mlp.out.",
}
_FIXED_CONFIG = {
    "patch_size": 1,
    "axes_dims_rope": list(QwenImageDiT.rope.axes_dims),
    "eps": EPSILON,
    "causal_condition": True,
}


@dataclass(frozen=True)
class QwenImageCheckpoint(BlockCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = QwenImageDiT
    namings = (Naming(_DIFFUSERS),)
    marker = "img_in.weight"
    fixed_config = MappingProxyType(_FIXED_CONFIG)
    block_counts = MappingProxyType({"num_layers": "depth"})
    zero_centred = ("text_norm",)
