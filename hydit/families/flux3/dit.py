"""FLUX 3 Klein's block, its sizes and tensors under its makers' names and diffusers', and the rest of its DiT.

The image, its references and the text each pass alone through a few early blocks of their own, and then together
through the rest. All are the same parallel block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from types import MappingProxyType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.common.checkpoint import BlockCheckpoint
from hydit.families.common.dit import (
    ENCODER_WORK,
    HEAD_DIM,
    BlockArchitecture,
    Rope,
    block_names,
    count_blocks,
    in_each,
)
from hydit.families.flux3 import FAMILY, HIDDEN_LAYERS, TEXT_LENGTHS, is_flow_map
from hydit.families.joint_attention import EPSILON, LAYER_NORM, Grid, Joined, JointDiT, packed_modulation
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
    sets_port,
    stream_ports,
)
from hydit.stages.layers import FREQUENCIES, MASKED
from hydit.stages.stage import REFERENCE_STEP, Outputs, PromptMemory, Runner, Shapes
from hydit.weights.naming import Naming

CHANNELS = 128
MIN_TOKENS = 8
"""Of a stream. The kernels need some keys before those that take a mask, and cuDNN refuses a lone one."""
JOINT_BLOCKS = "single_blocks"
FINAL_LAYER = "final_layer.image"
MODES = ("image", "image_cond", "txt")
"""Its names for the image, the references and the text."""
EARLY_BLOCKS = ("content_mode_blocks.image", "content_mode_blocks.image_cond", "txt_mode_blocks")
EARLY_STREAMS = ("image_alone", "reference_alone", "text")


def _parallel_block(name: str, stream: str, mask: str, sets: int = 1) -> Block:
    streams = (stream,)
    q_norm, k_norm = (Norm(EPSILON, f"norm.{part}_norm.weight") for part in ("query", "key"))
    qkv = QkvLinear("qkv", streams, q_norm=q_norm, k_norm=k_norm)
    gate, up = (MlpLinear("mlp_in", streams, outputs=half) for half in (first_half, second_half))
    out, down = Linear("attn_out", streams), Linear("mlp_out", streams)

    def parallel_block(
        ops: Ops, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, attn_mask: Tensor, *sets: Tensor
    ) -> Outputs:
        """Attention and the MLP share a norm and a gate."""
        if mask == stream:  # The kernels are fastest with few keys under the mask, and an image has little padding.
            attn_mask = attn_mask[:, MIN_TOKENS:][:, 0 if stream == "text" else -2 * REFERENCE_STEP :]
        (own,) = Modulation.unpack(modulation, *sets)
        h = ops.norm_modulate(x, LAYER_NORM, own)
        attended = ops.linear_input(ops.attend(*ops.project_qkv(h, qkv, cos, sin), attn_mask))
        x = ops.add_gated(x, ops.linear(attended, out), own.gate)
        del attended
        return (ops.add_gated(x, ops.linear(ops.swiglu(h, gate, up), down), own.gate),)

    ports = (*stream_ports(stream, branches=1, sets=sets), mask_port(mask), *[sets_port(stream, sets)] * (sets > 1))
    return Block(name, parallel_block, ports, ports[:1], linears=(qkv, out, gate, up, down))


EARLY = [_parallel_block(f"{mode} block", stream, stream) for mode, stream in zip(MODES, EARLY_STREAMS, strict=True)]
JOINT = _parallel_block("joint block", "seq_len", "masked", sets=len(MODES))


@dataclass(frozen=True)
class Architecture(BlockArchitecture):
    depth: int = 28
    early_depth: int = 5
    dim: int = 3072
    mlp_dim: int = 9216
    text_dim: int = 2560
    flow_map: bool = True

    version = "5.6B"

    @property
    def kv_heads(self) -> int:  # type: ignore[override]
        return self.heads

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        depths = count_blocks(shapes, JOINT_BLOCKS), count_blocks(shapes, EARLY_BLOCKS[0])
        dim, mlp_dim = shapes[f"{JOINT_BLOCKS}.0.mlp_out.weight"]
        return cls(*depths, dim, mlp_dim, shapes["txt_in.weight"][1] // len(HIDDEN_LAYERS), is_flow_map(shapes))

    @property
    def stepped_blocks(self) -> dict[str, Block]:
        early = zip(EARLY_BLOCKS, EARLY, strict=True)
        blocks = {name: block for stack, block in early for name in block_names(stack, self.early_depth)}
        return blocks | dict.fromkeys(block_names(JOINT_BLOCKS, self.depth), JOINT)

    def step_flops(self, batch: int, tokens: int) -> float:
        """A token meets the early blocks of one stream."""
        depth = self.depth + self.early_depth
        return super().step_flops(batch, tokens) * depth / len(self.stepped_blocks)

    def shapes(self) -> Shapes:
        dim = self.dim
        block: Shapes = {
            "qkv": (3 * dim, dim),
            "attn_out": (dim, dim),
            "norm.query_norm": (HEAD_DIM,),
            "norm.key_norm": (HEAD_DIM,),
            "mlp_in": (2 * self.mlp_dim, dim),
            "mlp_out": (dim, self.mlp_dim),
        }
        embedders = ["time_in", *["ref_time_in"] * self.flow_map]
        modulations: Shapes = {f"{mode}.lin": (3 * dim, dim) for mode in MODES}
        layers = {
            "emb_in.image": (dim, CHANNELS),
            "emb_in.image_cond": (dim, CHANNELS),
            "txt_in": (dim, len(HIDDEN_LAYERS) * self.text_dim),
            f"{FINAL_LAYER}.adaLN_modulation.1": (2 * dim, dim),
            f"{FINAL_LAYER}.linear": (CHANNELS, dim),
            **in_each(embedders, {"in_layer": (dim, FREQUENCIES), "out_layer": (dim, dim)}),
            **in_each(["early_stream_modulations", "single_stream_modulations"], modulations),
            **in_each(self.stepped_blocks, block),
        }
        return {f"{layer}.weight": shape for layer, shape in layers.items()}


class Flux3DiT(JointDiT):
    """In a flow map, the conditioning's `extras` are the timestep that each sample's step leads to."""

    rope = Rope((32, 32, 32, 32), 10000.0)

    def text_lengths(self, reference: int) -> Sequence[int]:
        return TEXT_LENGTHS

    def embed_text(self, states: Tensor) -> Tensor:
        return self.linear(states, "txt_in")

    def embed_references(self, tokens: Tensor) -> Tensor:
        return self.linear(tokens, "emb_in.image_cond")

    @staticmethod
    def positions(grids: Sequence[Grid], text_len: int, prompt: Any = None) -> tuple[Tensor, Tensor]:
        """Rows and columns go in halves. On the last axis the text counts up, and the references down."""
        pictures = [F.pad(Rope.grid(0, *grid) / 2, (0, 1), value=-index) for index, grid in enumerate(grids)]
        return torch.cat(pictures), F.pad(torch.arange(float(text_len))[:, None], (3, 0))

    def at_timestep(self, conditioning: Joined, timesteps: Tensor, schedule: Sequence[float]) -> Joined:
        if not self.arch.flow_map:
            return conditioning
        targets = [max((later for later in schedule if later < one), default=0.0) for one in timesteps.tolist()]
        return conditioning._replace(
            extras=(torch.stack([torch.full((), one, device=self.device) for one in targets]),)
        )

    def prompt_memory(self, prompts: int, batch: int, prefix: int) -> PromptMemory:
        """transformers keeps every layer's states, and the chosen ones are then copied."""
        states = prefix * (HIDDEN_LAYERS[-1] + 3 * len(HIDDEN_LAYERS)) * self.arch.text_dim * self.dtype.itemsize
        text = batch * sum(TEXT_LENGTHS) * self.arch.dim * self.dtype.itemsize
        return PromptMemory(ENCODER_WORK + states, conditioning=0, graph_inputs=text)

    def velocity(self, run: Runner, latents: Tensor, timestep: Tensor, conditioning: Joined) -> Tensor:
        text, references, cos, sin, attn_mask, extras = conditioning
        shape = self.step_shape(latents.shape, conditioning)
        lengths = [shape.image, shape.reference, shape.text]
        time, at_zero = (
            self.time_embedding(one, "time_in.in_layer", "time_in.out_layer") for one in (timestep, 0 * timestep)
        )
        if self.arch.flow_map:
            target = self.time_embedding(extras[0], "ref_time_in.in_layer", "ref_time_in.out_layer")
            time, at_zero = time + target, at_zero + target
        times = dict(zip(MODES, map(F.silu, (time, at_zero, at_zero)), strict=True))

        def modulation(stack: str, mode: str) -> Tensor:
            return packed_modulation(self.linear(times[mode], f"{stack}_stream_modulations.{mode}.lin"), self.arch.dim)

        streams = [self.linear(self.tokens_of(latents), "emb_in.image"), references, text]
        whole_mask = F.pad(attn_mask, (shape.seq_len - attn_mask.shape[1], 0))
        own_inputs = zip(*(tensor.split(lengths, dim=1) for tensor in (cos, sin, whole_mask)), strict=True)
        early = [(stack, index) for index, stack in enumerate(EARLY_BLOCKS) if lengths[index]]
        names = [name for stack, _ in early for name in block_names(stack, self.arch.early_depth)]
        blocks = self.streamed([*names, *block_names(JOINT_BLOCKS, self.arch.depth)])
        for index, (own_cos, own_sin, mask) in enumerate(own_inputs):
            if not lengths[index]:
                continue
            padding = shape.sizes[EARLY_STREAMS[index]] - lengths[index]
            x, own_cos, own_sin = (F.pad(one, (0, 0, 0, padding)) for one in (streams[index], own_cos, own_sin))
            others = (modulation("early", MODES[index]), own_cos, own_sin, F.pad(mask, (0, padding), value=MASKED))
            for _, block, weights in islice(blocks, self.arch.early_depth):
                (x,) = run(block, weights, x, *others)
            streams[index] = x[:, : lengths[index]]

        x = torch.cat(streams, dim=1)
        del streams
        joint = torch.stack([modulation("single", mode) for mode in MODES], dim=2)
        sets = torch.cat([cos.new_full((len(x), length, 1), index) for index, length in enumerate(lengths)], dim=1)
        for _, block, weights in blocks:
            (x,) = run(block, weights, x, joint, cos, sin, attn_mask, sets)

        shift, scale = self.linear(times["image"], f"{FINAL_LAYER}.adaLN_modulation.1")[:, None].chunk(2, dim=-1)
        normed = F.layer_norm(x[:, : shape.image], x.shape[-1:], eps=EPSILON)
        return self.latents_of(self.linear(normed * (1 + scale) + shift, f"{FINAL_LAYER}.linear"), latents.shape)


