"""Seeded noise that is the same on every device and in every batch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def seeded_noise(seeds: Sequence[int], shape: tuple[int, ...], device: torch.device) -> Iterator[Tensor]:
    """Endless draws of [len(seeds), *shape]. Each row has a CPU generator of its own."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    while True:
        noise = torch.empty(len(seeds), *shape, pin_memory=device.type == "cuda")
        for row, generator in zip(noise, generators, strict=True):
            row.normal_(generator=generator)
        yield noise.to(device, non_blocking=True)
