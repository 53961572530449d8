"""Translation between upstream's tensor names, which hydit uses, and diffusers'."""

from collections.abc import Mapping
from typing import Any

from hydit.families.hunyuandit import BERT, T5
from hydit.families.hunyuandit.architecture import LATENT_CHANNELS, PATCH, Architecture
from hydit.stages.stage import Shapes
from hydit.weights.naming import DIT, OWN_NAMING, LayerTable, Naming

FIXED_CONFIG = {"activation_fn": "gelu-approximate"}
_FINAL_MODULATION = "final_layer.adaLN_modulation.1."  # Upstream has its shift first, and diffusers its scale.
_RULES = {
    "^x_embedder.": "^pos_embed.",
    "^t_embedder.mlp.0.": "^time_extra_emb.timestep_embedder.linear_1.",
    "^t_embedder.mlp.2.": "^time_extra_emb.timestep_embedder.linear_2.",
    "^extra_embedder.0.": "^time_extra_emb.extra_embedder.linear_1.",
    "^extra_embedder.2.": "^time_extra_emb.extra_embedder.linear_2.",
    "^style_embedder.": "^time_extra_emb.style_embedder.",
    "^pooler.": "^time_extra_emb.pooler.",
    "^mlp_t5.0.": "^text_embedder.linear_1.",
    "^mlp_t5.2.": "^text_embedder.linear_2.",
    f"^{_FINAL_MODULATION}": "^norm_out.linear.",
    "^final_layer.linear.": "^proj_out.",
    "^before_proj.": "^input_block.",
    "^after_proj_list.": "^controlnet_blocks.",
    ".norm1.": ".norm1.norm.",
    ".default_modulation.1.": ".norm1.linear.",
    ".norm2.": ".norm3.",
    ".norm3.": ".norm2.",
    ".attn1.Wqkv.": (".attn1.to_q.", ".attn1.to_k.", ".attn1.to_v."),
    ".attn2.q_proj.": ".attn2.to_q.",
    ".attn2.kv_proj.": (".attn2.to_k.", ".attn2.to_v."),
    ".q_norm.": ".norm_q.",
    ".k_norm.": ".norm_k.",
    ".out_proj.": ".to_out.0.",
    ".mlp.fc1.": ".ff.net.0.proj.",
    ".mlp.fc2.": ".ff.net.2.",
}
DIFFUSERS_NAMING = Naming(_RULES, rolled=(_FINAL_MODULATION,))


def diffusers_config(arch: Architecture) -> dict[str, Any]:
    """Return the arguments of `HunyuanDiT2DModel` for this architecture."""
    return {
        **FIXED_CONFIG,
        "attention_head_dim": arch.head_dim,
        "cross_attention_dim": arch.bert_dim,
        "cross_attention_dim_t5": arch.t5_dim,
        "hidden_size": arch.dim,
        "in_channels": LATENT_CHANNELS,
        "learn_sigma": arch.out_channels > LATENT_CHANNELS,
        "mlp_ratio": (arch.mlp_dim + 0.5) / arch.dim,  # Diffusers rounds the product down.
        "norm_type": "layer_norm",
        "num_attention_heads": arch.heads,
        "num_layers": arch.depth,
        "patch_size": PATCH,
        "pooled_projection_dim": arch.pooled_dim,
        "sample_size": 128,
        "text_len": arch.bert_length,
        "text_len_t5": arch.t5_length,
        "use_style_cond_and_image_meta_size": arch.style,
    }


_PREFIXES = {
    DIT: ("", "lora_unet_", "unet_", "transformer_", "diffusion_model_", "lycoris_"),
    BERT: ("", "lora_te_", "lora_te1_", "text_encoder_", "lycoris_"),
    # Tencent's trainer wraps mT5 in a module that calls it `model`.
    T5: ("", "lora_te2_", "lora_te2_model_", "text_encoder_2_", "lycoris_"),
}


def layer_table(arch: Architecture, encoders: Mapping[str, Shapes]) -> LayerTable:
    """Return every name by which a LoRA may call a layer of this DiT, or of these encoders."""
    table = LayerTable("HunyuanDiT")
    table.add(DIT, arch.shapes(), _PREFIXES[DIT], (OWN_NAMING, DIFFUSERS_NAMING))
    for model, shapes in encoders.items():
        table.add(model, shapes, _PREFIXES[model], (OWN_NAMING,))
    return table
