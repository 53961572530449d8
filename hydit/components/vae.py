"""diffusers' VAEs: from latents to pictures of 8 bits, and from pictures to latents."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hydit.catalog.configs import require_settings, require_size_of
from hydit.catalog.family import VaeKind
from hydit.components.precision import wider_precision
from hydit.errors import NonFiniteError
from hydit.messages import Message
from hydit.request.sizes import TILE, Size, exceeds_tile
from hydit.stages.layers import Weights
from hydit.stages.stage import Outputs, Port, Stage
from hydit.weights.pretrained import load_pretrained

SCALE = 8
"""Pixels to a side of one latent of an `AutoencoderKL`."""
PLAIN = VaeKind("AutoencoderKL", channels=4, has_engine=True)

DECODE = "decode"
"""The name of the decoder's stage."""

Decoder = Callable[[Tensor], tuple[Tensor, ...]]
"""What `VaeDecoder.forward` does, by any means."""


def to_bytes(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return one sample's [height, width, channels] bytes, and a sum that shows a NaN which the bytes would hide."""
    pixels = pixels.float()
    levels = (pixels * 127.5 + 127.5).clamp(0, 255).round()
    rgb = levels[0].permute(1, 2, 0).to(torch.uint8)
    return rgb, pixels.sum(dim=(1, 2, 3))


def decoder_input_ports(config: Mapping[str, Any], size: Size, dtype: torch.dtype) -> tuple[Port, ...]:
    return (Port("latents", (1, config["latent_channels"], size[0] // SCALE, size[1] // SCALE), dtype),)


def vae_dtype(wanted: torch.dtype, force_upcast: bool) -> torch.dtype:
    """The stock SDXL VAE overflows in fp16 and says so in its config. The released fp16-fix weights do not."""
    return torch.float32 if wanted == torch.float16 and force_upcast else wanted


class VaeDecoder(torch.nn.Module):
    """The decoding half of diffusers' `AutoencoderKL`."""

    def __init__(self, model: Any, kind: VaeKind = PLAIN) -> None:
        super().__init__()
        self.kind = kind
        self.config = model.config
        self.layers = torch.nn.Sequential(model.post_quant_conv or torch.nn.Identity(), model.decoder)
        for module in self.modules():
            if isinstance(module, torch.nn.SiLU):
                module.inplace = True  # Each follows a norm, whose result is up to 0.5 GB at 1024x1024.

    @staticmethod
    def of(model: Any, kind: VaeKind) -> "VaeDecoder":
        return resolve_name(kind.decoder_class)(model, kind)

    @staticmethod
    def load(folder: Path, device: torch.device, dtype: torch.dtype, kind: VaeKind = PLAIN) -> "VaeDecoder":
        """Load a VAE, which must be of this `kind`."""
        model = _load(folder, kind)
        decoder = VaeDecoder.of(model, kind)
        channels, scale, unread = decoder.traits()
        require_size_of(Message("the scale of the VAE"), folder, scale, kind.scale)
        require_size_of(Message("the channel count of the VAE"), folder, channels, kind.channels)
        require_settings(folder, model.config, dict.fromkeys(unread, False), Message("give the model's own VAE"))
        return decoder.to(device, vae_dtype(dtype, model.config.get("force_upcast", False)))

    def traits(self) -> tuple[int, int, tuple[str, ...]]:
        """Return its latents' channels, its scale, and the settings that must be off."""
        unread = ("latents_mean", "latents_std", *([] if self.kind.has_shift else ["shift_factor"]))
        return self.config.latent_channels, 2 ** (len(self.config.block_out_channels) - 1), unread

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def upsamplers(self) -> list[torch.nn.Module]:
        """Those that take the least memory with channels last."""
        decoder: Any = self.layers[-1]
        return [upsampler for block in decoder.up_blocks for upsampler in block.upsamplers or ()]

    def set_tiles(self, model: Any) -> None:
        """Give diffusers' whole model hydit's size of tile."""
        model.tile_sample_min_size = TILE
        model.tile_latent_min_size = TILE // SCALE

    def encoder_input(self, pixels: Tensor) -> Tensor:
        """`pixels` is [1, channels, height, width]."""
        return pixels

    def pixels(self, latents: Tensor) -> Tensor:
        return self.layers(latents)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Decode one unscaled sample."""
        return to_bytes(self.pixels(latents))

    def stage(self, size: Size) -> Stage:
        """Return `forward` as a pure function of its weights, like the DiT's stages."""

        def decode(w: Weights, latents: Tensor) -> Outputs:
            return torch.func.functional_call(self, dict(w), (latents,))

        outputs = (Port("rgb", (*size, 3), torch.uint8), Port("total", (1,), torch.float32))
        return Stage(DECODE, decode, decoder_input_ports(self.config, size, self.dtype), outputs)

    def unscale(self, latents: Tensor) -> Tensor:
        return (latents / self.config.scaling_factor + (self.config.shift_factor or 0)).to(self.dtype)

    def scaled(self, latents: Tensor) -> Tensor:
        """Undo `unscale`, in the type that `latents` have."""
        return (latents - (self.config.shift_factor or 0)) * self.config.scaling_factor

    @torch.no_grad()
    def images(self, latents: Tensor, decoder: Decoder) -> list[Image.Image]:
        """Decode one picture at a time, which bounds memory and makes each independent of its batch."""
        images = []
        for single in self.unscale(latents).split(1):
            rgb, total = decoder(single)
            if not total.isfinite():
                raise NonFiniteError(
                    "the VAE gave a NaN or an infinity, so no picture was written; try {precision}",
                    precision=wider_precision(rgb.device),
                )
            images.append(Image.fromarray(rgb.contiguous().cpu().numpy()))
        return images


def _load(folder: Path, kind: VaeKind, **options: Any) -> Any:
    import diffusers

    return load_pretrained(getattr(diffusers, kind.class_name), folder, **options)


class FullVae:
    """The encoder is read at first use, and runs in float32. The decoder is that of `vae`."""

    def __init__(self, folder: Path, vae: VaeDecoder, device: torch.device) -> None:
        self._folder = folder
        self._vae = vae
        self._device = device
        self.tiled = False
        """Whether the job at hand takes every large picture in tiles."""
        self.is_short = False
        """Whether the GPU is short of memory, so that the encoder must leave nothing there."""

    @cached_property
    def _model(self) -> Any:
        model = _load(self._folder, self._vae.kind, dtype=torch.float32)
        model.post_quant_conv, model.decoder = self._vae.layers
        self._vae.set_tiles(model)
        return model

    @torch.no_grad()
    def encode(self, image: Image.Image, noise: Tensor | None = None, tiled: bool = False) -> Tensor:
        """Return scaled latents: the mean, or a sample for each row of `noise`."""
        if not self.is_short:
            return self._encode(image, noise, tiled)
        # Among the encoder's freed activations, the latents would keep half a gigabyte from the DiT's stream.
        latents = self._encode(image, noise, tiled).cpu()
        self._model.encoder.cpu()
        torch.cuda.empty_cache()
        return latents.to(self._device)

    def _encode(self, image: Image.Image, noise: Tensor | None, tiled: bool) -> Tensor:
        self._model.use_tiling = tiled or (self.tiled and exceeds_tile((image.height, image.width)))
        if self._vae.config.get("in_channels") == 4:
            image = image.convert("RGBA")
        pixels = torch.from_numpy(np.array(image)).to(self._device).permute(2, 0, 1)[None].div(127.5).sub_(1)
        latent_dist = self._model.to(self._device).encode(self._vae.encoder_input(pixels)).latent_dist
        latents = latent_dist.mean.flatten(2, -2)
        if noise is not None:
            latents = latents + latent_dist.std.flatten(2, -2) * noise
        return self._vae.scaled(latents)
