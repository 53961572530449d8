"""Bringing a picture to the size of a run, and making a ControlNet's edges. Sizes are height and width."""

import numpy as np
from PIL import Image, ImageFilter, ImageOps

CANNY_THRESHOLDS = (100, 200)


def fitted(image: Image.Image, size: tuple[int, int], fit: str, padding: str = "black") -> Image.Image:
    height, width = size
    # Lanczos would ring around a mask's edge, and so repaint outside it.
    method = Image.Resampling.BOX if image.mode == "L" else Image.Resampling.LANCZOS
    if fit == "crop":
        return ImageOps.fit(image, (width, height), method)
    if fit == "pad":
        return ImageOps.pad(_contained(image, size, method), (width, height), method, color=padding)
    return image.resize((width, height), method)


def _contained(image: Image.Image, size: tuple[int, int], method: Image.Resampling) -> Image.Image:
    scale = min(size[0] / image.height, size[1] / image.width)
    width = max(1, round(image.width * scale))
    height = max(1, round(image.height * scale))
    return image.resize((width, height), method)


def is_edge_map(image: Image.Image) -> bool:
    """Thin, colourless lines on black."""
    small = image.reduce(max(1, max(image.size) // 1024))
    pixels = np.asarray(small)
    eroded = np.asarray(small.convert("L").filter(ImageFilter.MinFilter(5)))
    is_grey = np.ptp(pixels, axis=2).max() < 32
    is_dark = (pixels < 32).mean() > 0.5
    is_thin = (eroded > 32).mean() < 0.005
    return bool(is_grey and is_dark and is_thin)


def canny_edges(image: Image.Image, size: tuple[int, int], fit: str) -> Image.Image:
    """They are found at the final scale, so that they are one pixel wide, and before padding, which would add some."""
    import cv2

    scaled = _contained(image, size, Image.Resampling.LANCZOS) if fit == "pad" else fitted(image, size, fit)
    edges = cv2.Canny(np.asarray(scaled), *CANNY_THRESHOLDS)
    return fitted(Image.fromarray(edges).convert("RGB"), size, fit)
