"""hydit's DiT in the place of diffusers' `Flux2Transformer2DModel`."""

from typing import Any

import torch
from diffusers import Flux2Transformer2DModel
from torch import Tensor

from hydit.families.common.drop_in import BlockTransformer, reply, require_positions
from hydit.families.flux2 import HIDDEN_LAYERS
from hydit.families.flux2.dit import CHANNELS, Architecture, KleinCheckpoint, KleinDiT
from hydit.families.joint_attention import EncodedPrompt, Grid


class Transformer(BlockTransformer):
    checkpoint_class = KleinCheckpoint
    stock_class = Flux2Transformer2DModel
    pipelines = ("Flux2KleinPipeline", "Flux2KleinInpaintPipeline")

    @staticmethod
    def config_of(arch: Architecture) -> dict[str, Any]:
        return {
            **KleinCheckpoint.fixed_config,
            "in_channels": CHANNELS,
            "num_layers": arch.depth,
            "num_single_layers": arch.single_depth,
            "num_attention_heads": arch.heads,
            "joint_attention_dim": len(HIDDEN_LAYERS) * arch.text_dim,
            "mlp_ratio": arch.mlp_dim / arch.dim,
        }

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        img_ids: Tensor,
        txt_ids: Tensor,
        guidance: Tensor | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        """It returns the new picture's tokens alone."""
        grids = _grids(*(ids.cpu().reshape(-1, *ids.shape[-2:])[0] for ids in (img_ids, txt_ids)))
        parts = hidden_states.mT.split([height * width for height, width in grids], dim=2)
        latents, *references = (part.unflatten(2, grid) for part, grid in zip(parts, grids, strict=True))

        def states() -> list[EncodedPrompt]:
            return [EncodedPrompt(text, own) for text, *own in zip(encoder_hidden_states, *references, strict=True)]

        velocity = self.velocity(latents, timestep, [encoder_hidden_states, *references], states)
        return reply(velocity.flatten(2).mT, return_dict)

    @staticmethod
    def blocks_to_compile(stock: Any) -> list[torch.nn.Module]:
        return [*stock.transformer_blocks, *stock.single_transformer_blocks]


def _grids(img_ids: Tensor, txt_ids: Tensor) -> list[Grid]:
    """Return the grid of each picture, whose last token lies in its last row and column."""
    _, counts = img_ids[:, 0].unique_consecutive(return_counts=True)
    grids = [(int(row) + 1, int(column) + 1) for _, row, column, _ in img_ids[counts.cumsum(0) - 1]]
    require_positions(KleinDiT.positions(grids, len(txt_ids)), (img_ids, txt_ids))
    return grids
