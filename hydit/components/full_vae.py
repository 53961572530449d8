"""The whole VAE, for what the plain decoder does not do: encoding pictures, and working in tiles."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hydit.components.tiled_decoder import decode_in_tiles
from hydit.components.vae_decoder import SCALE, Decoder, VaeDecoder
from hydit.request.sizes import TILE
from hydit.weights.pretrained import load_pretrained


class FullVae:
    """The encoder is read at first use, and runs in float32. The decoder is that of `vae`."""

    def __init__(self, folder: Path, vae: VaeDecoder, device: torch.device, tiled: bool) -> None:
        self._folder = folder
        self._vae = vae
        self._device = device
        self._tiled = tiled

    @cached_property
    def _model(self) -> Any:
        from diffusers import AutoencoderKL

        model = load_pretrained(AutoencoderKL, self._folder, dtype=torch.float32)
        model.post_quant_conv, model.decoder = self._vae.layers
        model.tile_sample_min_size = TILE
        model.tile_latent_min_size = TILE // SCALE
        model.use_tiling = self._tiled
        return model

    @torch.no_grad()
    def encode(self, image: Image.Image, noise: Tensor | None = None) -> Tensor:
        """Scaled latents: the mean, or a sample for each row of `noise`."""
        pixels = torch.from_numpy(np.array(image)).to(self._device).permute(2, 0, 1)[None] / 127.5 - 1
        latent_dist = self._model.to(self._device).encode(pixels).latent_dist
        latents = latent_dist.mean
        if noise is not None:
            latents = latents + latent_dist.std * noise
        return latents * self._vae.config.scaling_factor

    def tiled_decoder(self) -> Decoder:
        return partial(decode_in_tiles, self._vae)
