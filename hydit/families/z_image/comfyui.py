"""What stands in the place of ComfyUI's `NextDiT`, when that is a Z-Image."""

from typing import Any

from torch import Tensor

from hydit.families.common.hosted import BlockStandIn


class DiffusionModel(BlockStandIn):
    def forward(self, x: Tensor, timesteps: Tensor, context: Tensor, **others: Any) -> Tensor:
        return self.velocity(x, timesteps, context, others)
