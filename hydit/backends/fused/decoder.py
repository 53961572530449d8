"""The VAE's decoder with channels last, and a group norm for that layout.

PyTorch's group norm gives each of its 32 groups to one thread block, which leaves most of a GPU idle.
"""

import copy

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydit.components.vae import VaeDecoder

TILE = 8192
TILES_PER_SUM = tl.constexpr(16)


@triton.jit(do_not_specialize=["pixels"])
def _moments(
    x: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    """Store each channel's sum and sum of squares, over this program's pixels."""
    part = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    sums = tl.zeros([TILE_PIXELS, BLOCK], tl.float32)
    squares = tl.zeros([TILE_PIXELS, BLOCK], tl.float32)
    for tile in range(TILES_PER_SUM):
        pixel = (part * TILES_PER_SUM + tile) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
        valid = (pixel < pixels) & (channels[None, :] < CHANNELS)
        values = tl.load(x + pixel * CHANNELS + channels[None, :], valid, 0.0).to(tl.float32)
        sums = sums + values
        squares = squares + values * values
    tl.store(out + 2 * part * CHANNELS + channels, tl.sum(sums, 0), channels < CHANNELS)
    tl.store(out + (2 * part + 1) * CHANNELS + channels, tl.sum(squares, 0), channels < CHANNELS)


@triton.jit(do_not_specialize=["pixels"])
def _affine(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    at = pixel * CHANNELS + channels
    inside = channels < CHANNELS
    values = tl.load(x + at, (pixel < pixels) & inside) * tl.load(scale + channels, inside)
    tl.store(out + at, values + tl.load(shift + channels, inside), (pixel < pixels) & inside)


class GroupNorm(torch.nn.Module):
    """For one sample."""

    def __init__(self, plain: torch.nn.GroupNorm) -> None:
        super().__init__()
        self.groups = plain.num_groups
        self.epsilon = plain.eps
        self.weight = plain.weight.detach().double().view(self.groups, -1)
        self.bias = plain.bias.detach().double().view(self.groups, -1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1).contiguous()
        pixels = x[..., 0].numel()
        channels = x.shape[-1]
        block = triton.next_power_of_2(x.shape[-1])
        tile_pixels = TILE // block
        sizes = {"CHANNELS": channels, "BLOCK": block, "TILE_PIXELS": tile_pixels, "num_warps": 8}
        out = torch.empty_like(x)
        parts = torch.empty(triton.cdiv(pixels, tile_pixels * TILES_PER_SUM.value), 2, channels, device=x.device)
        _moments[len(parts),](x=x, out=parts, pixels=pixels, **sizes)
        totals = parts.sum(0, dtype=torch.float64).view(2, self.groups, -1)
        mean, square = totals.mean(2, keepdim=True) / pixels
        variance = (square - mean * mean).clamp(min=0)
        scale = self.weight * (variance + self.epsilon).rsqrt()
        shift = self.bias - mean * scale
        _affine[triton.cdiv(pixels, tile_pixels),](
            x=x, scale=scale.float(), shift=shift.float(), out=out, pixels=pixels, **sizes
        )
        return out.movedim(-1, 1)


def fused_decoder(vae: VaeDecoder) -> VaeDecoder:
    fused = copy.deepcopy(vae)
    for name, module in vae.named_modules():
        if isinstance(module, torch.nn.GroupNorm):
            fused.set_submodule(name, GroupNorm(module))
    for parameter in fused.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return fused
