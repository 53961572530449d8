"""A Z-Image of random weights, which diffusers and transformers make and save themselves."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hydit.families.common.random_parts import EncoderSizes, Makers, byte_tokenizer, save_parts
from hydit.families.z_image import FAMILY, TURBO_SHIFT, VAE_SETTINGS
from hydit.families.z_image.diffusers_models import Transformer
from hydit.families.z_image.dit import Architecture


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of every part. The defaults are those of the releases."""

    arch: Architecture = Architecture()  # noqa: RUF009
    encoder: EncoderSizes = EncoderSizes()  # noqa: RUF009
    vae_channels: tuple[int, ...] = (128, 256, 512, 512)
    vae_layers: int = 2
    vae_groups: int = 32

    def vae(self) -> Any:
        from diffusers import AutoencoderKL

        sizes = FAMILY.vae.config(self.vae_channels, self.vae_layers, self.vae_groups)
        return AutoencoderKL(**sizes, **VAE_SETTINGS).eval()


def save_random_model(root: Path, sizes: ModelSizes, device: torch.device, max_shard_size: str = "10GB") -> None:
    """Save a whole Turbo with seeded random weights. It is as fast as a trained one, and draws noise."""
    from diffusers import FlowMatchEulerDiscreteScheduler
    from transformers import Qwen3Config, Qwen3Model

    large: Makers = {
        "transformer": partial(Transformer.stock_class, **Transformer.config_of(sizes.arch)),
        "text_encoder": partial(Qwen3Model, Qwen3Config(**sizes.encoder.text_config(sizes.arch.text_dim))),
        "vae": sizes.vae,
    }
    small: Makers = {
        "tokenizer": byte_tokenizer,
        "scheduler": partial(FlowMatchEulerDiscreteScheduler, shift=TURBO_SHIFT),
    }
    save_parts(root, device, large, small, {"_class_name": FAMILY.stock_pipeline}, max_shard_size)
