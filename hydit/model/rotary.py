"""Rotary position tables, on upstream's grid. Diffusers places the short side of a non-square size differently."""

import torch
from torch import Tensor

from hydit.model.architecture import Architecture

GRID = 32
# The layers that make queries or keys, and how many widths of their leading rows do.
_ROTATED = {"attn1.Wqkv": 2, "attn2.q_proj": 1, "attn2.kv_proj": 1, "q_norm": 1, "k_norm": 1}


def rotary_tables(rows: int, columns: int, head_size: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [rows * columns, head size / 2], for a grid of tokens centred in a 32 x 32 square."""
    pairs = head_size // 4
    rates = 1.0 / 10000 ** (torch.arange(pairs, dtype=torch.float32) / pairs)

    def axis(count: int) -> Tensor:
        extent = round(GRID * count / max(rows, columns))
        start = round((GRID - extent) / 2)
        positions = start + torch.arange(count, dtype=torch.float64) * extent / count
        return positions.float()[:, None] * rates

    horizontal = axis(columns).repeat(rows, 1)
    vertical = axis(rows).repeat_interleave(columns, dim=0)
    angles = torch.cat([horizontal, vertical], dim=1)
    return angles.cos(), angles.sin()


def reorder_heads(name: str, tensor: Tensor, arch: Architecture, undo: bool = False) -> Tensor:
    """A checkpoint's tensor in the order that the stages expect, or with `undo` the reverse.

    Checkpoints rotate adjacent channels, and the stages rotate a head's first half against its second, which
    TensorRT does several times as fast. Queries and keys are reordered alike, so their products do not change.
    """
    layer = name.rpartition(".")[0].removesuffix("_ip_adapter")
    widths = next((count for suffix, count in _ROTATED.items() if layer.endswith(suffix)), 0)
    if not widths:
        return tensor
    rotated = tensor[: widths * arch.width]
    rest = tensor[widths * arch.width :]
    pairs = (2, arch.head_size // 2) if undo else (arch.head_size // 2, 2)
    reordered = rotated.unflatten(0, (-1, *pairs)).transpose(1, 2).flatten(0, 2)
    return torch.cat([reordered, rest])
