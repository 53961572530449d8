"""Qwen-Image 2.1's sizes and tensors, and what its DiT does round the blocks. ComfyUI names them as diffusers does.

The text and the pictures to edit are a prefix, which sees neither the new picture nor the timestep. So its keys and
values are worked out once, and a step has rows for the new picture alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.backends.attention import without_plans
from hydit.families.qwen_image import FAMILY
from hydit.families.single_stream.checkpoint import DIFFUSERS_BLOCK, StreamCheckpoint
from hydit.families.single_stream.dit import (
    BLOCKS,
    HEAD_SIZE,
    Rotary,
    StreamArchitecture,
    StreamDiT,
    block_shapes,
    count_blocks,
    grid_positions,
    in_each,
    without_shifts,
)
from hydit.families.single_stream.stages import LAYER_NORM_EPSILON, after_attention, before_attention, block_stage
from hydit.stages.layers import FREQUENCIES, HIDDEN, attend, rms_norm, timestep_embedding
from hydit.stages.stage import Runner, Shapes
from hydit.weights.naming import Naming

CHANNELS = 64
TOKENS_PER_SLOT = 4
"""The encoder has one token for so many of a picture's latents."""


@dataclass(frozen=True)
class Architecture(StreamArchitecture):
    depth: int = 32
    width: int = 4096
    hidden_width: int = 12288
    key_heads: int = 32
    text_width: int = 4096

    version = "7B"

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> "Architecture":
        return cls(count_blocks(shapes, BLOCKS), *cls.block_sizes(shapes), shapes["txt_in.in_layer.weight"][1])

    def shapes(self) -> Shapes:
        width = self.width
        layers = {
            "img_in": (width, CHANNELS),
            "time_text_embed.timestep_embedder.linear_1": (width, FREQUENCIES),
            "time_text_embed.timestep_embedder.linear_2": (width, width),
            "txt_in.text_norm": (self.text_width,),
            "txt_in.in_layer": (width, self.text_width),
            "txt_in.out_layer": (width, width),
            "modulation.1": (4 * width, width),
            "norm_out.linear": (width, width),
            "proj_out": (CHANNELS, width),
        }
        blocks = in_each(self.stepped_blocks, block_shapes(width, self.hidden_width, self.key_heads, norms=()))
        return {f"{layer}.weight": shape for layer, shape in layers.items()} | blocks


class EncodedPrompt(NamedTuple):
    states: Tensor
    """The encoder's, [tokens, text width]."""
    is_slot: Tensor
    """For each of those, whether it stands for a part of a picture."""
    pictures: Sequence[Tensor]
    """The latents of each picture to edit, [channels, height, width]."""


class Prefixes(NamedTuple):
    """The conditioning. Samples with the same prompt share its keys and values, which are large."""

    keys: Tensor
    """[depth, prompts, length, heads, head size], like `values`."""
    values: Tensor
    prompt: Tensor
    """For each sample, which of those it has. The next three have a row for each sample too."""
    key_bias: Tensor
    cos: Tensor
    sin: Tensor

    def rows(self, index: Tensor | slice) -> "Prefixes":
        return Prefixes(self.keys, self.values, *(tensor[index] for tensor in self[2:]))


class _Segment(NamedTuple):
    """A run of text, whose tokens see only those before them, or a picture, whose tokens all see each other."""

    x: Tensor
    positions: Tensor
    is_text: bool


