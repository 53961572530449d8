"""FLUX.2 klein's two blocks, its sizes and tensors under ComfyUI's names and diffusers', and the rest of its DiT."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.common.checkpoint import BlockCheckpoint
from hydit.families.common.dit import HEAD_DIM, BlockArchitecture, Rope, block_names, count_blocks, in_each
from hydit.families.flux2 import FAMILY, HIDDEN_LAYERS, TEXT_LENGTH
from hydit.families.joint_attention import (
    EPSILON,
    LAYER_NORM,
    Grid,
    Joined,
    JointDiT,
    Side,
    double_block_of,
    packed_modulation,
)
from hydit.stages.block import (
    Block,
    Linear,
    MlpLinear,
    Modulation,
    Norm,
    Ops,
    QkvLinear,
    first_half,
    mask_port,
    second_half,
    stream_ports,
)
from hydit.stages.layers import FREQUENCIES
from hydit.stages.stage import Outputs, Runner, Shapes
from hydit.weights.naming import OWN_NAMING, Naming

CHANNELS = 128
FRAMES_APART = 10
"""Reference n lies at n times this on the first axis of a position."""
DOUBLE_BLOCKS = "double_blocks"
SINGLE_BLOCKS = "single_blocks"
FINAL_MODULATION = "final_layer.adaLN_modulation.1"


def _qk_norms(prefix: str) -> dict[str, Norm]:
    return {f"{name[0]}_norm": Norm(EPSILON, f"{prefix}norm.{name}_norm.weight") for name in ("query", "key")}


def _side(prefix: str, stream: str) -> Side:
    streams = (stream,)
    return Side(
        QkvLinear(f"{prefix}_attn.qkv", streams, **_qk_norms(f"{prefix}_attn.")),  # type: ignore[arg-type]
        Linear(f"{prefix}_attn.proj", streams),
        tuple(MlpLinear(f"{prefix}_mlp.0", streams, outputs=half) for half in (first_half, second_half)),
        Linear(f"{prefix}_mlp.2", streams),
    )


DOUBLE_BLOCK = double_block_of(_side("img", "visual"), _side("txt", "text"), attrgetter("swiglu"))

# A single block's first weight is the queries, the keys and the values, and then both halves of the SwiGLU.
QKV = QkvLinear("linear1", outputs=lambda _, dim: slice(3 * dim), **_qk_norms(""))  # type: ignore[arg-type]
GATE = MlpLinear("linear1", outputs=lambda outputs, dim: slice(3 * dim, (3 * dim + outputs) // 2))
UP = MlpLinear("linear1", outputs=lambda outputs, dim: slice((3 * dim + outputs) // 2, None))
OUT = Linear("linear2")


def single_block(ops: Ops, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, attn_mask: Tensor) -> Outputs:
    """Attention and the MLP run side by side, and one layer takes both results."""
    (own,) = Modulation.unpack(modulation)
    h = ops.norm_modulate(x, LAYER_NORM, own)
    attended = ops.attend(*ops.project_qkv(h, QKV, cos, sin), attn_mask)
    h = ops.swiglu(h, GATE, UP, attended)
    return (ops.add_gated(x, ops.linear(h, OUT), own.gate),)


_PORTS = (*stream_ports("seq_len", branches=1), mask_port("masked"))
SINGLE_BLOCK = Block("single block", single_block, _PORTS, _PORTS[:1], linears=(QKV, GATE, UP, OUT))


@dataclass(frozen=True)
class Architecture(BlockArchitecture):
    depth: int = 5
    single_depth: int = 20
    dim: int = 3072
    mlp_dim: int = 9216
    text_dim: int = 2560

    @property
    def version(self) -> str:  # type: ignore[override]
        return "9B" if self.dim > Architecture.dim else "4B"

    @property
    def kv_heads(self) -> int:  # type: ignore[override]
        return self.heads

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        dim, mlp_dim = shapes[f"{DOUBLE_BLOCKS}.0.img_mlp.2.weight"]
        depths = (count_blocks(shapes, stack) for stack in (DOUBLE_BLOCKS, SINGLE_BLOCKS))
        return cls(*depths, dim=dim, mlp_dim=mlp_dim, text_dim=shapes["txt_in.weight"][1] // len(HIDDEN_LAYERS))  # type: ignore[misc]

    @property
    def stepped_blocks(self) -> dict[str, Block]:
        double = dict.fromkeys(block_names(DOUBLE_BLOCKS, self.depth), DOUBLE_BLOCK)
        return double | dict.fromkeys(block_names(SINGLE_BLOCKS, self.single_depth), SINGLE_BLOCK)

    def shapes(self) -> Shapes:
        dim = self.dim
        mlp_dim = self.mlp_dim
        norms: Shapes = {"norm.query_norm": (HEAD_DIM,), "norm.key_norm": (HEAD_DIM,)}
        attention = {"qkv": (3 * dim, dim), "proj": (dim, dim), **norms}
        mlp: Shapes = {"0": (2 * mlp_dim, dim), "2": (dim, mlp_dim)}
        double = in_each(["img_attn", "txt_attn"], attention) | in_each(["img_mlp", "txt_mlp"], mlp)
        single = {"linear1": (3 * dim + 2 * mlp_dim, dim), "linear2": (dim, dim + mlp_dim), **norms}
        layers = {
            "img_in": (dim, CHANNELS),
            "txt_in": (dim, len(HIDDEN_LAYERS) * self.text_dim),
            "time_in.in_layer": (dim, FREQUENCIES),
            "time_in.out_layer": (dim, dim),
            "double_stream_modulation_img.lin": (6 * dim, dim),
            "double_stream_modulation_txt.lin": (6 * dim, dim),
            "single_stream_modulation.lin": (3 * dim, dim),
            FINAL_MODULATION: (2 * dim, dim),
            "final_layer.linear": (CHANNELS, dim),
            **in_each(block_names(DOUBLE_BLOCKS, self.depth), double),
            **in_each(block_names(SINGLE_BLOCKS, self.single_depth), single),
        }
        return {f"{layer}.weight": shape for layer, shape in layers.items()}


class KleinDiT(JointDiT):
    rope = Rope((32, 32, 32, 32), 2000.0)

    def text_lengths(self, reference: int) -> Sequence[int]:
        return (TEXT_LENGTH,)

    def embed_text(self, states: Tensor) -> Tensor:
        return self.linear(states, "txt_in")

    def embed_references(self, tokens: Tensor) -> Tensor:
        return self.linear(tokens, "img_in")

    @staticmethod
    def positions(grids: Sequence[Grid], text_len: int, prompt: Any = None) -> tuple[Tensor, Tensor]:
        """A position is a frame, a row, a column and a place in the text."""
        visual = torch.cat([Rope.grid(FRAMES_APART * index, *grid) for index, grid in enumerate(grids)])
        return F.pad(visual, (0, 1)), F.pad(torch.arange(text_len)[:, None], (3, 0))

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Joined) -> Tensor:
        """All blocks of a kind have the same modulation, and the references have the image's."""
        text, references, cos, sin, attn_mask, _ = conditioning
        time = F.silu(self.time_embedding(timestep, "time_in.in_layer", "time_in.out_layer"))
        of_visual, of_text, of_both = (
            packed_modulation(self.linear(time, f"{name}.lin"), self.arch.dim)
            for name in ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
        )
        visual_rope, text_rope = conditioning.rope_by_stream()

        x = torch.cat([self.linear(self.tokens_of(latents), "img_in"), references], dim=1)
        for name, block, weights in self.streamed(self.arch.stepped_blocks):
            if block is DOUBLE_BLOCK:
                x, text = run(block, weights, x, of_visual, *visual_rope, text, of_text, *text_rope, attn_mask)
                continue
            if name == f"{SINGLE_BLOCKS}.0":
                x = torch.cat([x, text], dim=1)
            (x,) = run(block, weights, x, of_both, cos, sin, attn_mask)

        shift, scale = self.linear(time, FINAL_MODULATION)[:, None].chunk(2, dim=-1)
        normed = F.layer_norm(x[:, : self.token_count(latents.shape)], x.shape[-1:], eps=EPSILON)
        return self.latents_of(self.linear(normed * (1 + scale) + shift, "final_layer.linear"), latents.shape)


