"""Krea 2's sizes and tensors, under diffusers' names and ComfyUI's, and what its DiT does round the blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.krea2 import FAMILY
from hydit.families.single_stream.checkpoint import DIFFUSERS_BLOCK, StreamCheckpoint
from hydit.families.single_stream.dit import (
    BLOCKS,
    JoinedText,
    Rotary,
    StreamArchitecture,
    StreamDiT,
    block_names,
    block_shapes,
    count_blocks,
    grid_positions,
    in_each,
    require_text_length,
    with_biases,
)
from hydit.families.single_stream.stages import RMS_EPSILON, SIGMOID, block_stage
from hydit.stages.layers import FREQUENCIES, Weights, linear, rms_norm, timestep_embedding
from hydit.stages.stage import Runner, Shapes
from hydit.weights.naming import Naming

PATCH = 2
PATCH_VALUES = 64
ACROSS_LAYERS = "text_fusion.layerwise_blocks"
"""These attend across the encoder's layers, for each token alone."""
ACROSS_TOKENS = "text_fusion.refiner_blocks"


def _gated_block(width: int, hidden_width: int, key_heads: int) -> Shapes:
    norms = ("attention_norm1", "ffn_norm1")
    return block_shapes(width, hidden_width, key_heads, norms) | {f"{SIGMOID}.weight": (width, width)}


@dataclass(frozen=True)
class Architecture(StreamArchitecture):
    depth: int = 28
    width: int = 6144
    hidden_width: int = 16384
    key_heads: int = 12
    text_width: int = 2560
    text_hidden_width: int = 6912
    text_key_heads: int = 20
    text_layers: int = 12
    """How many of the encoder's layers it reads."""
    layerwise_depth: int = 2
    refiner_depth: int = 2

    version = "12B"

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> "Architecture":
        return cls(
            count_blocks(shapes, BLOCKS),
            *cls.block_sizes(shapes),
            *cls.block_sizes(shapes, f"{ACROSS_LAYERS}.0"),
            text_layers=shapes["text_fusion.projector.weight"][-1],
            layerwise_depth=count_blocks(shapes, ACROSS_LAYERS),
            refiner_depth=count_blocks(shapes, ACROSS_TOKENS),
        )

    @property
    def prompt_blocks(self) -> list[str]:
        return block_names(ACROSS_LAYERS, self.layerwise_depth) + block_names(ACROSS_TOKENS, self.refiner_depth)

    def shapes(self) -> Shapes:
        width = self.width
        linears: Shapes = {
            "img_in": (width, PATCH_VALUES),
            "time_embed.linear_1": (width, FREQUENCIES),
            "time_embed.linear_2": (width, width),
            "time_mod_proj": (6 * width, width),
            "txt_in.linear_1": (width, self.text_width),
            "txt_in.linear_2": (width, width),
            "final_layer.linear": (PATCH_VALUES, width),
        }
        block = _gated_block(width, self.hidden_width, self.key_heads) | {"scale_shift_table": (6, width)}
        return {
            **with_biases(linears),
            **in_each(self.stepped_blocks, block),
            **in_each(self.prompt_blocks, _gated_block(self.text_width, self.text_hidden_width, self.text_key_heads)),
            "text_fusion.projector.weight": (1, self.text_layers),
            "txt_in.norm.weight": (self.text_width,),
            "final_layer.norm.weight": (width,),
            "final_layer.scale_shift_table": (2, width),
        }


def _mlp(x: Tensor, w: Weights, name: str) -> Tensor:
    return linear(F.gelu(linear(x, w, f"{name}.linear_1"), approximate="tanh"), w, f"{name}.linear_2")


def _at_origin(count: int) -> Tensor:
    return torch.zeros(count, 3, dtype=torch.long)


