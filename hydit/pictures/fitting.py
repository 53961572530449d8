"""Fitting or extending a picture, softening a mask, and making a ControlNet's edges. Sizes are height and width."""

from collections.abc import Sequence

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


BLUR = 1 / 64  # Of the canvas's longer side.


def extended(image: Image.Image, mask: Image.Image | None, margins: Sequence[int]) -> tuple[Image.Image, Image.Image]:
    """Return a larger canvas with the picture on it, and a mask of all that is new or that `mask` marks.

    The new parts begin as a blur of the nearest pixels, which carries the picture's colours on.
    """
    top, right, bottom, left = margins
    size = (left + image.width + right, top + image.height + bottom)
    factor = max(1, max(size) // 512)
    widths = [(-(-before // factor), -(-after // factor)) for before, after in ((top, bottom), (left, right))]
    smear = Image.fromarray(np.pad(np.asarray(image.reduce(factor)), [*widths, (0, 0)], mode="edge"))
    canvas = smear.filter(ImageFilter.GaussianBlur(BLUR * max(smear.size))).resize(size, Image.Resampling.BILINEAR)
    canvas.paste(image, (left, top))
    canvas.info = dict(image.info)
    return canvas, ImageOps.expand(mask or Image.new("L", image.size), (left, top, right, bottom), fill=255)


def softened(mask: Image.Image, width: int) -> Image.Image:
    """Return the mask with a ramp of so many pixels round all that is white, which is still wholly repainted."""
    import cv2

    levels = np.asarray(mask)
    if not width or levels.max() < 255:
        return mask
    distance = cv2.distanceTransform((levels < 255).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    ramp = (255 * (1 - distance / (width + 1))).clip(0).round().astype(np.uint8)
    return Image.fromarray(np.maximum(levels, ramp))


CONTEXT = 1 / 4  # Of the longer side of what is masked.
LEAST_CONTEXT = 32  # Pixels.


def box_round(mask: Image.Image, margin: int, shape: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return a box within the mask that holds all that is white and its surroundings, as near to `shape` as it can."""
    left, top, right, bottom = mask.getbbox() or (0, 0, *mask.size)
    margin += max(round(CONTEXT * max(right - left, bottom - top)), LEAST_CONTEXT)
    scale = max((bottom - top + 2 * margin) / shape[0], (right - left + 2 * margin) / shape[1])
    height = min(round(scale * shape[0]), mask.height)
    width = min(round(scale * shape[1]), mask.width)
    top = min(max((top + bottom - height) // 2, 0), mask.height - height)
    left = min(max((left + right - width) // 2, 0), mask.width - width)
    return left, top, left + width, top + height


def centre_of(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Return the middle of a picture, with this height and width."""
    top = (image.height - size[0]) // 2
    left = (image.width - size[1]) // 2
    return image.crop((left, top, left + size[1], top + size[0]))


def reflected_to(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Return an RGB picture in the middle of this height and width, with its mirror image round it."""
    spare = (size[0] - image.height, size[1] - image.width)
    margins = [(more // 2, more - more // 2) for more in (*spare, 0)]
    return Image.fromarray(np.pad(np.asarray(image), margins, "reflect"))
