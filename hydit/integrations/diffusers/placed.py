"""A module that diffusers can move and cast, while hydit holds its weights."""

from collections.abc import Callable

import torch

from hydit.host.private_torch import MoveAwareModule


class PlacedModule(MoveAwareModule):
    """One empty parameter follows `.to()`. The real tensors cannot, since 8-bit ones must never be cast."""

    # From diffusers' mixins.
    device: torch.device
    dtype: torch.dtype
    register_to_config: Callable[..., None]

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self.anchor = torch.nn.Parameter(torch.empty(0, device=device, dtype=dtype), requires_grad=False)
        self._place = (self.anchor.device, dtype)

    def after_move(self) -> None:
        place = (self.anchor.device, self.anchor.dtype)
        if place != self._place:
            self._place = place
            self.unload()

    def unload(self) -> None:
        """Free the copy on the device. The next call makes one in the new place."""
        raise NotImplementedError
