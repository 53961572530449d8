"""Seeded noise that is the same on every device and in every batch."""

from collections.abc import Sequence

import torch
from torch import Tensor


class RunNoise:
    """All the noise of one run, drawn in upstream's order: initial latents, a ControlNet's hint, then each step's."""

    def __init__(
        self, seeds: Sequence[int], shape: Sequence[int], device: torch.device, has_hint: bool = False
    ) -> None:
        """Each draw is [len(seeds), *shape], and each row has a CPU generator of its own."""
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._shape = (len(seeds), *shape)
        self._device = device
        self.initial = self.draw()
        self.hint = self.draw() if has_hint else None

    def draw(self) -> Tensor:
        noise = torch.empty(self._shape, pin_memory=self._device.type == "cuda")
        for row, generator in zip(noise, self.generators, strict=True):
            row.normal_(generator=generator)
        return noise.to(self._device, non_blocking=True)
