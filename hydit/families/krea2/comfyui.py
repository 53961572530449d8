"""What stands in the place of ComfyUI's Krea 2."""

from typing import Any

from torch import Tensor

from hydit.errors import InputError
from hydit.families.common.hosted import BlockStandIn


class DiffusionModel(BlockStandIn):
    def forward(self, x: Tensor, timesteps: Tensor, context: Tensor, **others: Any) -> Tensor:
        """`x` may have an axis of frames, with one frame."""
        arch = self.hosted.checkpoint.arch
        if context.shape[-1] != arch.text_layers * arch.text_dim:
            raise InputError("the conditioning is not Krea 2's; load the text encoder with the type krea2")
        if x.ndim == 5 and x.shape[2] > 1:
            raise InputError(f"the latents have {x.shape[2]} frames, and hydit draws pictures; give one")
        states = context.unflatten(-1, (arch.text_layers, -1))
        return self.velocity(x.flatten(2, -2), timesteps, states, others).reshape(x.shape)
