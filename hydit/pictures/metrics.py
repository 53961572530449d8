"""How far one picture is from another, as numbers and as a sheet."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageChops
from torch import Tensor

from hydit.pictures.grid import LARGEST_TILE, labelled_grid, tile


def _planes(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)[:, None].float()


def psnr(a: Image.Image, b: Image.Image) -> float:
    """Return the peak signal-to-noise ratio, in dB. Infinite for equal pictures."""
    error = float((_planes(a) - _planes(b)).square().mean())
    return 10 * math.log10(255**2 / error) if error else math.inf


def ssim(a: Image.Image, b: Image.Image) -> float:
    """Wang et al.'s structural similarity with its usual Gaussian window, averaged over R, G and B."""
    window = torch.exp(-0.5 * (torch.arange(-5, 6) / 1.5) ** 2).double()
    window /= window.sum()

    def mean(planes: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(planes, window.view(1, 1, -1, 1)), window.view(1, 1, 1, -1))

    x = _planes(a).double()
    y = _planes(b).double()
    product = mean(x) * mean(y)
    squares = mean(x) ** 2 + mean(y) ** 2
    brightness = (2 * product + 2.55**2) / (squares + 2.55**2)
    structure = (2 * (mean(x * y) - product) + 7.65**2) / (mean(x * x + y * y) - squares + 7.65**2)
    return float((brightness * structure).mean())


GAIN = 8


def sheet(pairs: Sequence[tuple[Image.Image, Image.Image]], reference: str, candidate: str) -> Image.Image:
    """Return a picture with a row for each pair."""
    tiles = []
    for expected, actual in pairs:
        difference = ImageChops.difference(expected.convert("RGB"), actual.convert("RGB"))
        images = (expected, actual, difference.point(lambda level: min(255, GAIN * level)))
        tiles += [tile(image, LARGEST_TILE) for image in images]
    rows = [(f"{number}.", f"{psnr(*pair):.1f} dB") for number, pair in enumerate(pairs, 1)]
    return labelled_grid(tiles, rows, (reference, candidate, f"difference x{GAIN}"))
