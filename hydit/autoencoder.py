"""The whole VAE, for what the plain decoder does not do: encoding pictures, and working in tiles."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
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
        return model

    @torch.no_grad()
    def encode(self, image: Image.Image, noise: Tensor | None = None) -> Tensor:
        """Scaled latents: the mean, or a sample for each row of `noise`."""
        pixels = torch.from_numpy(np.array(image)).to(self._device).permute(2, 0, 1)[None] / 127.5 - 1
        spread = self._model.to(self._device).encode(pixels).latent_dist
        return (spread.mean if noise is None else spread.mean + spread.std * noise) * self._vae.config.scaling_factor

    def tiled_decoder(self) -> Decoder:
        return lambda latents: to_bytes(self._model.decode(latents).sample)
