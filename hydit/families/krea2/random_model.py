"""A Krea 2 of random weights, which diffusers and transformers make and save themselves."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hydit.families.common.random_parts import EncoderSizes, Makers, byte_tokenizer, save_parts
from hydit.families.krea2 import FAMILY
from hydit.families.krea2.conditioner import BEFORE, DROPPED
from hydit.families.krea2.diffusers_models import Transformer
from hydit.families.krea2.dit import Architecture


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of every part. The defaults are those of the releases."""

    arch: Architecture = Architecture()  # noqa: RUF009
    encoder: EncoderSizes = EncoderSizes()  # noqa: RUF009
    vae_dim: int = 96


def _tokenizer() -> Any:
    """The system prompt takes as many tokens as in Qwen's own, so that a short prompt is as short for the DiT."""
    tokenizer = byte_tokenizer()
    excess = len(tokenizer(BEFORE).input_ids) - DROPPED
    tokenizer.add_tokens([BEFORE.splitlines()[1][: excess + 1]])
    return tokenizer


def save_random_model(root: Path, sizes: ModelSizes, device: torch.device, max_shard_size: str = "10GB") -> None:
    """Save a whole Turbo with seeded random weights. It is as fast as a trained one, and draws noise."""
    from diffusers import AutoencoderKLQwenImage, FlowMatchEulerDiscreteScheduler
    from transformers import Qwen3VLModel

    large: Makers = {
        "transformer": partial(Transformer.stock_class, **Transformer.config_of(sizes.arch)),
        "text_encoder": partial(Qwen3VLModel, sizes.encoder.vision_language_config(sizes.arch.text_dim)),
        "vae": partial(AutoencoderKLQwenImage, base_dim=sizes.vae_dim),
    }
    small: Makers = {
        "tokenizer": _tokenizer,
        "scheduler": partial(FlowMatchEulerDiscreteScheduler, use_dynamic_shifting=True, max_image_seq_len=6400),
    }
    spacing = sizes.encoder.layers // sizes.arch.text_layers
    layers = list(range(spacing - 1, sizes.encoder.layers, spacing))
    index = {"_class_name": FAMILY.stock_pipeline, "is_distilled": True, "text_encoder_select_layers": layers}
    save_parts(root, device, large, small, index, max_shard_size)
