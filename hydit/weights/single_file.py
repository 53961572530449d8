"""ComfyUI's single file, which holds the DiT, both encoders, the VAE and mT5's SentencePiece model, but no configs."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from hydit.model.architecture import Shapes

BERT_PREFIX = "text_encoders.hydit_clip.transformer.bert."
T5_PREFIX = "text_encoders.mt5xl.transformer."
VAE_PREFIX = "vae."
SENTENCEPIECE = "text_encoders.mt5xl.spiece_model"
_DIT_PREFIXES = ("model.diffusion_model.", "model.", "diffusion_model.")
_TITLES = {BERT_PREFIX: "BERT", T5_PREFIX: "mT5", VAE_PREFIX: "VAE"}

Value = TypeVar("Value")


def dit_prefix(names: Collection[str]) -> str:
    """Empty if the DiT's tensors have none."""
    return next((prefix for prefix in _DIT_PREFIXES if f"{prefix}mlp_t5.0.weight" in names), "")


def under(prefix: str, named: Mapping[str, Value]) -> dict[str, Value]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def packed_shapes(path: Path) -> Shapes:
    """Of every tensor, from the header alone. Empty for anything but such a file."""
    from safetensors import SafetensorError, safe_open

    if path.suffix.lower() != ".safetensors":
        return {}
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            if not dit_prefix(names):
                return {}
            return {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except (SafetensorError, OSError):  # Whoever reads the tensors says why it cannot.
        return {}


def packed_components(path: Path) -> list[str]:
    """What the file holds beside the DiT, for messages."""
    shapes = packed_shapes(path)
    return [title for prefix, title in _TITLES.items() if under(prefix, shapes)]


def sentencepiece_model(path: Path) -> bytes:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return file.get_tensor(SENTENCEPIECE).tobytes()


def _count(shapes: Shapes, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in shapes)


def t5_config(shapes: Shapes) -> dict[str, Any]:
    vocabulary, width = shapes["shared.weight"]
    attention = "encoder.block.0.layer.0.SelfAttention"
    buckets, heads = shapes[f"{attention}.relative_attention_bias.weight"]
    return {
        "model_type": "t5",
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": shapes[f"{attention}.q.weight"][0] // heads,
        "d_ff": shapes["encoder.block.0.layer.1.DenseReluDense.wi_0.weight"][0],
        "num_layers": _count(shapes, r"encoder\.block\.\d+\.layer\.0\.layer_norm\.weight"),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def bert_config(shapes: Shapes, head_size: int) -> dict[str, Any]:
    """No shape tells its head size."""
    vocabulary, width = shapes["embeddings.word_embeddings.weight"]
    return {
        "model_type": "bert",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shapes["encoder.layer.0.intermediate.dense.weight"][0],
        "num_hidden_layers": _count(shapes, r"encoder\.layer\.\d+\.intermediate\.dense\.weight"),
        "num_attention_heads": width // head_size,
        "max_position_embeddings": shapes["embeddings.position_embeddings.weight"][0],
        "type_vocab_size": shapes["embeddings.token_type_embeddings.weight"][0],
    }


def has_ldm_names(vae: Collection[str]) -> bool:
    """ComfyUI saves a VAE under the names of latent diffusion's code, and reads diffusers' too."""
    return "encoder.down.0.block.0.conv1.weight" in vae


def vae_config(shapes: Shapes) -> dict[str, Any]:
    """What no shape tells is as in SDXL's VAE."""
    resnet = "encoder.down.{}.block.{}" if has_ldm_names(shapes) else "encoder.down_blocks.{}.resnets.{}"
    conv = f"{resnet}.conv1.weight"
    levels = _count(shapes, conv.format(r"\d+", 0))
    return {
        "_class_name": "AutoencoderKL",
        "block_out_channels": [shapes[conv.format(level, 0)][0] for level in range(levels)],
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "layers_per_block": _count(shapes, conv.format(0, r"\d+")),
        "latent_channels": shapes["post_quant_conv.weight"][0],
        "act_fn": "silu",
        "norm_num_groups": 32,
        "out_channels": 3,
        "sample_size": 1024,
        "scaling_factor": 0.13025,
        "force_upcast": True,  # Nothing says whether these are the weights that survive fp16.
    }
