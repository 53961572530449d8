"""Qwen-Image's VAEs, which are made for video, and take a picture for the first frame of one.

Their own layers pad a frame to three, and copy each activation to float32, so they get layers that do the same for one
frame in less time and memory. Tensors are [1, channels, 1, height, width].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.catalog.family import VaeKind
from hydit.components.vae import VaeDecoder
from hydit.request.sizes import TILE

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


class FrameDecoder(VaeDecoder):
    def __init__(self, model: Any, kind: VaeKind) -> None:
        super().__init__(model, kind)
        use_frame_layers(self.layers)

    def traits(self) -> tuple[int, int, tuple[str, ...]]:
        return self.config.z_dim, 2 ** len(self.config.temperal_downsample), ("patch_size",)

    @property
    def upsamplers(self) -> list[torch.nn.Module]:
        return []

    def set_tiles(self, model: Any) -> None:
        model.enable_tiling(TILE, TILE, TILE * 3 // 4, TILE * 3 // 4)

    def encoder_input(self, pixels: Tensor) -> Tensor:
        return pixels.unsqueeze(2)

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
