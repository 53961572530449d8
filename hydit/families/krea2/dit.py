"""Krea 2's block, its sizes and tensors under diffusers' names and ComfyUI's, and the rest of its DiT."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.common.checkpoint import BlockCheckpoint
from hydit.families.common.dit import (
    BLOCKS,
    Rope,
    block_names,
    count_blocks,
    in_each,
    with_biases,
)
from hydit.families.krea2 import FAMILY
from hydit.families.single_stream import (
    DIFFUSERS_BLOCK,
    JoinedText,
    JoinedTextDiT,
    Layers,
    SingleStreamArchitecture,
)
from hydit.stages.block import Block, Linear, Modulation, Norm, Ops, mask_port
from hydit.stages.layers import FREQUENCIES, Weights, linear, rms_norm, timestep_embedding
from hydit.stages.stage import Outputs, Runner, Shapes
from hydit.weights.naming import Naming

PATCH = 2
PATCH_VALUES = 64
ACROSS_LAYERS = "text_fusion.layerwise_blocks"
"""These attend across the encoder's layers, for each token alone."""
ACROSS_TOKENS = "text_fusion.refiner_blocks"

EPSILON = 1e-5
LAYERS = Layers.with_qk_norms(EPSILON)
ATTENTION_GATE = Linear("attention.gate")
ATTENTION_NORM = Norm(EPSILON, "attention_norm1.weight")
MLP_NORM = Norm(EPSILON, "ffn_norm1.weight")


def block(ops: Ops, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, *attn_mask: Tensor) -> Outputs:
    """A sigmoid of the attention's input gates its output."""
    attention, feed_forward = Modulation.unpack(modulation)
    h = ops.norm_modulate(x, ATTENTION_NORM, attention)
    h = ops.sigmoid_gate(
        ops.attend(*ops.project_qkv(h, LAYERS.qkv, cos, sin), *attn_mask), ops.linear(h, ATTENTION_GATE)
    )
    x, h = ops.add_gated_norm_modulate(x, ops.linear(h, LAYERS.out), attention.gate, MLP_NORM, feed_forward)
    h = ops.swiglu(h, LAYERS.gate, LAYERS.up)
    return (ops.add_gated(x, ops.linear(h, LAYERS.down), feed_forward.gate),)


BLOCK = Block.of_one_stream(block, (*LAYERS, ATTENTION_GATE), mask_port("text"))


def _gated_block(dim: int, mlp_dim: int, kv_heads: int) -> Shapes:
    others = {"attention_norm1": (dim,), "ffn_norm1": (dim,), "attention.gate": (dim, dim)}
    return Architecture.block_shapes(dim, mlp_dim, kv_heads, **others)


@dataclass(frozen=True)
class Architecture(SingleStreamArchitecture):
    depth: int = 28
    dim: int = 6144
    mlp_dim: int = 16384
    kv_heads: int = 12
    text_dim: int = 2560
    text_mlp_dim: int = 6912
    text_kv_heads: int = 20
    text_layers: int = 12
    """How many of the encoder's layers it reads."""
    layerwise_depth: int = 2
    refiner_depth: int = 2

    version = "12B"
    block = BLOCK

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        return cls(
            count_blocks(shapes, BLOCKS),
            *cls.block_sizes(shapes),
            *cls.block_sizes(shapes, f"{ACROSS_LAYERS}.0"),
            text_layers=shapes["text_fusion.projector.weight"][-1],
            layerwise_depth=count_blocks(shapes, ACROSS_LAYERS),
            refiner_depth=count_blocks(shapes, ACROSS_TOKENS),
        )

    @property
    def prompt_blocks(self) -> dict[str, Block]:
        names = block_names(ACROSS_LAYERS, self.layerwise_depth) + block_names(ACROSS_TOKENS, self.refiner_depth)
        return dict.fromkeys(names, BLOCK)

    def shapes(self) -> Shapes:
        dim = self.dim
        linears: Shapes = {
            "img_in": (dim, PATCH_VALUES),
            "time_embed.linear_1": (dim, FREQUENCIES),
            "time_embed.linear_2": (dim, dim),
            "time_mod_proj": (6 * dim, dim),
            "txt_in.linear_1": (dim, self.text_dim),
            "txt_in.linear_2": (dim, dim),
            "final_layer.linear": (PATCH_VALUES, dim),
        }
        in_block = _gated_block(dim, self.mlp_dim, self.kv_heads) | {"scale_shift_table": (6, dim)}
        return {
            **with_biases(linears),
            **in_each(self.stepped_blocks, in_block),
            **in_each(self.prompt_blocks, _gated_block(self.text_dim, self.text_mlp_dim, self.text_kv_heads)),
            "text_fusion.projector.weight": (1, self.text_layers),
            "txt_in.norm.weight": (self.text_dim,),
            "final_layer.norm.weight": (dim,),
            "final_layer.scale_shift_table": (2, dim),
        }


