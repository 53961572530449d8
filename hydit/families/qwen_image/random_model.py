"""A Qwen-Image 2.1 of random weights, which diffusers and transformers make and save themselves."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from hydit.families.common.random_parts import EncoderSizes, Makers, byte_tokenizer, save_parts
from hydit.families.qwen_image import FAMILY
from hydit.families.qwen_image.diffusers_models import Transformer
from hydit.families.qwen_image.dit import Architecture


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of every part. The defaults are those of the release."""

    arch: Architecture = Architecture()  # noqa: RUF009
    encoder: EncoderSizes = EncoderSizes(mlp_dim=12288)  # noqa: RUF009
    vae_dim: int = 96


def save_random_model(root: Path, sizes: ModelSizes, device: torch.device, max_shard_size: str = "10GB") -> None:
    """Save a whole model with seeded random weights. It is as fast as a trained one, and draws noise."""
    from diffusers import AutoencoderKLQwenImage21, FlowMatchEulerDiscreteScheduler
    from transformers import Qwen2VLImageProcessorPil, Qwen3VLForConditionalGeneration

    encoder_config = sizes.encoder.vision_language_config(sizes.arch.text_dim)
    large: Makers = {
        "transformer": partial(Transformer.stock_class, **Transformer.config_of(sizes.arch)),
        "text_encoder": partial(Qwen3VLForConditionalGeneration, encoder_config),
        "vae": partial(AutoencoderKLQwenImage21, base_dim=sizes.vae_dim, decoder_base_dim=sizes.vae_dim * 3 // 2),
    }
    small: Makers = {
        "processor": byte_tokenizer,
        "scheduler": partial(FlowMatchEulerDiscreteScheduler, use_dynamic_shifting=True, shift_terminal=0.02),
    }
    index = {"_class_name": FAMILY.stock_pipeline, "processor": ["transformers", "Qwen3VLProcessor"]}
    save_parts(root, device, large, small, index, max_shard_size)
    limits = {"shortest_edge": 32**2, "longest_edge": 4096**2}
    Qwen2VLImageProcessorPil(patch_size=16, size=limits).save_pretrained(root / "processor")
