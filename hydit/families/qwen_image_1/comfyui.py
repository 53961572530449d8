"""What stands in the place of ComfyUI's `QwenImageTransformer2DModel`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.errors import InputError
from hydit.families.common.hosted import BlockStandIn
from hydit.families.qwen_image_1.dit import EncodedPrompt

AT_ZERO = "index_timestep_zero"


def _one_frame(latents: Tensor) -> Tensor:
    """Return [batch, channels, height, width], padded to whole patches as ComfyUI does."""
    _, _, frames, height, width = latents.shape
    if frames > 1:
        raise InputError(f"the latents have {frames} frames, and hydit draws pictures; give one")
    return F.pad(latents[:, :, 0], (0, width % 2, 0, height % 2), mode="circular")


class DiffusionModel(BlockStandIn):
    def forward(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        attention_mask: Tensor | None = None,
        ref_latents: Sequence[Tensor] = (),
        **others: Any,
    ) -> Tensor:
        if context.shape[-1] != self.hosted.checkpoint.arch.text_dim:
            raise InputError("the conditioning is not Qwen-Image 1's; load the text encoder with the type qwen_image")
        method = others.get("ref_latents_method", self.stock.default_ref_method)
        if method in ("index", AT_ZERO):
            others.pop("ref_latents_method", None)
        self.require_plain(others, unread=())
        references = list(map(_one_frame, ref_latents))
        mask = context.new_ones(context.shape[:2]) if attention_mask is None else attention_mask

        def states() -> list[EncodedPrompt]:
            samples = zip(context, mask.bool(), *references, strict=True)
            return [EncodedPrompt(own[seen], rest, method == AT_ZERO, as_comfyui=True) for own, seen, *rest in samples]

        given = [context, mask, torch.tensor(method == AT_ZERO), *references]
        coming = others.get("transformer_options", {}).get("sample_sigmas")
        velocity = self.hosted.velocity(_one_frame(x), timestep, given, states, None, coming)
        return velocity[:, :, None, : x.shape[-2], : x.shape[-1]]