def _mlp(x: Tensor, w: Weights, name: str) -> Tensor:
    return linear(F.gelu(linear(x, w, f"{name}.linear_1"), approximate="tanh"), w, f"{name}.linear_2")


def _at_origin(count: int) -> Tensor:
    return torch.zeros(count, 3, dtype=torch.long)


class Krea2DiT(JoinedTextDiT):
    rope = Rope((32, 48, 48), 1000.0)

    def positions(self, text_len: int, height: int, width: int) -> Tensor:
        return torch.cat([Rope.grid(0, height, width), _at_origin(text_len)])

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: JoinedText) -> Tensor:
        w = self.weights
        text, cos, sin, attn_mask = conditioning
        batch, _, height, width = latents.shape
        time = _mlp(timestep_embedding(timestep).to(self.dtype), w, "time_embed")
        shared = linear(F.gelu(time, approximate="tanh"), w, "time_mod_proj").float().view(batch, 6, -1)
        shared[:, 0::3] += 1  # These two are scales.

        patches = F.pixel_unshuffle(latents, PATCH).flatten(2).transpose(1, 2)
        x = torch.cat([linear(patches, w, "img_in"), text], dim=1)
        for _, _, weights in self.streamed(self.arch.stepped_blocks):
            (x,) = run(BLOCK, weights, x, shared + weights["scale_shift_table"], cos, sin, attn_mask)

        scale, shift = (time.float()[:, None] + w["final_layer.scale_shift_table"]).chunk(2, dim=1)
        normed = rms_norm(x[:, : patches.shape[1]], w["final_layer.norm.weight"], EPSILON) * (1 + scale) + shift
        patches = linear(normed.to(self.dtype), w, "final_layer.linear")
        return F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (height // PATCH, width // PATCH)), PATCH)

    def refine_text(self, state: Tensor) -> Tensor:
        """`state` is [tokens, text_layers, text_dim]."""
        w = self.weights
        arch = self.arch
        x = state.to(self.device, self.dtype)
        x = self.run_unmodulated(block_names(ACROSS_LAYERS, arch.layerwise_depth), x, _at_origin(arch.text_layers))
        x = (w["text_fusion.projector.weight"] @ x).transpose(0, 1)
        (x,) = self.run_unmodulated(block_names(ACROSS_TOKENS, arch.refiner_depth), x, _at_origin(len(state)))
        return _mlp(rms_norm(x, w["txt_in.norm.weight"], EPSILON).to(self.dtype), w, "txt_in")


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
    "axes_dims_rope": list(Krea2DiT.rope.axes_dims),
    "rope_theta": Krea2DiT.rope.theta,
    "norm_eps": EPSILON,
}


@dataclass(frozen=True)
class Krea2Checkpoint(BlockCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = Krea2DiT
    namings = (Naming(_DIFFUSERS), Naming(_COMFYUI))
    unread = ("last.up.", "last.down.")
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
