"""Using little memory: whether a GPU needs --low-vram, and many tensors cut from few allocations."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hydit.components.precision import resolve_precision
from hydit.errors import InputError
from hydit.messages import Message
from hydit.request.features import Features
from hydit.request.settings import Settings
from hydit.stages.layers import Weights


def card_bytes(device: torch.device) -> float:
    """Return the size of a GPU's memory. That of the CPU counts as endless."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf


def needs_low_vram(settings: Settings, device: torch.device, features: Features) -> bool:
    if settings.low_vram is not None:
        return settings.low_vram
    return card_bytes(device) < features.memory[resolve_precision(settings, device, features)].plain


def require_room(precision: str, card: float, features: Features) -> None:
    """Refuse a precision that cannot fit in a GPU of `card` bytes, even with --low-vram."""
    least = features.memory[precision].least
    if card < least:
        fitting = [other for other, memory in features.memory.items() if memory.least <= card]
        remedy = f"use --precision {fitting[0]}" if fitting else Message("use a larger GPU, or a smaller model")
        raise InputError(
            "{family} needs {least:g} GB in {precision}, and this GPU has {card:.1f}; {remedy}",
            family=features.title,
            least=least / 1e9,
            precision=precision,
            card=card / 1e9,
            remedy=remedy,
        )


ALIGNMENT = 512  # Bytes, as PyTorch's own allocations have.
PINNED_SLAB = 2**28  # PyTorch rounds pinned allocations up to a power of two.


def _aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def allocate_like(templates: Weights, device: torch.device, pinned: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yield empty tensors, whose memory is taken as they are asked for.

    A GPU reads `pinned` host memory much faster.

    One at a time, PyTorch would round away a tenth of a model's size on the GPU, and a third in pinned memory.
    """
    remaining = sum(_aligned(template.nbytes) for template in templates.values())
    slab = torch.empty(0)
    for name, template in templates.items():
        space = _aligned(template.nbytes)
        if len(slab) < space:
            size = max(space, min(remaining, PINNED_SLAB)) if pinned else remaining
            slab = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
        yield name, slab[: template.nbytes].view(template.dtype).view(template.shape)
        slab = slab[space:]
        remaining -= space