class Krea2DiT(StreamDiT):
    block = block_stage(has_sigmoid=True)
    rotary = Rotary((32, 48, 48), 1000.0)

    def condition(self, states: Sequence[Tensor], shape: Sequence[int]) -> JoinedText:
        """Each of `states` is [tokens, text layers, text width]. All of the text lies at the origin."""
        require_text_length(states)
        picture = grid_positions(0, shape[-2] // PATCH, shape[-1] // PATCH)
        positions = [torch.cat([picture, _at_origin(len(state))]) for state in states]
        return JoinedText.of(list(map(self._fused, states)), positions, self.rotary)

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: JoinedText) -> Tensor:
        w = self.weights
        text, *tables = conditioning
        batch, _, height, width = latents.shape
        time = _mlp(timestep_embedding(timestep).to(self.dtype), w, "time_embed")
        shared = linear(F.gelu(time, approximate="tanh"), w, "time_mod_proj").float().view(batch, 6, -1)
        shared[:, 0::3] += 1  # These two are scales.

        patches = F.pixel_unshuffle(latents, PATCH).flatten(2).transpose(1, 2)
        x = torch.cat([linear(patches, w, "img_in"), text], dim=1)
        for block in map(self.on_device, self.arch.stepped_blocks):
            (x,) = run(self.block, block, x, shared + block["scale_shift_table"], *tables)

        scale, shift = (time.float()[:, None] + w["final_layer.scale_shift_table"]).chunk(2, dim=1)
        normed = rms_norm(x[:, : patches.shape[1]], w["final_layer.norm.weight"], RMS_EPSILON) * (1 + scale) + shift
        patches = linear(normed.to(self.dtype), w, "final_layer.linear")
        return F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (height // PATCH, width // PATCH)), PATCH)

    def _fused(self, state: Tensor) -> Tensor:
        w = self.weights
        arch = self.arch
        x = state.to(self.device, self.dtype)
        x = self.run_unmodulated(block_names(ACROSS_LAYERS, arch.layerwise_depth), x, _at_origin(arch.text_layers))
        x = (w["text_fusion.projector.weight"] @ x).transpose(0, 1)
        (x,) = self.run_unmodulated(block_names(ACROSS_TOKENS, arch.refiner_depth), x, _at_origin(len(state)))
        return _mlp(rms_norm(x, w["txt_in.norm.weight"], RMS_EPSILON).to(self.dtype), w, "txt_in")


_DIFFUSERS = {
    **DIFFUSERS_BLOCK,
    ".attention.gate.": ".attn.to_gate.",
    ".attention_norm1.": ".norm1.",
    ".ffn_norm1.": ".norm2.",
    ".feed_forward.w1.": ".ff.gate.",
    ".feed_forward.w3.": ".ff.up.",
    ".feed_forward.w2.": ".ff.down.",
}
_COMFYUI = {
    "^layers.": "^blocks.",
    "^img_in.": "^first.",
    "^time_embed.linear_1.": "^tmlp.0.",
    "^time_embed.linear_2.": "^tmlp.2.",
    "^time_mod_proj.": "^tproj.1.",
    "^txt_in.norm.weight": "^txtmlp.0.scale",
    "^txt_in.linear_1.": "^txtmlp.1.",
    "^txt_in.linear_2.": "^txtmlp.3.",
    "^text_fusion.": "^txtfusion.",
    "^final_layer.linear.": "^last.linear.",
    "^final_layer.norm.weight": "^last.norm.scale",
    "^final_layer.scale_shift_table": "^last.modulation.lin",
    ".scale_shift_table": ".mod.lin",
    ".attention.qkv.": (".attn.wq.", ".attn.wk.", ".attn.wv."),
    ".attention.out.": ".attn.wo.",
    ".attention.gate.": ".attn.gate.",
    ".attention.q_norm.weight": ".attn.qknorm.qnorm.scale",
    ".attention.k_norm.weight": ".attn.qknorm.knorm.scale",
    ".attention_norm1.weight": ".prenorm.scale",
    ".ffn_norm1.weight": ".postnorm.scale",
    ".feed_forward.w1.": ".mlp.gate.",
    ".feed_forward.w3.": ".mlp.up.",
    ".feed_forward.w2.": ".mlp.down.",
}
_FIXED_CONFIG = {
    "axes_dims_rope": list(Krea2DiT.rotary.channels),
    "rope_theta": Krea2DiT.rotary.base,
    "norm_eps": RMS_EPSILON,
}


@dataclass(frozen=True)
class Krea2Checkpoint(StreamCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = Krea2DiT
    namings = (Naming(_DIFFUSERS), Naming(_COMFYUI))
    marker = "img_in.weight"
    fixed_config = MappingProxyType(_FIXED_CONFIG)
    block_counts = MappingProxyType(
        {
            "num_layers": "depth",
            "num_layerwise_text_blocks": "layerwise_depth",
            "num_refiner_text_blocks": "refiner_depth",
        }
    )
    zero_centred = ("norm",)
    headroom = 5.4e9
