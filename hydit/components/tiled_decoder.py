"""Decoding in overlapping tiles, so that memory follows the tile and not the picture.

The result is that of diffusers' `tiled_decode`, which needs more memory and blends a row of pixels at a time.
"""

from contextlib import ExitStack

import torch
from torch import Tensor

from hydit.components.vae import VaeDecoder, to_bytes
from hydit.request.sizes import TILE

OVERLAP = TILE // 4
STRIDE = TILE - OVERLAP


def decode_in_tiles(vae: VaeDecoder, latents: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `VaeDecoder.forward` does, from one tile at a time."""
    height = latents.shape[2] * vae.kind.scale
    width = latents.shape[3] * vae.kind.scale
    rgb = latents.new_empty(height, width, vae.config.get("out_channels", 3), dtype=torch.uint8)
    total = latents.new_zeros(1, dtype=torch.float32)
    latest: dict[int, Tensor] = {}  # Each column's lowest tile so far, by its left edge.
    for top in range(0, height, STRIDE):
        for left in range(0, width, STRIDE):
            tile = _decode_tile(vae, latents, top, left)
            if top:
                _fade_in(tile, latest[left], dim=2)
            if left:
                _fade_in(tile, latest[left - STRIDE], dim=3)
            latest[left] = tile
            levels, own_total = to_bytes(tile[..., :STRIDE, :STRIDE])
            rgb[top : top + STRIDE, left : left + STRIDE] = levels
            total += own_total
    return rgb, total


def _decode_tile(vae: VaeDecoder, latents: Tensor, top: int, left: int) -> Tensor:
    scale = vae.kind.scale
    rows = slice(top // scale, (top + TILE) // scale)
    columns = slice(left // scale, (left + TILE) // scale)
    return _lean_pixels(vae, latents[..., rows, columns])


def decode_leanly(vae: VaeDecoder, latents: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `VaeDecoder.forward` does, in one piece but in less memory."""
    return to_bytes(_lean_pixels(vae, latents))


def _lean_pixels(vae: VaeDecoder, latents: Tensor) -> Tensor:
    if not (latents.is_cuda and vae.upsamplers):
        return vae.pixels(latents)
    # The last upsampler sets the peak. Given channels first, cuDNN would copy both its input and its output.
    with ExitStack() as hooks:
        for upsampler in vae.upsamplers:
            hooks.enter_context(upsampler.register_forward_pre_hook(_to_channels_last))
            hooks.enter_context(upsampler.register_forward_hook(_to_channels_first))
        hooks.enter_context(vae.upsamplers[-1].register_forward_pre_hook(_free_smaller_blocks))
        return vae.pixels(latents)


def _fade_in(tile: Tensor, neighbor: Tensor, dim: int) -> None:
    """Blend the start of `tile` with the end of the one before it along `dim`, in place."""
    length = min(tile.shape[dim], OVERLAP)
    ours = tile.narrow(dim, 0, length).movedim(dim, -1)
    theirs = neighbor.narrow(dim, -length, length).movedim(dim, -1)
    ramp = torch.arange(length, dtype=torch.float64, device=tile.device) / length
    rising = (ours * ramp.float()).to(tile.dtype)
    falling = (theirs * (1 - ramp).float()).to(tile.dtype)
    ours.copy_(rising + falling)


def _to_channels_last(_module: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous(memory_format=torch.channels_last)


def _to_channels_first(_module: torch.nn.Module, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output.contiguous()


def _free_smaller_blocks(_module: torch.nn.Module, _inputs: tuple[Tensor]) -> None:
    """What PyTorch keeps from the lower resolutions is in pieces too small for the highest."""
    torch.cuda.empty_cache()
