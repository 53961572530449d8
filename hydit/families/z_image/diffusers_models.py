"""hydit's DiT in the place of diffusers' `ZImageTransformer2DModel`."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import ZImageTransformer2DModel
from torch import Tensor

from hydit.errors import InputError
from hydit.families.common.drop_in import BlockTransformer, reply
from hydit.families.z_image import FAMILY
from hydit.families.z_image.dit import Architecture, ZImageCheckpoint


class Transformer(BlockTransformer):
    checkpoint_class = ZImageCheckpoint
    stock_class = ZImageTransformer2DModel
    pipelines = ("ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline")
    in_channels = FAMILY.vae.channels

    @staticmethod
    def config_of(arch: Architecture) -> dict[str, Any]:
        return {
            **ZImageCheckpoint.fixed_config,
            "in_channels": FAMILY.vae.channels,
            "dim": arch.dim,
            "n_layers": arch.depth,
            "n_refiner_layers": arch.refiner_depth,
            "n_heads": arch.heads,
            "n_kv_heads": arch.kv_heads,
            "cap_feat_dim": arch.text_dim,
        }

    @torch.no_grad()
    def forward(
        self,
        x: Sequence[Tensor],
        t: Tensor,
        cap_feats: Sequence[Tensor],
        return_dict: bool = True,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """As in diffusers, `x` has [channels, 1, height, width] for each sample, and `t` goes from 0 at noise to 1."""
        if len({tuple(sample.shape) for sample in x}) > 1 or x[0].shape[1] != 1:
            raise InputError(
                "an accelerated Z-Image takes pictures of one size in each call; make a call for each size"
            )
        velocity = self.velocity(torch.stack(list(x))[:, :, 0], 1 - t.float(), cap_feats, lambda: cap_feats)
        return reply(list(-velocity.unsqueeze(2)), return_dict)

    @staticmethod
    def blocks_to_compile(stock: Any) -> list[torch.nn.Module]:
        """The text's refiner would compile again for each length."""
        return [*stock.noise_refiner, *stock.layers]
