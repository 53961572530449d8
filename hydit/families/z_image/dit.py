"""Z-Image's block, its sizes and tensors under ComfyUI's names and diffusers', and the rest of its DiT."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.common.checkpoint import BlockCheckpoint
from hydit.families.common.dit import (
    BLOCKS,
    PURE_NOISE,
    Rope,
    block_names,
    count_blocks,
    in_each,
    with_biases,
)
from hydit.families.single_stream import (
    JoinedText,
    JoinedTextDiT,
    Layers,
    SingleStreamArchitecture,
    without_shifts,
)
from hydit.families.z_image import FAMILY
from hydit.stages.block import Block, Modulation, Norm, Ops, mask_port
from hydit.stages.layers import FREQUENCIES, MASKED, linear, mlp, rms_norm, timestep_embedding
from hydit.stages.stage import Outputs, Runner, Shapes, StepShape
from hydit.weights.naming import OWN_NAMING, Naming

PATCH = 2
PATCH_VALUES = 64
TIME_WIDTH = 256
TIME_HIDDEN = 1024
FINAL_EPSILON = 1e-6
MULTIPLE = 32
"""The text and the image are each padded to a multiple of this with a learned token, which is attended to."""
NOISE_REFINER = "noise_refiner"

EPSILON = 1e-5
LAYERS = Layers.with_qk_norms(EPSILON)
ATTENTION_NORM = Norm(EPSILON, "attention_norm1.weight")
ATTENTION_OUTPUT_NORM = Norm(EPSILON, "attention_norm2.weight")
MLP_NORM = Norm(EPSILON, "ffn_norm1.weight")
MLP_OUTPUT_NORM = Norm(EPSILON, "ffn_norm2.weight")


def block(ops: Ops, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, *attn_mask: Tensor) -> Outputs:
    """Each branch has an RMS norm before it and after it."""
    attention, feed_forward = Modulation.unpack(modulation)
    h = ops.norm_modulate(x, ATTENTION_NORM, attention)
    h = ops.linear_input(ops.attend(*ops.project_qkv(h, LAYERS.qkv, cos, sin), *attn_mask))
    x, h = ops.add_gated_norm_modulate(
        x, ops.linear(h, LAYERS.out), attention.gate, MLP_NORM, feed_forward, ATTENTION_OUTPUT_NORM
    )
    h = ops.swiglu(h, LAYERS.gate, LAYERS.up)
    return (ops.add_gated(x, ops.linear(h, LAYERS.down), feed_forward.gate, MLP_OUTPUT_NORM),)


BLOCK = Block.of_one_stream(block, LAYERS, mask_port("text"))


def padded(tokens: int) -> int:
    return tokens + -tokens % MULTIPLE


@dataclass(frozen=True)
class Architecture(SingleStreamArchitecture):
    depth: int = 30
    dim: int = 3840
    mlp_dim: int = 10240
    kv_heads: int = 30
    text_dim: int = 2560
    refiner_depth: int = 2

    version = "6B"
    block = BLOCK

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        text_dim = shapes["cap_embedder.1.weight"][1]
        return cls(
            count_blocks(shapes, BLOCKS), *cls.block_sizes(shapes), text_dim, count_blocks(shapes, NOISE_REFINER)
        )

    @property
    def stepped_blocks(self) -> dict[str, Block]:
        return dict.fromkeys(block_names(NOISE_REFINER, self.refiner_depth), BLOCK) | super().stepped_blocks

    @property
    def prompt_blocks(self) -> dict[str, Block]:
        return dict.fromkeys(block_names("context_refiner", self.refiner_depth), BLOCK)

    def shapes(self) -> Shapes:
        dim = self.dim
        time_dim = min(dim, TIME_WIDTH)
        linears: Shapes = {
            "x_embedder": (dim, PATCH_VALUES),
            "t_embedder.mlp.0": (TIME_HIDDEN, FREQUENCIES),
            "t_embedder.mlp.2": (time_dim, TIME_HIDDEN),
            "cap_embedder.1": (dim, self.text_dim),
            "final_layer.adaLN_modulation.1": (dim, time_dim),
            "final_layer.linear": (PATCH_VALUES, dim),
            **in_each(self.stepped_blocks, {"adaLN_modulation.0": (4 * dim, time_dim)}),
        }
        norms = ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")
        in_block = self.block_shapes(dim, self.mlp_dim, self.kv_heads, **dict.fromkeys(norms, (dim,)))
        others = {"x_pad_token": (1, dim), "cap_pad_token": (1, dim), "cap_embedder.0.weight": (self.text_dim,)}
        return with_biases(linears) | in_each(self.stepped_blocks | self.prompt_blocks, in_block) | others


def _text_positions(count: int) -> Tensor:
    return F.pad(torch.arange(1, count + 1)[:, None], (0, 2))


class ZImageDiT(JoinedTextDiT):
    rope = Rope((32, 48, 48), 256.0)

    def step_shapes(self, batch: int, image: int, reference: int = 0) -> Sequence[StepShape]:
        return super().step_shapes(batch, padded(image))

    def positions(self, text_len: int, height: int, width: int) -> Tensor:
        """The image follows its text. Its padding is at the origin."""
        grid = Rope.grid(text_len + 1, height, width)
        return torch.cat([F.pad(grid, (0, 0, 0, padded(len(grid)) - len(grid))), _text_positions(text_len)])

    def time_embedding(self, timestep: Tensor) -> Tensor:
        return mlp(timestep_embedding(PURE_NOISE - timestep).to(self.dtype), self.weights, "t_embedder.mlp")

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: JoinedText) -> Tensor:
        w = self.weights
        text, cos, sin, attn_mask = conditioning
        batch, _, height, width = latents.shape
        tokens = self.token_count(latents.shape)
        image_len = padded(tokens)
        time = self.time_embedding(timestep)

        blocks = self.arch.stepped_blocks
        projected = torch.stack([linear(time, w, f"{name}.adaLN_modulation.0") for name in blocks])
        modulations = dict(zip(blocks, without_shifts(projected), strict=True))

        grid = latents.view(batch, -1, height // PATCH, PATCH, width // PATCH, PATCH)
        patches = grid.permute(0, 2, 4, 3, 5, 1).reshape(batch, tokens, -1)
        padding = w["x_pad_token"].expand(batch, image_len - tokens, -1)
        x = torch.cat([linear(patches, w, "x_embedder"), padding, text], dim=1)
        # The refiner sees the image alone. The text goes through it masked, so that it needs no other engines.
        without_text = torch.full_like(attn_mask, MASKED)
        for name, _, weights in self.streamed(blocks):
            if name == f"{BLOCKS}.0":
                x[:, image_len:] = text
            mask = without_text if name.startswith(NOISE_REFINER) else attn_mask
            (x,) = run(BLOCK, weights, x, modulations[name], cos, sin, mask)

        scale = 1 + linear(F.silu(time), w, "final_layer.adaLN_modulation.1")
        normed = F.layer_norm(x[:, :tokens], x.shape[-1:], eps=FINAL_EPSILON) * scale[:, None]
        grid = linear(normed, w, "final_layer.linear").view(batch, height // PATCH, width // PATCH, PATCH, PATCH, -1)
        return -grid.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape)

    def refine_text(self, state: Tensor) -> Tensor:
        w = self.weights
        normed = rms_norm(state.to(self.device), w["cap_embedder.0.weight"], EPSILON).to(self.dtype)
        padding = w["cap_pad_token"].expand(padded(len(state)) - len(state), -1)
        x = torch.cat([linear(normed, w, "cap_embedder.1"), padding])
        return self.run_unmodulated(self.arch.prompt_blocks, x[None], _text_positions(len(x)))[0]


_DIFFUSERS = {
    "^x_embedder.": "^all_x_embedder.2-1.",
    "^final_layer.": "^all_final_layer.2-1.",
    ".qkv.": (".to_q.", ".to_k.", ".to_v."),
    ".out.": ".to_out.0.",
    ".q_norm.": ".norm_q.",
    ".k_norm.": ".norm_k.",
}
_FIXED_CONFIG = {
    "all_patch_size": [PATCH],
    "all_f_patch_size": [1],
    "axes_dims": list(ZImageDiT.rope.axes_dims),
    "norm_eps": EPSILON,
    "rope_theta": ZImageDiT.rope.theta,
    "t_scale": float(PURE_NOISE),
}


@dataclass(frozen=True)
class ZImageCheckpoint(BlockCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = ZImageDiT
    namings = (Naming(_DIFFUSERS), OWN_NAMING)
    unread = ("norm_final.",)
    marker = "x_embedder.weight"
    fixed_config = MappingProxyType(_FIXED_CONFIG)
    block_counts = MappingProxyType({"n_layers": "depth", "n_refiner_layers": "refiner_depth"})
