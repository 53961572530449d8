"""From latents to 8-bit RGB."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from hydit.errors import InputError, NonFiniteError
from hydit.weights.pretrained import load_pretrained

SCALE = 8
"""Pixels to a side of one latent."""


class Vae:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        from diffusers import AutoencoderKL

        self.model = load_pretrained(AutoencoderKL, folder)
        if (scale := 2 ** (len(self.model.config.block_out_channels) - 1)) != SCALE:
            raise InputError(f"the VAE in {folder} scales by {scale}, and HunyuanDiT needs {SCALE}; use the SDXL VAE")
        # The stock SDXL VAE overflows in fp16 and says so in its config. The released fp16-fix weights do not.
        self.dtype = torch.float32 if dtype == torch.float16 and self.model.config.force_upcast else dtype
        torch.nn.Module.to(self.model, device, self.dtype)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Image.Image]:
        """One picture at a time, which bounds memory and makes each independent of its batch."""
        images = []
        for single in (latents / self.model.config.scaling_factor).to(self.dtype).split(1):
            pixels = self.model.decode(single).sample[0].float()
            if not pixels.isfinite().all():
                raise NonFiniteError(
                    "the VAE gave a NaN or an infinity, so no picture was written; try --precision bf16"
                )
            rgb = (pixels * 127.5 + 127.5).clamp(0, 255).round().to(torch.uint8)
            images.append(Image.fromarray(rgb.permute(1, 2, 0).contiguous().cpu().numpy()))
        return images
