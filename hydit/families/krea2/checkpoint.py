"""Krea 2's checkpoints, in diffusers' naming or in ComfyUI's."""

from dataclasses import dataclass
from types import MappingProxyType

from hydit.families.krea2 import FAMILY
from hydit.families.krea2.dit import Architecture, Krea2DiT
from hydit.families.single_stream.checkpoint import StreamCheckpoint
from hydit.families.single_stream.keys import DIFFUSERS_BLOCK, Naming
from hydit.families.single_stream.stages import RMS_EPSILON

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
    zero_centred = ("norm",)
    headroom = 5.4e9


CHECKPOINT = Krea2Checkpoint
