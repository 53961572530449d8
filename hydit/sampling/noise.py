"""Seeded noise that is the same on every device and in every batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hydit.request.request import Job


class RunNoise:
    """All the noise of one run, in the order that the model's reference draws it.

    That is a sample of the input picture's latents, the initial latents, a ControlNet's hint, and then each step's.
    """

    def __init__(
        self,
        seeds: Sequence[int],
        shape: Sequence[int],
        device: torch.device,
        has_hint: bool = False,
        samples_image: bool = False,
    ) -> None:
        """Each draw is [len(seeds), *shape], and each row has a CPU generator of its own."""
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._shape = (len(seeds), *shape)
        self._device = device
        self.image = self.draw() if samples_image else None
        self.initial = self.draw()
        self.hint = self.draw() if has_hint else None

    @classmethod
    def of(cls, job: Job, shape: Sequence[int], device: torch.device, samples_image: bool = False) -> "RunNoise":
        """`shape` is that of the job's latents."""
        return cls(job.seeds, shape[1:], device, job.control is not None, samples_image and job.image is not None)

    def draw(self) -> Tensor:
        noise = torch.empty(self._shape, pin_memory=self._device.type == "cuda")
        for row, generator in zip(noise, self.generators, strict=True):
            row.normal_(generator=generator)
        return noise.to(self._device, non_blocking=True)