def _centred_grid(place: int, height: int, width: int) -> Tensor:
    return grid_positions(place, height, width) - torch.tensor([0, height - height // 2, width - width // 2])


def _attend_in_order(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[_Segment]) -> Tensor:
    attended = []
    start = 0
    for segment in segments:
        end = start + len(segment.x)
        own = q[:, start:end], k[:, :end], v[:, :end]
        if segment.is_text:
            is_seen = torch.ones(end - start, end, dtype=torch.bool, device=q.device).tril(start)
            queries, keys, values = (heads.transpose(1, 2) for heads in own)
            mixed = F.scaled_dot_product_attention(queries, keys, values, is_seen)
            attended.append(mixed.transpose(1, 2).flatten(2))
        else:
            attended.append(attend(*own))
        start = end
    return torch.cat(attended, dim=1)


class QwenImageDiT(StreamDiT):
    block = block_stage(has_prefix=True)
    rotary = Rotary((16, 56, 56), 10000.0)

    def token_count(self, shape: Sequence[int]) -> int:
        return shape[-2] * shape[-1]

    def row_counts(self, tokens: int) -> tuple[int, ...]:
        return (tokens,)

    def condition(self, states: Sequence[EncodedPrompt], shape: Sequence[int]) -> Prefixes:
        """A prompt that is the same object as an earlier one is not worked out again."""
        distinct = list({id(state): state for state in states}.values())
        layouts = list(map(self._segments, distinct))
        lengths = torch.tensor([sum(len(segment.x) for segment in segments) for segments, _ in layouts])
        size = (self.arch.depth, len(distinct), int(lengths.max()), self.arch.key_heads, HEAD_SIZE)
        keys, values = torch.zeros((2, *size), dtype=self.dtype, device=self.device)
        for index, (segments, _) in enumerate(layouts):
            self._fill(keys[:, index], values[:, index], segments)

        key_bias = HIDDEN * (torch.arange(size[2]) >= lengths[:, None])
        positions = torch.stack([_centred_grid(place, *shape[-2:]) for _, place in layouts])
        own = torch.arange(len(distinct), device=self.device)
        shared = Prefixes(keys, values, own, key_bias.to(self.device), *self.rotary.tables(positions.to(self.device)))
        return shared.rows(own[[list(map(id, distinct)).index(id(state)) for state in states]])

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Prefixes) -> Tensor:
        keys, values, prompt, key_bias, cos, sin = conditioning
        time = self._time(timestep)
        modulation = self._modulation(time)
        x = self._linear(latents.flatten(2).transpose(1, 2), "img_in")
        for index, block in enumerate(map(self.on_device, self.arch.stepped_blocks)):
            (x,) = run(self.block, block, x, modulation, cos, sin, key_bias, keys[index][prompt], values[index][prompt])
        scale = 1 + self._linear(time, "norm_out.linear")
        normed = F.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPSILON) * scale[:, None]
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
        """Return the prefix, and the place that follows it. A picture takes as many places as its longer side."""
        normed = rms_norm(prompt.states.to(self.device), self.weights["txt_in.text_norm.weight"], LAYER_NORM_EPSILON)
        text = self._linear(F.gelu(self._linear(normed, "txt_in.in_layer"), approximate="tanh"), "txt_in.out_layer")
        is_slot = prompt.is_slot.tolist()
        segments = []
        start = 0
        place = 0
        for picture in (*prompt.pictures, None):
            end = len(text) if picture is None else is_slot.index(True, start)
            if end > start:
                positions = torch.arange(place, place + end - start)[:, None].expand(-1, 3)
                segments.append(_Segment(text[start:end], positions, is_text=True))
                place += end - start
            if picture is not None:
                x = self._linear(picture.flatten(1).T, "img_in")
                segments.append(_Segment(x, _centred_grid(place, *picture.shape[1:]), is_text=False))
                place += max(picture.shape[1:])
                start = end + len(x) // TOKENS_PER_SLOT
        return segments, place

    def _fill(self, keys: Tensor, values: Tensor, segments: Sequence[_Segment]) -> None:
        """Run the prefix through the blocks eagerly, at timestep 0, and keep each one's keys and values."""
        x = torch.cat([segment.x for segment in segments])[None]
        cos, sin = self.rotary.tables(torch.cat([segment.positions for segment in segments]).to(self.device))
        modulation = self._modulation(self._time(torch.zeros(1, device=self.device)))
        with without_plans():
            for index, block in enumerate(map(self.on_device, self.arch.stepped_blocks)):
                q, k, v = before_attention(block, x, modulation, cos, sin)
                keys[index, : k.shape[1]] = k[0]
                values[index, : v.shape[1]] = v[0]
                (x,) = after_attention(block, x, modulation, _attend_in_order(q, k, v, segments))


_DIFFUSERS = {
    **DIFFUSERS_BLOCK,
    ".feed_forward.w1.": ".img_mlp.gate_layer.",
    ".feed_forward.w3.": ".img_mlp.proj.",
    ".feed_forward.w2.": ".img_mlp.out.",
}
_FIXED_CONFIG = {
    "patch_size": 1,
    "axes_dims_rope": list(QwenImageDiT.rotary.channels),
    "eps": LAYER_NORM_EPSILON,
    "causal_condition": True,
}


@dataclass(frozen=True)
class QwenImageCheckpoint(StreamCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = QwenImageDiT
    namings = (Naming(_DIFFUSERS),)
    marker = "img_in.weight"
    fixed_config = MappingProxyType(_FIXED_CONFIG)
    block_counts = MappingProxyType({"num_layers": "depth"})
    zero_centred = ("text_norm",)
    headroom = 6.5e9  # It includes the keys and values of one picture to edit.
