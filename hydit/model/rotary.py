"""Rotary position tables, on upstream's grid. Diffusers places the short side of a non-square size differently."""

import torch
from torch import Tensor

GRID = 32


def rotary_tables(rows: int, columns: int, head_size: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [rows * columns, head size / 2], for a grid of tokens centred in a 32 x 32 square."""
    pairs = head_size // 4
    rates = 1.0 / 10000 ** (torch.arange(pairs, dtype=torch.float32) / pairs)

    def axis(count: int) -> Tensor:
        extent = round(GRID * count / max(rows, columns))
        start = round((GRID - extent) / 2)
        positions = start + torch.arange(count, dtype=torch.float64) * extent / count
        return positions.float()[:, None] * rates

    angles = torch.cat([axis(columns).repeat(rows, 1), axis(rows).repeat_interleave(columns, dim=0)], dim=1)
    return angles.cos(), angles.sin()