_IN_DOUBLE_BLOCKS = {
    "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "img_attn.proj": ("attn.to_out.0",),
    "txt_attn.proj": ("attn.to_add_out",),
    "img_attn.norm.query_norm": ("attn.norm_q",),
    "img_attn.norm.key_norm": ("attn.norm_k",),
    "txt_attn.norm.query_norm": ("attn.norm_added_q",),
    "txt_attn.norm.key_norm": ("attn.norm_added_k",),
    "img_mlp.0": ("ff.linear_in",),
    "img_mlp.2": ("ff.linear_out",),
    "txt_mlp.0": ("ff_context.linear_in",),
    "txt_mlp.2": ("ff_context.linear_out",),
}
_IN_SINGLE_BLOCKS = {
    "linear1": "to_qkv_mlp_proj",
    "linear2": "to_out",
    "norm.query_norm": "norm_q",
    "norm.key_norm": "norm_k",
}
_DIFFUSERS = {
    "^img_in.": "^x_embedder.",
    "^txt_in.": "^context_embedder.",
    "^time_in.in_layer.": "^time_guidance_embed.timestep_embedder.linear_1.",
    "^time_in.out_layer.": "^time_guidance_embed.timestep_embedder.linear_2.",
    ".lin.": ".linear.",
    f"^{FINAL_MODULATION}.": "^norm_out.linear.",
    "^final_layer.linear.": "^proj_out.",
    **{
        f"^{DOUBLE_BLOCKS}.#.{ours}.": [f"^transformer_blocks.#.{part}." for part in theirs]
        for ours, theirs in _IN_DOUBLE_BLOCKS.items()
    },
    **{
        f"^{SINGLE_BLOCKS}.#.{ours}.": f"^single_transformer_blocks.#.attn.{theirs}."
        for ours, theirs in _IN_SINGLE_BLOCKS.items()
    },
}
_FIXED_CONFIG = {
    "patch_size": 1,
    "attention_head_dim": HEAD_DIM,
    "axes_dims_rope": list(KleinDiT.rope.axes_dims),
    "rope_theta": KleinDiT.rope.theta,
    "eps": EPSILON,
    "guidance_embeds": False,
}


@dataclass(frozen=True)
class KleinCheckpoint(BlockCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = KleinDiT
    namings = (Naming(_DIFFUSERS, rolled=(FINAL_MODULATION,)), OWN_NAMING, Naming({"_norm.weight": "_norm.scale"}))
    marker = f"{SINGLE_BLOCKS}.0.norm.key_norm.weight"
    fixed_config = MappingProxyType(_FIXED_CONFIG)
    block_counts = MappingProxyType({"num_layers": "depth", "num_single_layers": "single_depth"})
