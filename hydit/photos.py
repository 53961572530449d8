"""Users' pictures, in whatever form they come, as 8-bit RGB of the size that a run needs."""

import io
import logging
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageFilter, ImageOps

from hydit.errors import InputError
from hydit.inputs import Control, Source

log = logging.getLogger(__name__)

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
CANNY_THRESHOLDS = (100, 200)


def _open(source: Source, what: str) -> Image.Image:
    """Decoded whole and turned upright, with 8 bits a channel."""
    if not isinstance(source, str | Path | Image.Image):
        raise InputError(f"{what} is {source!r}; give a file or a PIL image")
    subject = what if isinstance(source, Image.Image) else f"{what}, {source},"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = source if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError as error:
        raise InputError(f"{subject} is empty or past the limit of {MAX_PIXELS:,} pixels; scale it down") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{subject} is not a picture that hydit reads; save it as {', '.join(FORMATS)}") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{subject} cannot be read ({error}); give a whole file") from error
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255.
        scale = 255 if image.mode == "F" else 1 / 257
        return Image.fromarray((np.asarray(image) * scale).clip(0, 255).round().astype(np.uint8))
    return image


def _on(colour: str, image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA")).convert("RGB")


def read_photo(source: Source, what: str, background: str = "white") -> Image.Image:
    """`background` shows through where the picture is transparent."""
    image = _open(source, what)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError as error:
            raise InputError(f"{what} has a damaged colour profile ({error}); save it as RGB") from error
    return _on(background, image)


def read_control(control: Control) -> Image.Image:
    return read_photo(control.image, "the control image", background="black")


def read_mask(source: Source, image: Image.Image) -> Image.Image:
    """Grey, in the size of `image`, and white where it is repainted.

    In a mask with transparency, the hole is repainted, or else the strokes if all that shows is white.
    """
    given = _open(source, "the mask")
    mask = _on("white", given).convert("L")
    if (alpha := given.convert("RGBA").getchannel("A")).getextrema() != (255, 255):
        mask = alpha if mask.getextrema() == (255, 255) else ImageOps.invert(alpha)
    if not mask.getbbox():
        raise InputError("the mask is all black, so nothing would change; make it white where the picture should")
    if abs(mask.width * image.height / (mask.height * image.width) - 1) > 0.02:
        raise InputError(
            f"the mask is {mask.height}x{mask.width} and the image {image.height}x{image.width}; give both one shape"
        )
    return mask.resize(image.size, Image.Resampling.NEAREST)


def fitted(image: Image.Image, size: tuple[int, int], fit: str, padding: str = "black") -> Image.Image:
    """`size` is height and width."""
    # Lanczos would ring around a mask's edge, and so repaint outside it.
    method = Image.Resampling.BOX if image.mode == "L" else Image.Resampling.LANCZOS
    if fit == "crop":
        return ImageOps.fit(image, size[::-1], method)
    if fit == "pad":
        return ImageOps.pad(_contained(image, size, method), size[::-1], method, color=padding)
    return image.resize(size[::-1], method)


def _contained(image: Image.Image, size: tuple[int, int], method: Image.Resampling) -> Image.Image:
    scale = min(size[0] / image.height, size[1] / image.width)
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), method)


def is_edge_map(image: Image.Image) -> bool:
    """Thin, colourless lines on black."""
    small = image.reduce(max(1, max(image.size) // 1024))
    pixels = np.asarray(small)
    thick = np.asarray(small.convert("L").filter(ImageFilter.MinFilter(5))) > 32
    return bool(np.ptp(pixels, axis=2).max() < 32 and (pixels < 32).mean() > 0.5 and thick.mean() < 0.005)


def hint(control: Control, size: tuple[int, int], fit: str) -> Image.Image:
    """What the ControlNet sees."""
    image = read_control(control)
    if control.type != "canny" or control.edges == "given":
        return fitted(image, size, fit)
    if control.edges == "auto" and is_edge_map(image):
        log.info("The control image looks like an edge map, so it is taken as given.")
        return fitted(image, size, fit)

    import cv2

    # Edges are found at the final scale, so that they are one pixel wide, and before padding, which would add some.
    scaled = _contained(image, size, Image.Resampling.LANCZOS) if fit == "pad" else fitted(image, size, fit)
    return fitted(Image.fromarray(cv2.Canny(np.asarray(scaled), *CANNY_THRESHOLDS)).convert("RGB"), size, fit)
