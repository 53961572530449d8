"""The whole VAE, for what the plain decoder does not do: encoding pictures, previews, and working in tiles."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.vae import SCALE, Decoder, Vae, to_bytes
from hydit.weights.pretrained import load_pretrained

TILE = 512
"""Pixels a side. Memory follows the tile and not the picture, at the cost of a slightly different result."""


class Autoencoder:
    """Reads its weights at first use. The encoder runs in float32, and the decoder is that of `vae`."""

    def __init__(self, folder: Path, vae: Vae, device: torch.device, tiled: bool) -> None:
        self._folder, self._vae, self._device, self._tiled = folder, vae, device, tiled

    @cached_property
    def _model(self) -> Any:
        from diffusers import AutoencoderKL

        model = load_pretrained(AutoencoderKL, self._folder, dtype=torch.float32)
        model.post_quant_conv, model.decoder = self._vae.layers
        model.tile_sample_min_size, model.tile_latent_min_size, model.use_tiling = TILE, TILE // SCALE, self._tiled
        return model.to(self._device)

    @torch.no_grad()
    def encode(self, image: Image.Image, noise: Tensor | None = None) -> Tensor:
        """Scaled latents: the mean, or a sample for each row of `noise`."""
        pixels = torch.from_numpy(np.array(image)).to(self._device).permute(2, 0, 1)[None] / 127.5 - 1
        spread = self._model.encode(pixels).latent_dist
        return (spread.mean if noise is None else spread.mean + spread.std * noise) * self._vae.config.scaling_factor

    def tiled_decoder(self) -> Decoder:
        return lambda latents: to_bytes(self._model.decode(latents).sample)

    @cached_property
    def _colours(self) -> Tensor:
        """The affine map from a latent to its mean colour that best fits some textured patches."""
        draw = torch.Generator().manual_seed(0)
        patches = F.interpolate(torch.rand(1, 3, 4, 4, generator=draw), size=256)
        texture = F.interpolate(torch.randn(1, 1, 40, 40, generator=draw), size=256, mode="bicubic")
        pixels = (255 * (patches + texture / 10)).clamp(0, 255)[0]
        latents = self.encode(Image.fromarray(pixels.permute(1, 2, 0).byte().numpy()))[0].cpu()
        known = F.pad(latents.flatten(1).T, (0, 1), value=1)
        return torch.linalg.lstsq(known, F.avg_pool2d(pixels, SCALE).flatten(1).T).solution

    def preview(self, latents: Tensor) -> Image.Image:
        """A rough picture of the first sample, an eighth of the size, at no cost to the GPU."""
        colours = F.pad(latents[0].cpu().permute(1, 2, 0), (0, 1), value=1) @ self._colours
        return Image.fromarray(colours.nan_to_num().clamp(0, 255).byte().numpy())
