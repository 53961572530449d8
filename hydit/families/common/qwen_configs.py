"""What the header of a Qwen encoder's file tells: its kind, and its config in transformers.

A picture records the digest of such a config, so what is written for a file must stay as it is.
"""

from typing import Any

from hydit.catalog.layout import Header, Shapes, count_matches, under

QWEN3 = "qwen3"
QWEN3_VL = "qwen3vl"
QWEN2_VL = "qwen2vl"
"""Qwen2.5-VL goes by this name too."""
TABLE = "embed_tokens.weight"
VOCABULARY = 152064
RELEASED_DEPTHS = {2560: 36, 4096: 36}
"""By the width of each release. A file may leave out layers that no DiT reads, which must not shift the others."""
_DEEPSTACK = {24: [5, 11, 17], 27: [8, 16, 24]}
"""By the depth of the vision tower."""
_VISION_HEADS = 16
_PATCH = 16
_OF_OTHER_ENCODERS = ("pre_feedforward_layernorm", "linear_attn")  # Gemma 3 and Qwen3.5 have Qwen3's norms too.
_FROM_LLAMA_CPP = {
    "token_embd.": "embed_tokens.",
    "blk.": "layers.",
    "output_norm.": "norm.",
    ".attn_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".attn_output.": ".self_attn.o_proj.",
    **{f".attn_{part}.": f".self_attn.{part}_proj." for part in "qkv"},
    **{f".attn_{part}_norm.": f".self_attn.{part}_norm." for part in "qk"},
    **{f".ffn_{part}.": f".mlp.{part}_proj." for part in ("gate", "up", "down")},
}
VISION_LANGUAGE_ROPE = {
    "rope_type": "default",
    "rope_theta": 5e6,
    "mrope_interleaved": True,
    "mrope_section": [24, 20, 20],
}
QWEN2_VL_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": _PATCH,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
}
"""Qwen3-VL's preprocessor_config.json."""


def without_llama_cpps_names(name: str) -> str:
    for theirs, ours in _FROM_LLAMA_CPP.items():
        name = name.replace(theirs, ours)
    return name


def encoder_type(header: Header) -> str | None:
    """Return the architecture of a file's encoder, as GGUF names it. Like ComfyUI, it knows Qwen3-VL by its tensors."""
    if "general.architecture" in header.metadata:
        return header.metadata["general.architecture"]
    names = " ".join(header.tensor_names)
    if any(part in names for part in _OF_OTHER_ENCODERS):
        return "another model"
    if ".self_attn.k_proj.bias" in names:
        return QWEN2_VL
    if any(part in names for part in ("visual.", "language_model.", QWEN3_VL)):
        return QWEN3_VL
    return QWEN3 if ".self_attn.q_norm." in names else None


def _part(shapes: Shapes, marker: str) -> Shapes:
    """Return the tensors of the module that `marker` belongs to, or none."""
    return next((under(name.removesuffix(marker), shapes) for name in shapes if name.endswith(marker)), {})


def encoder_config(shapes: Shapes, kind: str) -> dict[str, Any]:
    """Raises a KeyError for a tensor that is missing. Only rows and vectors are read, which no quantising packs."""
    text = _part({without_llama_cpps_names(name): shape for name, shape in shapes.items()}, TABLE)
    (dim,) = text["layers.0.input_layernorm.weight"]
    (head_dim,) = (128,) if kind == QWEN2_VL else text["layers.0.self_attn.q_norm.weight"]
    config = {
        "vocab_size": text[TABLE][0],
        "hidden_size": dim,
        "intermediate_size": text["layers.0.mlp.gate_proj.weight"][0],
        "num_hidden_layers": RELEASED_DEPTHS.get(dim) or count_matches(text, r"layers\.\d+\.input_layernorm\.weight"),
        "num_attention_heads": text["layers.0.self_attn.q_proj.weight"][0] // head_dim,
        "num_key_value_heads": text["layers.0.self_attn.k_proj.weight"][0] // head_dim,
        "head_dim": head_dim,
        "rms_norm_eps": 1e-6,
    }
    if kind == QWEN3:
        return {"model_type": "qwen3", **config, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    vision = _part(shapes, "patch_embed.proj.weight")
    if kind == QWEN2_VL:
        depth = count_matches(vision, r"blocks\.\d+\.norm1\.weight")
        widths = (vision[f"blocks.0.{layer}.weight"][0] for layer in ("norm1", "mlp.up_proj"))
        return {
            "model_type": "qwen2_5_vl",
            "text_config": {**config, "rope_parameters": QWEN2_VL_ROPE},
            "vision_config": {"out_hidden_size": dim, **(qwen2_vision_config(depth, *widths) if vision else {})},
        }
    return {
        "model_type": "qwen3_vl",
        "text_config": {**config, "rope_parameters": VISION_LANGUAGE_ROPE},
        "vision_config": {"out_hidden_size": dim, **(_vision_config(vision) if vision else {})},
    }


def qwen2_vision_config(depth: int, dim: int, mlp_dim: int) -> dict[str, Any]:
    """Every eighth block attends beyond its window."""
    sizes = {"depth": depth, "hidden_size": dim, "intermediate_size": mlp_dim, "num_heads": _VISION_HEADS}
    return sizes | {"fullatt_block_indexes": list(range(7, depth, 8))}


def _vision_config(shapes: Shapes) -> dict[str, Any]:
    depth = count_matches(shapes, r"blocks\.\d+\.norm1\.weight")
    mergers = count_matches(shapes, r"deepstack_merger_list\.\d+\.norm\.weight")
    return {
        "depth": depth,
        "hidden_size": shapes["blocks.0.norm1.weight"][0],
        "intermediate_size": shapes["blocks.0.mlp.linear_fc1.weight"][0],
        "num_heads": _VISION_HEADS,
        "patch_size": _PATCH,
        "num_position_embeddings": shapes["pos_embed.weight"][0],
        "deepstack_visual_indexes": _DEEPSTACK.get(depth, [])[:mergers] or list(range(1, mergers + 1)),
    }


def language_model_config(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config", config)
