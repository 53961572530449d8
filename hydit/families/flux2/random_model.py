"""A FLUX.2 klein of random weights, which diffusers and transformers make and save themselves."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from hydit.families.common.random_parts import EncoderSizes, Flux2VaeSizes, Makers, byte_tokenizer, save_parts
from hydit.families.flux2 import FAMILY
from hydit.families.flux2.diffusers_models import Transformer
from hydit.families.flux2.dit import Architecture


@dataclass(frozen=True)
class ModelSizes(Flux2VaeSizes):
    """The sizes of every part. The defaults are those of the 4B."""

    arch: Architecture = Architecture()  # noqa: RUF009
    encoder: EncoderSizes = EncoderSizes()  # noqa: RUF009


def save_random_model(root: Path, sizes: ModelSizes, device: torch.device, max_shard_size: str = "10GB") -> None:
    """Save a whole distilled model with seeded random weights. It is as fast as a trained one, and draws noise."""
    from diffusers import FlowMatchEulerDiscreteScheduler
    from transformers import Qwen3Config, Qwen3ForCausalLM

    large: Makers = {
        "transformer": partial(Transformer.stock_class, **Transformer.config_of(sizes.arch)),
        "text_encoder": partial(Qwen3ForCausalLM, Qwen3Config(**sizes.encoder.text_config(sizes.arch.text_dim))),
        "vae": sizes.vae,
    }
    small: Makers = {
        "tokenizer": byte_tokenizer,
        "scheduler": partial(FlowMatchEulerDiscreteScheduler, use_dynamic_shifting=True),
    }
    index = {"_class_name": FAMILY.stock_pipeline, "is_distilled": True}
    save_parts(root, device, large, small, index, max_shard_size)
