"""Layers for the decoders of Qwen-Image's VAEs that do what diffusers' own do for one frame, in less time and memory.

Theirs pad a frame to three, and copy each activation to float32. Tensors are [1, channels, 1, height, width].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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
