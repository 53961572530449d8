"""How far one picture is from another."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor


def _planes(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)[:, None].float()


def psnr(a: Image.Image, b: Image.Image) -> float:
    """In dB. Infinite for equal pictures."""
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
