"""hydit's DiT in the place of diffusers' `QwenImage21Transformer2DModel`."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import QwenImage21Transformer2DModel
from torch import Tensor

from hydit.families.common.drop_in import BlockTransformer, reply
from hydit.families.qwen_image.dit import CHANNELS, Architecture, EncodedPrompt, QwenImageCheckpoint


class Transformer(BlockTransformer):
    checkpoint_class = QwenImageCheckpoint
    stock_class = QwenImage21Transformer2DModel
    pipelines = ("QwenImage21Pipeline",)

    @staticmethod
    def config_of(arch: Architecture) -> dict[str, Any]:
        return {
            **QwenImageCheckpoint.fixed_config,
            "in_channels": CHANNELS,
            "num_layers": arch.depth,
            "num_attention_heads": arch.heads,
            "context_in_dim": arch.text_dim,
            "mlp_ratio": arch.mlp_dim // arch.dim,
        }

    @property
    def transformer_blocks(self) -> range:
        """The pipeline counts them."""
        return range(self.config.num_layers)

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        img_shapes: Sequence[Sequence[tuple[int, int, int]]],
        img_mask: Tensor,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        kv_cache: Any = None,
        kv_cache_mode: str | None = None,
        return_dict: bool = True,
    ) -> Any:
        """It keeps the prefix's keys and values by itself, and returns the new picture's tokens alone."""
        text = encoder_hidden_states
        mask = text.new_ones(text.shape[:2]) if encoder_hidden_states_mask is None else encoder_hidden_states_mask
        grids = [shape[1:] for shape in img_shapes[0]]
        parts = hidden_states.transpose(1, 2).split([height * width for height, width in grids], dim=2)
        *pictures, latents = (part.unflatten(2, grid) for part, grid in zip(parts, grids, strict=True))
        given = [text, mask, *pictures]

        def states() -> list[EncodedPrompt]:
            prompts: list[EncodedPrompt] = []
            for sample, seen in enumerate(mask.bool()):
                if sample and all(torch.equal(tensor[sample], tensor[sample - 1]) for tensor in given):
                    prompts.append(prompts[-1])
                else:
                    is_slot = img_mask[0, : len(seen)][seen].bool()
                    prompts.append(
                        EncodedPrompt(text[sample, seen], is_slot, [picture[sample] for picture in pictures])
                    )
            return prompts

        return reply(self.velocity(latents, timestep, given, states).flatten(2).transpose(1, 2), return_dict)
