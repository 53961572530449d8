"""Random weights, a small tokenizer, and saving a model of them through diffusers and transformers."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hydit.backends.checks import random_like
from hydit.catalog.configs import Card
from hydit.components.chat import CHAT_TEMPLATE
from hydit.families.common import FLUX2_VAE
from hydit.families.common.qwen_configs import VISION_LANGUAGE_ROPE
from hydit.host.files import write_atomically
from hydit.weights.pretrained import reading

Makers = Mapping[str, Callable[[], Any]]
"""For each folder of a model, what makes its part."""

SPECIAL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>")


@dataclass(frozen=True)
class EncoderSizes:
    """The defaults are those of Qwen3's models of 4B."""

    layers: int = 36
    heads: int = 32
    mlp_dim: int = 9728
    head_dim: int = 128
    vocabulary: int = 151936
    vision_layers: int = 27
    vision_dim: int = 1152

    def text_config(self, dim: int) -> dict[str, Any]:
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": dim,
            "intermediate_size": self.mlp_dim,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads // 4,
            "head_dim": self.head_dim,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        }

    def vision_language_config(self, dim: int) -> Any:
        from transformers import Qwen3VLConfig

        vision = {
            "depth": self.vision_layers,
            "hidden_size": self.vision_dim,
            "intermediate_size": 4 * self.vision_dim,
            "out_hidden_size": dim,
            "deepstack_visual_indexes": [self.vision_layers // 3],
        }
        _, _, start, end, picture = byte_tokenizer().convert_tokens_to_ids(SPECIAL_TOKENS)
        ids = {"vision_start_token_id": start, "vision_end_token_id": end, "image_token_id": picture}
        text = self.text_config(dim) | {"rope_parameters": dict(VISION_LANGUAGE_ROPE)}
        return Qwen3VLConfig(text_config=text, vision_config=vision, **ids)


@dataclass(frozen=True, kw_only=True)
class Flux2VaeSizes:
    vae_channels: tuple[int, ...] = (128, 256, 512, 512)
    vae_layers: int = 2
    vae_groups: int = 32

    def vae(self) -> Any:
        from diffusers import AutoencoderKLFlux2

        return AutoencoderKLFlux2(**FLUX2_VAE.config(self.vae_channels, self.vae_layers, self.vae_groups)).eval()


def byte_tokenizer() -> Any:
    """Return Qwen's kind of tokenizer, with a token for each byte."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocabulary = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=CHAT_TEMPLATE)
    tokenizer.add_tokens(list(SPECIAL_TOKENS), special_tokens=True)
    return tokenizer


def save_parts(
    root: Path,
    device: torch.device,
    large: Makers,
    small: Makers,
    index: Mapping[str, Any],
    max_shard_size: str,
) -> None:
    """Save each part in its folder, and a model_index.json that has `index` too.

    The `large` parts get weights of which each matters. As initialised, gates are nearly shut and attention is even.
    """
    from accelerate import init_empty_weights

    listed = {}
    for name, make in {**large, **small}.items():
        with torch.random.fork_rng([]), init_empty_weights() if name in large else nullcontext():
            torch.manual_seed(0)
            part = make()
        if name in large:
            templates = {key: tensor.to(torch.bfloat16) for key, tensor in part.state_dict().items()}
            part.load_state_dict(random_like(templates, torch.Generator(device).manual_seed(0)), assign=True)
        with reading(root):
            part.save_pretrained(root / name, **({"max_shard_size": max_shard_size} if name in large else {}))
        listed[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
        del part
        torch.cuda.empty_cache()
    write_atomically(root / "model_index.json", json.dumps({**listed, **index}, indent=1).encode())
    Card(description="random weights").write(root)
