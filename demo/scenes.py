"""Draws scenes: one shaded, textured shape on a shaded, textured background."""

import math

import torch
from torch import Tensor

# In the order of captions.COLOURS. They keep clear of 0 and 255, so that shading is not clipped.
PALETTE = (
    (215, 40, 40),
    (40, 165, 65),
    (40, 85, 215),
    (232, 220, 50),
    (232, 135, 30),
    (140, 50, 175),
    (28, 28, 28),
    (232, 232, 232),
)
_DIRECTIONS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))  # In the order of captions.PLACES.
_RADII = (0.21, 0.28, 0.35)  # Of the shorter side, in the order of captions.SIZES.
# Amplitudes, in 8-bit levels.
SHADING = 12
TEXTURE = 9


def outlines(x: Tensor, y: Tensor) -> Tensor:
    """For each shape of radius 1, stacked first: about the distance to its edge, negative inside. y points down."""
    circle = torch.hypot(x, y) - 0.9
    square = torch.maximum(x.abs(), y.abs()) - 0.8
    triangle = torch.maximum(y - 0.8, 0.866 * x.abs() - 0.5 * y - 0.5)
    # Fold the plane into half a point of the star, where the edge is one straight line.
    angle = (torch.remainder(torch.atan2(x, -y) + math.pi / 5, 2 * math.pi / 5) - math.pi / 5).abs()
    star = torch.hypot(x, y) * torch.cos(angle - 1.18) - 0.42
    return torch.stack([circle, square, triangle, star])


class Painter:
    """Holds its tables on the device, so that drawing can be part of a CUDA graph."""

    def __init__(self, device: torch.device, texture: float = TEXTURE) -> None:
        self.device = device
        self.texture = texture
        self.palette, self.directions, self.radii = (
            torch.tensor(table, dtype=torch.float32, device=device) for table in (PALETTE, _DIRECTIONS, _RADII)
        )

    def __call__(self, scenes: Tensor, height: int, width: int) -> Tensor:
        """[n, 3, height, width] in -1..1, for rows of `captions.Scene`. What a scene leaves open is random."""
        shape, colour, background, place, size = scenes.unbind(1)
        x = torch.arange(width, device=self.device)[None, None, :] - (width - 1) / 2
        y = torch.arange(height, device=self.device)[None, :, None] - (height - 1) / 2
        side = min(height, width)

        def uniform(low: float, high: float) -> Tensor:
            return low + (high - low) * torch.rand(len(scenes), 1, 1, device=self.device)

        def along(angle: Tensor) -> Tensor:
            return x * angle.cos() + y * angle.sin()

        def surface(index: Tensor) -> Tensor:
            shading = SHADING * along(uniform(0, 2 * math.pi)) / (max(height, width) / 2)
            waves = torch.sin(along(uniform(0, math.pi)) * 2 * math.pi / uniform(20, 28) + uniform(0, 2 * math.pi))
            return self.palette[index][..., None, None] + (shading + self.texture * waves)[:, None]

        radius = side * (self.radii[size][:, None, None] + uniform(-0.02, 0.02))
        across, down = (
            (0.8 * direction[:, None, None] + uniform(-0.15, 0.15)) * (extent / 2 - 1.1 * radius)
            for direction, extent in zip(self.directions[place].unbind(1), (width, height), strict=True)
        )
        distances = outlines(*torch.broadcast_tensors((x - across) / radius, (y - down) / radius))
        distance = distances[shape, torch.arange(len(scenes), device=self.device)] * radius
        cover = (0.5 - distance / 1.5).clamp(0, 1)[:, None]
        return torch.lerp(surface(background), surface(colour), cover).clamp(0, 255) / 127.5 - 1
