"""hydit's DiT in the place of diffusers' `Krea2Transformer2DModel`."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import Krea2Transformer2DModel
from torch import Tensor

from hydit.families.common.dit import HEAD_DIM
from hydit.families.common.drop_in import BlockTransformer, reply
from hydit.families.krea2.dit import PATCH, PATCH_VALUES, Architecture, Krea2Checkpoint


class Transformer(BlockTransformer):
    checkpoint_class = Krea2Checkpoint
    stock_class = Krea2Transformer2DModel
    pipelines = ("Krea2Pipeline",)

    @staticmethod
    def config_of(arch: Architecture) -> dict[str, Any]:
        return {
            **Krea2Checkpoint.fixed_config,
            "in_channels": PATCH_VALUES,
            "num_layers": arch.depth,
            "num_attention_heads": arch.heads,
            "num_key_value_heads": arch.kv_heads,
            "intermediate_size": arch.mlp_dim,
            "text_hidden_dim": arch.text_dim,
            "num_text_layers": arch.text_layers,
            "text_num_attention_heads": arch.text_dim // HEAD_DIM,
            "text_num_key_value_heads": arch.text_kv_heads,
            "text_intermediate_size": arch.text_mlp_dim,
            "num_layerwise_text_blocks": arch.layerwise_depth,
            "num_refiner_text_blocks": arch.refiner_depth,
        }

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        position_ids: Tensor,
        encoder_attention_mask: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        """`position_ids` must be the stock pipeline's. Only the last is read, for the picture's shape."""
        text = encoder_hidden_states
        mask = text.new_ones(text.shape[:2]) if encoder_attention_mask is None else encoder_attention_mask
        grid = [int(last) + 1 for last in position_ids[-1, 1:].tolist()]
        latents = F.pixel_shuffle(hidden_states.transpose(1, 2).unflatten(2, grid), PATCH)

        def states() -> list[Tensor]:
            return [state[seen.bool()] for state, seen in zip(text, mask, strict=True)]

        velocity = self.velocity(latents, timestep, [text, mask], states)
        return reply(F.pixel_unshuffle(velocity, PATCH).flatten(2).transpose(1, 2), return_dict)