_DIFFUSERS = {
    "^emb_in.": "^x_embedders.",
    "^txt_in.": "^context_embedder.",
    "^content_mode_blocks.": "^mode_blocks.",
    f"^{JOINT_BLOCKS}.": "^single_transformer_blocks.",
    "^time_in.in_layer.": "^timestep_embedder.linear_1.",
    "^time_in.out_layer.": "^timestep_embedder.linear_2.",
    "^ref_time_in.in_layer.": "^target_timestep_embedder.linear_1.",
    "^ref_time_in.out_layer.": "^target_timestep_embedder.linear_2.",
    f"^{FINAL_LAYER}.adaLN_modulation.1.": "^norm_out.linear.",
    f"^{FINAL_LAYER}.linear.": "^proj_out.",
    ".lin.": ".linear.",
    ".qkv.": (".attn.to_q.", ".attn.to_k.", ".attn.to_v."),
    ".attn_out.": ".attn.to_out.0.",
    ".norm.query_norm.": ".attn.norm_q.",
    ".norm.key_norm.": ".attn.norm_k.",
    ".mlp_in.": ".ff.linear_in.",
    ".mlp_out.": ".ff.linear_out.",
}
_ITS_MAKERS = {".qkv.": (".q_proj.", ".k_proj.", ".v_proj.")}
_FIXED_CONFIG = {
    "attention_head_dim": HEAD_DIM,
    "axes_dims_rope": list(Flux3DiT.rope.axes_dims),
    "rope_theta": Flux3DiT.rope.theta,
    "eps": EPSILON,
}


@dataclass(frozen=True)
class Flux3Checkpoint(BlockCheckpoint):
    family = FAMILY
    architecture = Architecture
    dit_class = Flux3DiT
    namings = (
        Naming(_DIFFUSERS, rolled=(f"{FINAL_LAYER}.adaLN_modulation.1",)),
        Naming(_ITS_MAKERS),
        Naming({**_ITS_MAKERS, "_norm.weight": "_norm.scale"}),
    )
    unread = ("repa_projectors.",)
    marker = f"{JOINT_BLOCKS}.0.norm.key_norm.weight"
    fixed_config = MappingProxyType(_FIXED_CONFIG)
    block_counts = MappingProxyType({"num_layers": "early_depth", "num_single_layers": "depth"})
