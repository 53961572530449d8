"""What stands in the place of ComfyUI's `Flux` for FLUX.2 klein."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hydit.errors import InputError
from hydit.families.common.hosted import BlockStandIn
from hydit.families.flux2 import HIDDEN_LAYERS
from hydit.families.joint_attention import EncodedPrompt


class DiffusionModel(BlockStandIn):
    refused_options = ("rope_options",)

    def forward(
        self, x: Tensor, timestep: Tensor, context: Tensor, ref_latents: Sequence[Tensor] = (), **others: Any
    ) -> Tensor:
        """The stock model has no layers for `y` and `guidance` either."""
        if context.shape[-1] != len(HIDDEN_LAYERS) * self.hosted.checkpoint.arch.text_dim:
            raise InputError("the conditioning is not this FLUX.2 klein's; load its text encoder with the type flux2")
        if others.get("ref_latents_method") == "index":
            del others["ref_latents_method"]
        self.require_plain(others, unread=("y", "guidance"))

        def states() -> list[EncodedPrompt]:
            return [EncodedPrompt(text, own) for text, *own in zip(context, *ref_latents, strict=True)]

        return self.hosted.velocity(x, timestep, [context, *ref_latents], states)
