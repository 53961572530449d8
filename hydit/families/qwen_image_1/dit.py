"""Qwen-Image 1's block, sizes and tensors, which ComfyUI names as diffusers does, and the rest of its DiT.

A third of its weights only turn a timestep into modulations. Those stay in the checkpoint, and are read once for a
schedule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.backends.memory_plan import CONVERSION_COPIES
from hydit.families.common.checkpoint import BlockCheckpoint
from hydit.families.common.dit import (
    BLOCKS,
    ENCODER_WORK,
    HEAD_DIM,
    REHEARSED,
    BlockArchitecture,
    Rope,
    block_names,
    count_blocks,
    in_each,
    with_biases,
)
from hydit.families.joint_attention import EPSILON, Grid, Joined, JointDiT, Side, double_block_of, packed_modulation
from hydit.families.qwen_image_1 import FAMILY, ZERO_COND_T
from hydit.host.devices import upload
from hydit.sampling.loop import WARM_UP_TIMESTEP
from hydit.stages.block import Block, Linear, MlpLinear, Norm, QkvLinear
from hydit.stages.layers import FREQUENCIES, Weights, rms_norm
from hydit.stages.stage import LateWeights, PromptMemory, Runner, Shapes
from hydit.weights.naming import Naming

PATCH = 2
PATCH_VALUES = 64
TEXT_LENGTHS = (128, 512)
EDIT_TEXT_LENGTHS = (256, 512, 1024)
"""The encoder has about 200 tokens for each picture to edit."""
KEPT_TIMESTEPS = 128  # Each takes 4.4 MB of the host's memory.
SIDES = ("img", "txt")
TIME = "time_text_embed.timestep_embedder"


def _side(prefix: str, stream: str) -> Side:
    streams = (stream,)
    q_norm, k_norm = (Norm(EPSILON, f"{prefix}.{name}.weight") for name in ("q_norm", "k_norm"))
    return Side(
        QkvLinear(f"{prefix}.qkv", streams, has_bias=True, q_norm=q_norm, k_norm=k_norm),
        Linear(f"{prefix}.out", streams, has_bias=True),
        (MlpLinear(f"{prefix}_mlp.net.0.proj", streams, has_bias=True),),
        Linear(f"{prefix}_mlp.net.2", streams, has_bias=True),
    )


BLOCK = double_block_of(_side("img", "visual"), _side("txt", "text"), attrgetter("gelu"), visual_sets=2)


@dataclass(frozen=True)
class Architecture(BlockArchitecture):
    depth: int = 60
    dim: int = 3072
    text_dim: int = 3584
    zero_cond_t: bool = False
    """Whether references get the modulation of timestep 0, as in Edit-2511."""

    version = "20B"

    @property
    def kv_heads(self) -> int:  # type: ignore[override]
        return self.heads

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        dim, text_dim = shapes["txt_in.weight"]
        return cls(count_blocks(shapes, BLOCKS), dim, text_dim)

    @property
    def stepped_blocks(self) -> dict[str, Block]:
        return dict.fromkeys(block_names(BLOCKS, self.depth), BLOCK)

    @property
    def modulation_layers(self) -> list[str]:
        return [f"{block}.{side}_mod.1" for block in self.stepped_blocks for side in SIDES]

    def shapes(self) -> Shapes:
        dim = self.dim
        in_block: Shapes = {}
        for side in SIDES:
            attention: Shapes = {f"{side}.qkv": (3 * dim, dim), f"{side}.out": (dim, dim)}
            mlp = {f"{side}_mlp.net.0.proj": (4 * dim, dim), f"{side}_mlp.net.2": (dim, 4 * dim)}
            in_block |= with_biases(attention | mlp | {f"{side}_mod.1": (6 * dim, dim)})
            in_block |= {f"{side}.{name}.weight": (HEAD_DIM,) for name in ("q_norm", "k_norm")}
        layers: Shapes = {
            "img_in": (dim, PATCH_VALUES),
            "txt_in": (dim, self.text_dim),
            f"{TIME}.linear_1": (dim, FREQUENCIES),
            f"{TIME}.linear_2": (dim, dim),
            "norm_out.linear": (2 * dim, dim),
            "proj_out": (PATCH_VALUES, dim),
        }
        return with_biases(layers) | {"txt_norm.weight": (self.text_dim,)} | in_each(self.stepped_blocks, in_block)


class EncodedPrompt(NamedTuple):
    """It begins as `joint_attention.EncodedPrompt` does."""

    states: Tensor
    references: Sequence[Tensor] = ()
    zero_cond_t: bool = False
    as_comfyui: bool = False
    """ComfyUI centres an odd grid one token farther on, and places the text by the new image alone."""


class QwenImage1DiT(JointDiT):
    """The conditioning's `extras` are each visual token's set of modulations, and then a step's modulations."""

    rope = Rope((16, 56, 56), 10000.0)
    patch = PATCH

    def use_late_weights(self, read: LateWeights) -> None:
        self._read = read
        self._modulations: dict[float, Tensor] = {}
        """For each timestep, [depth, sides, 6 * dim], on the host."""

    def text_lengths(self, reference: int) -> Sequence[int]:
        return EDIT_TEXT_LENGTHS if reference else TEXT_LENGTHS

    def embed_text(self, states: Tensor) -> Tensor:
        return self.linear(rms_norm(states, self.weights["txt_norm.weight"], EPSILON), "txt_in")

    def embed_references(self, tokens: Tensor) -> Tensor:
        return self.linear(tokens, "img_in")

    @staticmethod
    def positions(grids: Sequence[Grid], text_len: int, prompt: EncodedPrompt) -> tuple[Tensor, Tensor]:
        """Each picture has a frame of its own, and is centred. The text lies on the diagonal beyond them."""
        pictures = []
        for frame, grid in enumerate(grids):
            centre = [(side + (not prompt.as_comfyui)) // 2 for side in grid]
            pictures.append(Rope.grid(frame, *grid) - torch.tensor([0, *centre]))
        start = max(map(max, grids[:1] if prompt.as_comfyui else grids)) // 2
        return torch.cat(pictures), torch.arange(start, start + text_len)[:, None].expand(-1, 3)

    def condition(self, states: Sequence[EncodedPrompt], latent_shape: Sequence[int]) -> Joined:
        joined = super().condition(states, latent_shape)
        batch, reference, _ = joined.references.shape
        sets = F.pad(
            torch.full((batch, reference, 1), float(states[0].zero_cond_t)), (0, 0, self.token_count(latent_shape), 0)
        )
        return joined._replace(extras=(sets.to(self.device),))

    def at_timestep(self, conditioning: Joined, timesteps: Tensor, schedule: Sequence[float]) -> Joined:
        """A step's modulations are [batch, depth, 3, 6 * dim]: the image's, the text's, and the image's at 0."""
        wanted = timesteps.tolist()
        if not self._modulations.keys() >= set(wanted):
            self._work_out([*wanted, *schedule, 0.0, WARM_UP_TIMESTEP, *REHEARSED])
        at_zero = self._modulations[0][:, :1]
        samples = {one: upload(torch.cat([self._modulations[one], at_zero], dim=1), self.device) for one in set(wanted)}
        return conditioning._replace(extras=(conditioning.extras[0], torch.stack([samples[one] for one in wanted])))

    def prompt_memory(self, prompts: int, batch: int, prefix: int) -> PromptMemory:
        dim = self.arch.dim
        reading = CONVERSION_COPIES * 4 * 6 * dim * dim
        of_step = batch * self.arch.depth * 3 * 6 * dim * self.dtype.itemsize
        return PromptMemory(
            max(ENCODER_WORK, reading), conditioning=of_step, graph_inputs=len(EDIT_TEXT_LENGTHS) * of_step
        )

    def guide(self, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Each token's guided velocity has the norm of the prompt's own."""
        guided = self.tokens_of(super().guide(negative, positive, scale))
        factor = self.tokens_of(positive).norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
        return self.latents_of(guided * factor, positive.shape)

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Joined) -> Tensor:
        text, references, _, _, attn_mask, (sets, modulations) = conditioning
        visual_rope, text_rope = conditioning.rope_by_stream()
        of_image, of_text, at_zero = packed_modulation(modulations.transpose(0, 1), self.arch.dim).unbind(2)
        of_blocks = zip(torch.stack([of_image, at_zero], dim=3), of_text.contiguous(), strict=True)

        x = torch.cat([self.linear(self.tokens_of(latents), "img_in"), references], dim=1)
        for (_, _, weights), (visual, textual) in zip(self.streamed(self.arch.stepped_blocks), of_blocks, strict=True):
            x, text = run(BLOCK, weights, x, visual, *visual_rope, text, textual, *text_rope, attn_mask, sets)

        scale, shift = self.linear(self._time(timestep), "norm_out.linear")[:, None].chunk(2, dim=-1)
        normed = F.layer_norm(x[:, : self.token_count(latents.shape)], x.shape[-1:], eps=EPSILON)
        return self.latents_of(self.linear(normed * (1 + scale) + shift, "proj_out"), latents.shape)

    def _time(self, timestep: Tensor) -> Tensor:
        return F.silu(self.time_embedding(timestep, f"{TIME}.linear_1", f"{TIME}.linear_2"))

    def _work_out(self, timesteps: Sequence[float]) -> None:
        """Each timestep goes through the layers by itself, so that its bits do not depend on what else was missing."""
        wanted = dict.fromkeys(map(float, timesteps))
        missing = [one for one in wanted if one not in self._modulations]
        times = [self._time(torch.tensor([one], device=self.device)) for one in missing]
        layers = self.arch.modulation_layers
        tables = [torch.empty(len(layers), 6 * self.arch.dim, dtype=self.dtype) for _ in missing]
        tensors = self._read([f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")])
        for index, (weight, bias) in enumerate(zip(tensors, tensors, strict=True)):
            for table, row in zip(
                tables, torch.cat([F.linear(time, weight, bias) for time in times]).cpu(), strict=True
            ):
                table[index] = row
        self._modulations |= {
            one: table.unflatten(0, (-1, len(SIDES))) for one, table in zip(missing, tables, strict=True)
        }
        others = [one for one in self._modulations if one not in wanted]
        for oldest in others[: max(len(self._modulations) - KEPT_TIMESTEPS, 0)]:
            del self._modulations[oldest]


_DIFFUSERS = {
    "^layers.": "^transformer_blocks.",
    ".img.qkv.": (".attn.to_q.", ".attn.to_k.", ".attn.to_v."),
    ".txt.qkv.": (".attn.add_q_proj.", ".attn.add_k_proj.", ".attn.add_v_proj."),
    ".img.out.": ".attn.to_out.0.",
    ".txt.out.": ".attn.to_add_out.",
    ".img.q_norm.": ".attn.norm_q.",
    ".img.k_norm.": ".attn.norm_k.",
    ".txt.q_norm.": ".attn.norm_added_q.",
    ".txt.k_norm.": ".attn.norm_added_k.",
}
_FIXED_CONFIG = {
    "patch_size": PATCH,
    "attention_head_dim": HEAD_DIM,
    "axes_dims_rope": list(QwenImage1DiT.rope.axes_dims),
    "guidance_embeds": False,
    "use_additional_t_cond": False,
    "use_layer3d_rope": False,
}


@dataclass(frozen=True)
class QwenImage1Checkpoint(BlockCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = QwenImage1DiT
    namings = (Naming(_DIFFUSERS),)
    unread = (ZERO_COND_T,)
    marker = "img_in.weight"
    fixed_config = MappingProxyType(_FIXED_CONFIG)
    block_counts = MappingProxyType({"num_layers": "depth"})

    @classmethod
    def from_state(cls, state: Weights, source: str) -> Self:
        is_marked = any(name.endswith(ZERO_COND_T) for name in state)
        return super().from_state(state, source).configured({"zero_cond_t": is_marked})

    def configured(self, config: Mapping[str, Any]) -> Self:
        return replace(self, arch=replace(self.arch, zero_cond_t=True)) if config.get("zero_cond_t") else self

    @property
    def late_names(self) -> frozenset[str]:
        return frozenset(f"{layer}.{kind}" for layer in self.arch.modulation_layers for kind in ("weight", "bias"))
