"""Translation between upstream's tensor names, which hydit uses, and diffusers'."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from hydit.errors import InputError
from hydit.families.hunyuandit import BERT, T5
from hydit.families.hunyuandit.architecture import LATENT_CHANNELS, PATCH, Architecture
from hydit.stages.layers import Weights
from hydit.stages.stage import Shapes
from hydit.weights.checkpoint import is_fused_copy
from hydit.weights.lora_targets import DIT, LayerTable
from hydit.weights.quantized import LazyWeights

FINAL_MODULATION = "final_layer.adaLN_modulation.1"

# A fused layer of upstream's is the listed layers of diffusers', stacked by rows.
_MODEL: dict[str, tuple[str, ...]] = {
    "x_embedder.proj": ("pos_embed.proj",),
    "t_embedder.mlp.0": ("time_extra_emb.timestep_embedder.linear_1",),
    "t_embedder.mlp.2": ("time_extra_emb.timestep_embedder.linear_2",),
    "extra_embedder.0": ("time_extra_emb.extra_embedder.linear_1",),
    "extra_embedder.2": ("time_extra_emb.extra_embedder.linear_2",),
    "style_embedder": ("time_extra_emb.style_embedder",),
    "pooler": ("time_extra_emb.pooler",),
    **{f"pooler.{name}_proj": (f"time_extra_emb.pooler.{name}_proj",) for name in "qkvc"},
    "mlp_t5.0": ("text_embedder.linear_1",),
    "mlp_t5.2": ("text_embedder.linear_2",),
    FINAL_MODULATION: ("norm_out.linear",),
    "final_layer.linear": ("proj_out",),
    "before_proj": ("input_block",),
}
_BLOCK = {
    "norm1": ("norm1.norm",),
    "default_modulation.1": ("norm1.linear",),
    "norm2": ("norm3",),
    "norm3": ("norm2",),
    "attn1.Wqkv": ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    "attn2.q_proj": ("attn2.to_q",),
    "attn2.kv_proj": ("attn2.to_k", "attn2.to_v"),
    "attn1.q_norm": ("attn1.norm_q",),
    "attn1.k_norm": ("attn1.norm_k",),
    "attn2.q_norm": ("attn2.norm_q",),
    "attn2.k_norm": ("attn2.norm_k",),
    "attn1.out_proj": ("attn1.to_out.0",),
    "attn2.out_proj": ("attn2.to_out.0",),
    "mlp.fc1": ("ff.net.0.proj",),
    "mlp.fc2": ("ff.net.2",),
    "skip_norm": ("skip_norm",),
    "skip_linear": ("skip_linear",),
}


def diffusers_names(names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Upstream's name to diffusers' names, for every tensor that a DiT or ControlNet with these blocks could have."""
    layers = dict(_MODEL)
    indexes = {name.split(".")[1] for name in names if name.startswith("blocks.")}
    for index in indexes:
        for ours, theirs in _BLOCK.items():
            layers[f"blocks.{index}.{ours}"] = tuple(f"blocks.{index}.{layer}" for layer in theirs)
        layers[f"after_proj_list.{index}"] = (f"controlnet_blocks.{index}",)
    tensors = {}
    for ours, theirs in layers.items():
        for kind in ("weight", "bias", "positional_embedding"):
            tensors[f"{ours}.{kind}"] = tuple(f"{layer}.{kind}" for layer in theirs)
    return tensors


def _reorder(name: str, tensor: Tensor) -> Tensor:
    """Upstream's final modulation is [shift, scale], and diffusers' is [scale, shift]."""
    return tensor.roll(len(tensor) // 2, dims=0) if name.startswith(FINAL_MODULATION) else tensor


def has_diffusers_names(state: Weights) -> bool:
    return "pos_embed.proj.weight" in state


class _Stacked(LazyWeights):
    """Each fused layer is its parts, stacked."""

    def __init__(self, state: Weights, parts: dict[str, tuple[str, ...]]) -> None:
        self._state = state
        self.names = self._parts = parts

    def __getitem__(self, name: str) -> Tensor:
        tensors = [self._state[part] for part in self._parts[name]]
        return _reorder(name, torch.cat(tensors) if len(tensors) > 1 else tensors[0])


def from_diffusers(state: Weights) -> Weights:
    """Tensors with no counterpart keep their names, so that the caller can report them."""
    rest = {name: (name,) for name in state if not is_fused_copy(name)}
    converted = {}
    for name, parts in diffusers_names(state).items():
        if all(part in rest for part in parts):
            converted[name] = parts
            for part in parts:
                del rest[part]
    return _Stacked(state, rest | converted)


def to_diffusers(state: Weights) -> dict[str, Tensor]:
    pairs = diffusers_names(state)
    converted: dict[str, Tensor] = {}
    for name, tensor in state.items():
        parts = pairs.get(name, (name,))
        converted |= zip(parts, _reorder(name, tensor).chunk(len(parts)), strict=True)
    return converted


def diffusers_config(arch: Architecture) -> dict[str, Any]:
    """Return the arguments of `HunyuanDiT2DModel` for this architecture."""
    return {
        "activation_fn": "gelu-approximate",
        "attention_head_dim": arch.head_size,
        "cross_attention_dim": arch.bert_width,
        "cross_attention_dim_t5": arch.t5_width,
        "hidden_size": arch.width,
        "in_channels": LATENT_CHANNELS,
        "learn_sigma": arch.out_channels > LATENT_CHANNELS,
        "mlp_ratio": (arch.mlp_width + 0.5) / arch.width,  # Diffusers rounds the product down.
        "norm_type": "layer_norm",
        "num_attention_heads": arch.heads,
        "num_layers": arch.depth,
        "patch_size": PATCH,
        "pooled_projection_dim": arch.pooled_width,
        "sample_size": 128,
        "text_len": arch.bert_length,
        "text_len_t5": arch.t5_length,
        "use_style_cond_and_image_meta_size": arch.style,
    }


def require_supported_config(config: Mapping[str, Any], source: object) -> None:
    """Refuse what a diffusers config can change without changing a tensor's name or shape."""
    activation = config.get("activation_fn", "gelu-approximate")
    if activation != "gelu-approximate":
        raise InputError(
            "{source} sets activation_fn {activation!r:.40}, and hydit runs only gelu-approximate",
            source=source,
            activation=activation,
        )


_PREFIXES = {
    DIT: ("", "lora_unet_", "unet_", "transformer_", "diffusion_model_", "lycoris_"),
    BERT: ("", "lora_te_", "lora_te1_", "text_encoder_", "lycoris_"),
    # Tencent's trainer wraps mT5 in a module that calls it `model`.
    T5: ("", "lora_te2_", "lora_te2_model_", "text_encoder_2_", "lycoris_"),
}


def layer_table(arch: Architecture, encoders: Mapping[str, Shapes]) -> LayerTable:
    """Return every name by which a LoRA may call a layer of this DiT, or of these encoders."""
    table = LayerTable("HunyuanDiT")
    table.add(DIT, arch.shapes(), _PREFIXES[DIT], diffusers_names(arch.shapes()), rolled=FINAL_MODULATION)
    for model, shapes in encoders.items():
        table.add(model, shapes, _PREFIXES[model], {})
    return table
