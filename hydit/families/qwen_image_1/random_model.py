"""A Qwen-Image-Edit-2511 of random weights, which diffusers and transformers make and save themselves."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hydit.families.common import PROMPTS
from hydit.families.common.qwen_configs import QWEN2_VL_ROPE, qwen2_vision_config
from hydit.families.common.random_parts import EncoderSizes, Makers, byte_tokenizer, save_parts
from hydit.families.qwen_image_1 import EDIT_PIPELINE
from hydit.families.qwen_image_1.conditioner import DRAWING, EDITING
from hydit.families.qwen_image_1.diffusers_models import Transformer
from hydit.families.qwen_image_1.dit import Architecture


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of every part. The defaults are those of the release."""

    arch: Architecture = Architecture(zero_cond_t=True)  # noqa: RUF009
    encoder: EncoderSizes = EncoderSizes(28, 28, 18944, vision_layers=32, vision_dim=1280)  # noqa: RUF009
    vae_dim: int = 96
    has_word_tokens: bool = True


def _word_tokenizer() -> Any:
    """With a token for each byte alone, the template would make a benchmark's prompt four times too long."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(sorted(set(re.findall(" ?[A-Za-z]{3,}", f"{DRAWING}{EDITING}Picture {PROMPTS[0]}"))))
    return tokenizer


def save_random_model(root: Path, sizes: ModelSizes, device: torch.device, max_shard_size: str = "10GB") -> None:
    """Save a whole model with seeded random weights. It is as fast as a trained one, and draws noise."""
    from diffusers import AutoencoderKLQwenImage, FlowMatchEulerDiscreteScheduler
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    encoder = sizes.encoder
    dim = sizes.arch.text_dim
    text = encoder.text_config(dim) | {
        "num_key_value_heads": max(encoder.heads // 7, 1),
        "rope_parameters": dict(QWEN2_VL_ROPE),
    }
    vision = qwen2_vision_config(encoder.vision_layers, encoder.vision_dim, 3 * encoder.vision_dim) | {
        "out_hidden_size": dim
    }
    slot = byte_tokenizer().convert_tokens_to_ids("<|image_pad|>")
    config = Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=slot)
    large: Makers = {
        "transformer": partial(Transformer.stock_class, **Transformer.config_of(sizes.arch)),
        "text_encoder": partial(Qwen2_5_VLForConditionalGeneration, config),
        "vae": partial(AutoencoderKLQwenImage, base_dim=sizes.vae_dim),
    }
    shifts = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    small: Makers = {
        "tokenizer": _word_tokenizer if sizes.has_word_tokens else byte_tokenizer,
        "scheduler": partial(FlowMatchEulerDiscreteScheduler, use_dynamic_shifting=True, **shifts),
    }
    save_parts(root, device, large, small, {"_class_name": EDIT_PIPELINE}, max_shard_size)
