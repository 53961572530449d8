"""A FLUX 3 Klein of random weights, which diffusers and transformers make and save themselves."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from hydit.families.common.random_parts import EncoderSizes, Flux2VaeSizes, Makers, byte_tokenizer, save_parts
from hydit.families.flux3 import FAMILY
from hydit.families.flux3.diffusers_models import Transformer
from hydit.families.flux3.dit import Architecture


@dataclass(frozen=True)
class ModelSizes(Flux2VaeSizes):
    """The sizes of every part. The defaults are those of the distilled release."""

    arch: Architecture = Architecture()  # noqa: RUF009
    encoder: EncoderSizes = EncoderSizes(vision_layers=24, vision_dim=1024)  # noqa: RUF009


def save_random_model(root: Path, sizes: ModelSizes, device: torch.device, max_shard_size: str = "10GB") -> None:
    """Save a whole model with seeded random weights. It is as fast as a trained one, and draws noise."""
    from transformers import Qwen3VLForConditionalGeneration

    encoder_config = sizes.encoder.vision_language_config(sizes.arch.text_dim)
    large: Makers = {
        "transformer": partial(Transformer.stock_class, **Transformer.config_of(sizes.arch)),
        "text_encoder": partial(Qwen3VLForConditionalGeneration, encoder_config),
        "vae": sizes.vae,
    }
    index = {"_class_name": FAMILY.stock_pipeline}
    save_parts(root, device, large, {"tokenizer": byte_tokenizer}, index, max_shard_size)
