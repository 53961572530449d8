"""Z-Image's sizes and tensors, under ComfyUI's names and diffusers', and what its DiT does round the blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.single_stream.checkpoint import StreamCheckpoint
from hydit.families.single_stream.dit import (
    BLOCKS,
    PURE_NOISE,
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
    without_shifts,
)
from hydit.families.single_stream.stages import RMS_EPSILON, block_stage
from hydit.families.z_image import FAMILY
from hydit.stages.layers import FREQUENCIES, HIDDEN, linear, mlp, rms_norm, timestep_embedding
from hydit.stages.stage import Runner, Shapes
from hydit.weights.naming import OWN_NAMING, Naming

PATCH = 2
PATCH_VALUES = 64
TIME_WIDTH = 256
TIME_HIDDEN = 1024
FINAL_EPSILON = 1e-6
MULTIPLE = 32
"""The text and the picture are each padded to a multiple of this with a learned token, which is attended to."""
NOISE_REFINER = "noise_refiner"


def _padded(tokens: int) -> int:
    return tokens + -tokens % MULTIPLE


@dataclass(frozen=True)
class Architecture(StreamArchitecture):
    depth: int = 30
    width: int = 3840
    hidden_width: int = 10240
    key_heads: int = 30
    text_width: int = 2560
    refiner_depth: int = 2

    version = "6B"

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> "Architecture":
        text_width = shapes["cap_embedder.1.weight"][1]
        return cls(
            count_blocks(shapes, BLOCKS), *cls.block_sizes(shapes), text_width, count_blocks(shapes, NOISE_REFINER)
        )

    @property
    def stepped_blocks(self) -> list[str]:
        return block_names(NOISE_REFINER, self.refiner_depth) + super().stepped_blocks

    @property
    def prompt_blocks(self) -> list[str]:
        return block_names("context_refiner", self.refiner_depth)

    def shapes(self) -> Shapes:
        width = self.width
        time_width = min(width, TIME_WIDTH)
        linears: Shapes = {
            "x_embedder": (width, PATCH_VALUES),
            "t_embedder.mlp.0": (TIME_HIDDEN, FREQUENCIES),
            "t_embedder.mlp.2": (time_width, TIME_HIDDEN),
            "cap_embedder.1": (width, self.text_width),
            "final_layer.adaLN_modulation.1": (width, time_width),
            "final_layer.linear": (PATCH_VALUES, width),
            **in_each(self.stepped_blocks, {"adaLN_modulation.0": (4 * width, time_width)}),
        }
        norms = ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")
        block = block_shapes(width, self.hidden_width, self.key_heads, norms)
        others = {"x_pad_token": (1, width), "cap_pad_token": (1, width), "cap_embedder.0.weight": (self.text_width,)}
        return with_biases(linears) | in_each(self.stepped_blocks + self.prompt_blocks, block) | others


def _text_positions(count: int) -> Tensor:
    return F.pad(torch.arange(1, count + 1)[:, None], (0, 2))


class ZImageDiT(StreamDiT):
    block = block_stage()
    rotary = Rotary((32, 48, 48), 256.0)

    def row_counts(self, tokens: int) -> tuple[int, ...]:
        return super().row_counts(_padded(tokens))

    def condition(self, states: Sequence[Tensor], shape: Sequence[int]) -> JoinedText:
        """Each of `states` is [tokens, text width]. The picture follows its text. Its padding is at the origin."""
        require_text_length(states)
        texts = list(map(self._refined, states))
        positions = []
        for text in texts:
            grid = grid_positions(len(text) + 1, shape[-2] // PATCH, shape[-1] // PATCH)
            picture = F.pad(grid, (0, 0, 0, _padded(len(grid)) - len(grid)))
            positions.append(torch.cat([picture, _text_positions(len(text))]))
        return JoinedText.of(texts, positions, self.rotary)

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: JoinedText) -> Tensor:
        w = self.weights
        text, cos, sin, key_bias = conditioning
        batch, _, height, width = latents.shape
        tokens = self.token_count(latents.shape)
        picture_rows = _padded(tokens)
        time = mlp(timestep_embedding(PURE_NOISE - timestep).to(self.dtype), w, "t_embedder.mlp")

        blocks = self.arch.stepped_blocks
        projected = torch.stack([linear(time, w, f"{block}.adaLN_modulation.0") for block in blocks])
        modulations = dict(zip(blocks, without_shifts(projected), strict=True))

        def run_blocks(names: Sequence[str], x: Tensor, bias: Tensor) -> Tensor:
            for name in names:
                (x,) = run(self.block, self.on_device(name), x, modulations[name], cos, sin, bias)
            return x

        grid = latents.view(batch, -1, height // PATCH, PATCH, width // PATCH, PATCH)
        patches = grid.permute(0, 2, 4, 3, 5, 1).reshape(batch, tokens, -1)
        padding = w["x_pad_token"].expand(batch, picture_rows - tokens, -1)
        x = torch.cat([linear(patches, w, "x_embedder"), padding, text], dim=1)
        # The refiner sees the picture alone. The text's rows go through it unseen, so that it needs no other engines.
        without_text = torch.full_like(key_bias, HIDDEN)
        x = run_blocks(block_names(NOISE_REFINER, self.arch.refiner_depth), x, without_text)
        x[:, picture_rows:] = text
        x = run_blocks(block_names(BLOCKS, self.arch.depth), x, key_bias)

        scale = 1 + linear(F.silu(time), w, "final_layer.adaLN_modulation.1")
        normed = F.layer_norm(x[:, :tokens], x.shape[-1:], eps=FINAL_EPSILON) * scale[:, None]
        grid = linear(normed, w, "final_layer.linear").view(batch, height // PATCH, width // PATCH, PATCH, PATCH, -1)
        return -grid.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape)

    def _refined(self, state: Tensor) -> Tensor:
        w = self.weights
        normed = rms_norm(state.to(self.device), w["cap_embedder.0.weight"], RMS_EPSILON).to(self.dtype)
        padding = w["cap_pad_token"].expand(_padded(len(state)) - len(state), -1)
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
    "axes_dims": list(ZImageDiT.rotary.channels),
    "norm_eps": RMS_EPSILON,
    "rope_theta": ZImageDiT.rotary.base,
    "t_scale": float(PURE_NOISE),
}


@dataclass(frozen=True)
class ZImageCheckpoint(StreamCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = ZImageDiT
    namings = (Naming(_DIFFUSERS), OWN_NAMING)
    marker = "x_embedder.weight"
    fixed_config = MappingProxyType(_FIXED_CONFIG)
    block_counts = MappingProxyType({"n_layers": "depth", "n_refiner_layers": "refiner_depth"})
