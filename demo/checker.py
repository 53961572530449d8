"""Reads shape, colour and background off a picture's pixels. It knows nothing of the model."""

from functools import cache

import numpy as np
import torch
from PIL import Image

from demo.captions import Scene
from demo.scenes import PALETTE, outlines

MAX_COLOUR_DISTANCE = 60  # In RGB. The two closest colours of the palette are 87 apart.
MIN_EXPLAINED = 0.95  # The share of pixels that must have one of the two colours.
MIN_AREA = 0.02
MIN_OVERLAP = 0.8  # Intersection over union, with the best-fitting ideal shape.


def _moments(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    points = mask.nonzero().float()
    return points.mean(dim=0), torch.tensor(len(points)).sqrt()


@cache
def _unit_moments() -> list[tuple[torch.Tensor, torch.Tensor]]:
    rows, columns = torch.meshgrid(*[torch.arange(-150, 151) / 100] * 2, indexing="ij")
    return [_moments(unit) for unit in outlines(columns, rows) < 0]


def _overlaps(mask: torch.Tensor) -> list[float]:
    """With each ideal shape, given the same area and centre of mass."""
    centre, extent = _moments(mask)
    rows, columns = torch.meshgrid(*(torch.arange(n, dtype=torch.float32) for n in mask.shape), indexing="ij")
    overlaps = []
    for index, (unit_centre, unit_extent) in enumerate(_unit_moments()):
        radius = 100 * extent / unit_extent
        y, x = centre - (unit_centre - 150) / 100 * radius
        ideal = outlines((columns - x) / radius, (rows - y) / radius)[index] < 0
        overlaps.append(float((ideal & mask).sum() / (ideal | mask).sum()))
    return overlaps


def read_scene(image: Image.Image) -> Scene | None:
    """None unless the picture is one clear shape, of one colour, on another colour."""
    pixels = torch.tensor(np.array(image.convert("RGB")), dtype=torch.float32)
    distance, nearest = (pixels[..., None, :] - torch.tensor(PALETTE)).norm(dim=-1).min(dim=-1)
    border = torch.cat([nearest[0], nearest[-1], nearest[:, 0], nearest[:, -1]])
    background = int(border.mode().values)
    counts = nearest.flatten().bincount(minlength=len(PALETTE))
    counts[background] = 0
    colour = int(counts.argmax())
    mask = nearest == colour
    explained = (mask | (nearest == background)) & (distance < MAX_COLOUR_DISTANCE)
    if counts[colour] < MIN_AREA * mask.numel() or explained.float().mean() < MIN_EXPLAINED:
        return None
    overlaps = _overlaps(mask)
    return Scene(overlaps.index(max(overlaps)), colour, background) if max(overlaps) >= MIN_OVERLAP else None
