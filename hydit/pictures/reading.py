"""Users' pictures and masks, in whatever form they come, as 8 bits a channel."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from hydit.errors import InputError

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")


def _open(source: str | Path | Image.Image, what: str) -> Image.Image:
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
        levels = (np.asarray(image) * scale).clip(0, 255).round()
        return Image.fromarray(levels.astype(np.uint8))
    return image


def _flatten_onto(colour: str, image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, colour)
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def read_photo(source: str | Path | Image.Image, what: str, background: str = "white") -> Image.Image:
    """`background` shows through where the picture is transparent."""
    image = _open(source, what)
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        try:
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError as error:
            raise InputError(f"{what} has a damaged colour profile ({error}); save it as RGB") from error
    return _flatten_onto(background, image)


def read_mask(source: str | Path | Image.Image, image: Image.Image) -> Image.Image:
    """Grey, in the size of `image`, and white where it is repainted.

    In a mask with transparency, the hole is repainted, or else the strokes if all that shows is white.
    """
    given = _open(source, "the mask")
    mask = _flatten_onto("white", given).convert("L")
    alpha = given.convert("RGBA").getchannel("A")
    if alpha.getextrema() != (255, 255):
        is_all_white = mask.getextrema() == (255, 255)
        mask = alpha if is_all_white else ImageOps.invert(alpha)
    if not mask.getbbox():
        raise InputError("the mask is all black, so nothing would change; make it white where the picture should")
    stretch = mask.width * image.height / (mask.height * image.width)
    if abs(stretch - 1) > 0.02:
        raise InputError(
            f"the mask is {mask.height}x{mask.width} and the image {image.height}x{image.width}; give both one shape"
        )
    return mask.resize(image.size, Image.Resampling.NEAREST)
