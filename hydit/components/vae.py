"""diffusers' VAEs: from latents to pictures of 8 bits, and from pictures to latents.

Qwen-Image's are made for video. Their own layers pad a frame to three, and copy each activation to float32, so they get
layers that do the same for one frame in less time and memory. There, tensors are [1, channels, 1, height, width].
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.components.precision import wider_precision
from hydit.errors import NonFiniteError
from hydit.families.protocol import VaeKind
from hydit.messages import Message
from hydit.request.sizes import TILE, Size, exceeds_tile
from hydit.stages.layers import Weights
from hydit.stages.stage import Outputs, Port, Stage
from hydit.weights.configs import require_settings, require_size_of
from hydit.weights.pretrained import load_pretrained

LEAST_NORM = 1e-12  # That of `F.normalize`.


class _Convolution(torch.nn.Module):
    """The frames before the first are zeros, so only the last plane of a causal kernel counts."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        weight = stock.weight[:, :, -1] if stock.weight.ndim == 5 else stock.weight
        self.weight = torch.nn.Parameter(weight.contiguous(memory_format=torch.channels_last), requires_grad=False)
        self.bias = stock.bias

    def forward(self, x: Tensor) -> Tensor:
        frame = x.squeeze(2).contiguous(memory_format=torch.channels_last)
        return F.conv2d(frame, self.weight, self.bias, padding=self.weight.shape[-1] // 2).unsqueeze(2)


class _Norm(torch.nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(stock.gamma.flatten(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.movedim(1, -1), self.weight.shape, self.weight, LEAST_NORM**2).movedim(-1, 1)


class _Shortcut(torch.nn.Module):
    """It spreads copies of the channels over frames and pixels, of which the last frame is kept."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.side = stock.factor_s
        sources = torch.arange(stock.in_channels).repeat_interleave(stock.repeats)
        self.sources = sources.view(stock.out_channels, stock.factor_t, self.side, self.side)[:, -1]

    def forward(self, x: Tensor, first_chunk: bool) -> Tensor:
        pixels = x[0, :, 0].movedim(0, -1)
        height, width, _ = pixels.shape
        spread = x.new_empty(height, self.side, width, self.side, len(self.sources))
        for row in range(self.side):
            spread[:, row] = pixels[..., self.sources[:, row].T]
        return spread.view(1, 1, self.side * height, self.side * width, -1).movedim(-1, 1)


def _upsample(stock: Any) -> torch.nn.Module:
    return torch.nn.Upsample(scale_factor=stock.scale_factor, mode=stock.mode)


_BY_ENDING = {"CausalConv3d": _Convolution, "RMS_norm": _Norm, "DupUp3D": _Shortcut, "Upsample": _upsample}


def use_frame_layers(layers: torch.nn.Module) -> None:
    """Put these layers in the place of diffusers' own, wherever `layers` has them."""
    for name, module in list(layers.named_modules()):
        for ending, make in _BY_ENDING.items():
            if type(module).__name__.endswith(ending):
                layers.set_submodule(name, make(module))


SCALE = 8
"""Pixels to a side of one latent of an `AutoencoderKL`."""
PLAIN = VaeKind("AutoencoderKL", channels=4)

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

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, kind: VaeKind = PLAIN) -> "VaeDecoder":
        """Load a VAE, which must be of this `kind`. One of video's gives a `FrameDecoder`."""
        model = _load(folder, kind)
        decoder = cls(model, kind) if kind.is_plain else FrameDecoder(model, kind)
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

    def pixels(self, latents: Tensor) -> Tensor:
        return self.layers(latents)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Decode one unscaled sample."""
        return to_bytes(self.pixels(latents))

    def latent_shape(self, size: Size) -> tuple[int, ...]:
        return self.kind.channels, size[0] // self.kind.scale, size[1] // self.kind.scale

    def stage(self, size: Size) -> Stage:
        """Return `forward` as a pure function of its weights, like the DiT's stages."""

        def decode(w: Weights, latents: Tensor) -> Outputs:
            return torch.func.functional_call(self, dict(w), (latents,))

        outputs = (Port("rgb", (*size, 3), torch.uint8), Port("total", (1,), torch.float32))
        return Stage(DECODE, decode, decoder_input_ports(self.config, size, self.dtype), outputs, layers=("",))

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


class FrameDecoder(VaeDecoder):
    """The decoding half of one of Qwen-Image's VAEs, which take a picture for the first frame of a video."""

    def __init__(self, model: Any, kind: VaeKind) -> None:
        super().__init__(model, kind)
        use_frame_layers(self.layers)

    def traits(self) -> tuple[int, int, tuple[str, ...]]:
        return self.config.z_dim, 2 ** len(self.config.temperal_downsample), ("patch_size",)

    def pixels(self, latents: Tensor) -> Tensor:
        """diffusers' `decode` would also keep each layer's input, for frames that never come."""
        convolution, decoder = self.layers
        options = {"first_chunk": True} if "is_residual" in self.config else {}
        return decoder(convolution(latents.unsqueeze(2)), **options).squeeze(2)

    def unscale(self, latents: Tensor) -> Tensor:
        mean, deviation = self._moments(latents)
        return (latents * deviation + mean).to(self.dtype)

    def scaled(self, latents: Tensor) -> Tensor:
        mean, deviation = self._moments(latents)
        return (latents - mean) / deviation

    def _moments(self, like: Tensor) -> Tensor:
        return like.new_tensor([self.config.latents_mean, self.config.latents_std])[..., None, None]


def _load(folder: Path, kind: VaeKind, **options: Any) -> Any:
    import diffusers

    return load_pretrained(getattr(diffusers, kind.class_name), folder, **options)


class FullVae:
    """The encoder is read at first use, and runs in float32. The decoder is that of `vae`."""

    def __init__(self, folder: Path, vae: VaeDecoder, device: torch.device, tiled: bool) -> None:
        self._folder = folder
        self._vae = vae
        self._device = device
        self._tiled = tiled

    @cached_property
    def _model(self) -> Any:
        model = _load(self._folder, self._vae.kind, dtype=torch.float32)
        model.post_quant_conv, model.decoder = self._vae.layers
        if self._vae.kind.is_plain:
            model.tile_sample_min_size = TILE
            model.tile_latent_min_size = TILE // SCALE
        else:
            model.enable_tiling(TILE, TILE, TILE * 3 // 4, TILE * 3 // 4)
        return model

    @torch.no_grad()
    def encode(self, image: Image.Image, noise: Tensor | None = None, tiled: bool = False) -> Tensor:
        """Return scaled latents: the mean, or a sample for each row of `noise`."""
        self._model.use_tiling = tiled or (self._tiled and exceeds_tile((image.height, image.width)))
        if self._vae.config.get("in_channels") == 4:
            image = image.convert("RGBA")
        pixels = torch.from_numpy(np.array(image)).to(self._device).permute(2, 0, 1)[None].div(127.5).sub_(1)
        frames = pixels if self._vae.kind.is_plain else pixels.unsqueeze(2)
        latent_dist = self._model.to(self._device).encode(frames).latent_dist
        latents = latent_dist.mean.flatten(2, -2)
        if noise is not None:
            latents = latents + latent_dist.std.flatten(2, -2) * noise
        return self._vae.scaled(latents)
