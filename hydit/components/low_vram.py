"""Whether a GPU needs --low-vram."""

import logging

import torch

from hydit.host.devices import describe
from hydit.request.settings import Settings

log = logging.getLogger(__name__)

SMALL_CARD = 14e9  # Bytes. A plain run takes 11 GB, which a 12 GB card that also drives a screen may not have.


def needs_low_vram(settings: Settings, device: torch.device) -> bool:
    if settings.low_vram is not None or device.type != "cuda":
        return bool(settings.low_vram)
    return torch.cuda.get_device_properties(device).total_memory < SMALL_CARD


def resolve_low_vram(settings: Settings, device: torch.device) -> bool:
    """Like `needs_low_vram`, and says so when the card decides."""
    low_vram = needs_low_vram(settings, device)
    if low_vram and settings.low_vram is None:
        memory = torch.cuda.get_device_properties(device).total_memory
        log.info("%s has %.0f GB, so --low-vram is on. --no-low-vram turns it off.", describe(device), memory / 2**30)
    return low_vram
