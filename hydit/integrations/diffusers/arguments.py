"""Arguments in diffusers' forms, turned into hydit's."""

from typing import Any

import torch
from torch import Tensor

from hydit.errors import InputError
from hydit.model.architecture import PATCH, Architecture
from hydit.request.settings import Settings

_SETTINGS = ("precision", "preset", "scales", "engine_dir", "attention", "vae", "profiles")


def hosted_settings(mode: str, options: dict[str, Any]) -> Settings:
    others = options.keys() - set(_SETTINGS)
    if others:
        raise InputError(f"a drop-in transformer takes {', '.join(_SETTINGS)}; for {min(others)}, use hydit.Pipeline")
    return Settings(mode=mode, **options)


def rotary_from_diffusers(
    tables: tuple[Tensor, Tensor] | None, latents: Tensor, arch: Architecture
) -> tuple[Tensor, Tensor]:
    if tables is None:
        sin = torch.zeros(latents[0, 0].numel() // PATCH**2, arch.head_size // 2, device=latents.device)
        return sin + 1, sin
    # Diffusers repeats each entry for both channels of its pair.
    cos, sin = (table[:, ::2].to(latents.device, torch.float32).contiguous() for table in tables)
    return cos, sin
