"""Random DiT weights, for checking engines and for benchmarks."""

import math

import torch
from torch import Tensor

from hydit.model.architecture import Architecture
from hydit.model.dit import DiT
from hydit.model.eight_bit import FORMATS
from hydit.model.layers import Weights


def random_like(like: Weights, generator: torch.Generator) -> dict[str, Tensor]:
    """Scaled so that every layer keeps activations near 1, and so that every tensor matters."""
    weights = {}
    for name, template in like.items():
        noise = torch.randn(template.shape, generator=generator, device=generator.device)
        if not name.endswith((".weight", "_scale")):
            noise *= 0.1
        elif template.ndim == 1:
            noise = 1 + 0.1 * noise
        else:
            noise /= math.sqrt(template[0].numel())
        form = FORMATS.get(template.dtype)
        weights[name] = form.encode(noise, form.weight_step) if form else noise.to(template.dtype)
    return weights


def random_dit(arch: Architecture, device: torch.device, dtype: torch.dtype, seed: int = 0) -> DiT:
    generator = torch.Generator(device).manual_seed(seed)
    return DiT(arch, random_like(DiT.meta(arch, dtype).weights, generator))
