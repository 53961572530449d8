"""Users' pictures and masks, in whatever form they come, as 8 bits a channel."""

import hashlib
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from hydit.errors import InputError, first_line
from hydit.messages import Message, listed
from hydit.pictures.colour import flattened, has_rgb_profile, to_srgb

MAX_PIXELS = 150_000_000
LARGE = 64_000_000
SHRUNK = 16_000_000
"""A picture of over LARGE pixels shrinks to at most this many as it is read, unless its full size is needed."""
STRIP_PIXELS = 4_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
FAINT = 24
"""In a mask, a level this near to black or to white counts as that. Canvases and JPEG leave such specks."""
_DNG_VERSION = 50706  # A TIFF tag.

PictureSource = str | Path | bytes | Image.Image
"""A file, its bytes, or a picture."""


@cache
def register_formats() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


@contextmanager
def _faults_of(source: PictureSource, what: str) -> Iterator[None]:
    if not isinstance(source, PictureSource):
        raise InputError("{what} is {source!r}; give a file or a PIL image", what=what, source=source)
    subject = (
        what if isinstance(source, bytes | Image.Image) else Message("{what}, {source},", what=what, source=source)
    )
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            "{subject} is empty or past the limit of {max_pixels:,} pixels; scale it down",
            subject=subject,
            max_pixels=MAX_PIXELS,
        ) from error
    except Image.UnidentifiedImageError as error:
        raise InputError(
            "{subject} is not a picture that hydit reads; save it as {formats}",
            subject=subject,
            formats=listed(FORMATS),
        ) from error
    except MemoryError as error:
        raise InputError("{subject} does not fit in this machine's memory; scale it down", subject=subject) from error
    except ImageCms.PyCMSError as error:
        raise InputError(
            "{subject} has a damaged colour profile ({error}); save it as sRGB", subject=subject, error=error
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise InputError(
            "{subject} cannot be read ({cause}); give a whole file", subject=subject, cause=first_line(error)
        ) from error


def _open(source: PictureSource) -> Image.Image:
    """Reads only the header."""
    if isinstance(source, Image.Image):
        image = source
    else:
        register_formats()
        image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)
    if image.format == "TIFF" and _DNG_VERSION in image.getexif():  # Pillow would read its thumbnail.
        name = source if isinstance(source, str | Path) else Message("the picture")
        raise InputError("{name} is a raw DNG; export it as JPEG or TIFF", name=name)
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def require_picture(source: PictureSource, what: str) -> None:
    """Raise for the faults that show in a header, which takes no memory to read."""
    with _faults_of(source, what):
        _open(source)


def _decode(source: PictureSource, full_size: bool, stretch: bool = False) -> Image.Image:
    """Upright, with 8 bits a channel. A caller's image is never changed. See `_level_range` for `stretch`."""
    image = _open(source)
    pixels = image.width * image.height
    image.load()
    levels = _level_range(image, stretch)
    if pixels > LARGE and not full_size:
        image = _reduced(image, math.ceil(math.sqrt(pixels / SHRUNK)), levels)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    elif image.format:  # Still tied to its file, which another process could not take over.
        image = image.copy()
    return _eight_bit(image, levels)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _level_range(image: Image.Image, stretch: bool) -> tuple[float, float]:
    """Return the values that stand for black and white in a picture of 16 or 32 bits, which its file does not say.

    A depth map has units of its own, so with `stretch` they are its least and greatest. Otherwise white is the nearest
    usual one that the values reach: 1, 255 or 65535.
    """
    if not _is_deep(image):
        return 0, 255
    strips = (_finite_values(image.crop(box)) for box in _strips(image))
    lows, highs = zip(*((float(strip.min()), float(strip.max())) for strip in strips), strict=True)
    low = min(lows)
    high = max(highs)
    if stretch and high > low:
        return low, high
    whites = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    return 0, next((white for white in whites if high < 2 * white), high)


def _finite_values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image), nan=0, posinf=0, neginf=0)


def _eight_bit(image: Image.Image, levels: tuple[float, float]) -> Image.Image:
    if not _is_deep(image):
        return image
    black, white = levels
    grey = Image.new("L", image.size)
    for box in _strips(image):
        values = (_finite_values(image.crop(box)) - float(black)) * (255 / (white - black))
        grey.paste(Image.fromarray(values.clip(0, 255).round().astype(np.uint8)), box)
    grey.info = dict(image.info)
    grey.info.pop("transparency", None)
    return grey


def _strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, int, int, int]]:
    """Boxes to work through, so that no second copy of the whole is made."""
    rows = multiple * max(1, STRIP_PIXELS // (image.width * multiple))
    for top in range(0, image.height, rows):
        yield 0, top, image.width, min(top + rows, image.height)


def _reduced(image: Image.Image, factor: int, levels: tuple[float, float]) -> Image.Image:
    """Band by band, which keeps the colours under transparent pixels."""
    small = None
    for box in _strips(image, factor):
        strip = _eight_bit(image.crop(box), levels)
        if strip.mode not in ("L", "LA", "RGB", "RGBA", "CMYK") or "transparency" in strip.info:
            strip = strip.convert("RGBA" if strip.has_transparency_data else "RGB")
        if small is None:
            small = Image.new(strip.mode, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
            small.info = strip.info
        bands = [band.reduce(factor) for band in strip.split()]
        small.paste(Image.merge(strip.mode, bands), (0, box[1] // factor))
    assert small is not None
    return small


def read_photo(source: PictureSource, what: str) -> Image.Image:
    """Opaque sRGB. White shows through where the picture is transparent."""
    with _faults_of(source, what):
        return flattened(_decode(source, full_size=False))


def read_to_edit(source: PictureSource) -> Image.Image:
    """Return a picture in sRGB, with any transparency that it has."""
    with _faults_of(source, Message("the picture to edit")):
        return to_srgb(_decode(source, full_size=False))


def read_to_enlarge(source: PictureSource) -> Image.Image:
    """Return a picture in sRGB. It has an alpha channel only if some of it is transparent."""
    with _faults_of(source, Message("the image")):
        image = to_srgb(_decode(source, full_size=False))
    is_opaque = image.mode == "RGB" or image.getchannel("A").getextrema()[0] == 255
    return flattened(image) if is_opaque else image


def read_control(source: PictureSource, is_depth: bool, adjusts_levels: bool = True) -> Image.Image:
    """Return a ControlNet's picture as opaque sRGB on black. `adjusts_levels` gives it their whole range."""
    with _faults_of(source, Message("the control image")):
        image = flattened(_decode(source, full_size=False, stretch=is_depth and adjusts_levels), "black")
    is_zeros_and_ones = not any(any(band.histogram()[2:]) for band in image.split())  # As NumPy saves an edge map.
    return image.point(lambda level: 255 * min(level, 1)) if is_zeros_and_ones and adjusts_levels else image


def read_to_keep(source: PictureSource, full_size: bool) -> Image.Image:
    """Return a picture whose pixels will be handed back, with its transparency and any RGB profile."""
    with _faults_of(source, Message("the image")):
        image = _decode(source, full_size)
        if image.mode == "CMYK" or not has_rgb_profile(image):
            return to_srgb(image)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return image if image.mode == mode else image.convert(mode)


def read_for_inpainting(
    source: PictureSource, mask_source: PictureSource, full_size: bool, adjusts_levels: bool = True
) -> tuple[Image.Image, Image.Image]:
    """Return the picture and its mask."""
    image = read_to_keep(source, full_size)
    mask = read_mask(mask_source, image, full_size, adjusts_levels)
    if image.mode == "RGBA":
        holes = ImageOps.invert(image.getchannel("A"))
        is_the_mask = mask.tobytes() in (
            holes.tobytes(),
            _without_specks(holes).tobytes(),
        )  # As ComfyUI's editor saves it.
        if is_the_mask or not holes.getbbox():
            image = image.convert("RGB")
    return image, mask


def read_mask(
    source: PictureSource, image: Image.Image, full_size: bool = True, adjusts_levels: bool = True
) -> Image.Image:
    """Grey, in the size of `image`, and white where it is repainted."""
    with _faults_of(source, Message("the mask")):
        mask = _repainted(_decode(source, full_size))
    if adjusts_levels:
        mask = _without_specks(_brightened(mask))
    if not mask.getbbox():
        raise InputError("the mask is all black, so nothing would change; make it white where the picture should")
    stretch = mask.width * image.height / (mask.height * image.width)
    if abs(stretch - 1) > 0.02:
        raise InputError(
            "the mask is {height}x{width} and the image {image_height}x{image_width}; give both one shape",
            height=mask.height,
            width=mask.width,
            image_height=image.height,
            image_width=image.width,
        )
    return mask if mask.size == image.size else mask.resize(image.size, Image.Resampling.NEAREST)


def transparent_part(source: PictureSource) -> Image.Image:
    """Return a mask in OpenAI's sense, where transparency marks what changes, as one in hydit's."""
    with _faults_of(source, Message("the mask")):
        mask = _decode(source, full_size=True)
        if not mask.has_transparency_data:
            return mask
        holes = _without_specks(ImageOps.invert(mask.convert("LA").getchannel("A")))
        return holes if holes.getbbox() else mask


def _repainted(given: Image.Image) -> Image.Image:
    """In a mask with transparency, the hole is repainted, or else the strokes if all that shows is white."""
    if not given.has_transparency_data:
        return given if given.mode == "L" else given.convert("L")
    grey, alpha = given.convert("LA").split()
    if _is_white(alpha):
        return grey
    on_white = Image.composite(grey, Image.new("L", grey.size, 255), alpha)
    return alpha if _is_white(on_white) else ImageOps.invert(alpha)


def _is_white(grey: Image.Image) -> bool:
    return not any(grey.histogram()[: 255 - FAINT])


def _brightened(mask: Image.Image) -> Image.Image:
    """Segmentation tools mark a region with 1, or with a dark colour. Where nothing is light, that stands for white."""
    brightest = max(level for level, count in enumerate(mask.histogram()) if count)
    if not 0 < brightest < 128:
        return mask
    bright = mask.point(lambda level: min(255, round(level * 255 / brightest)))
    has_a_region = any(bright.reduce(4).histogram()[255 - FAINT :])  # Specks alone make none.
    return bright if has_a_region else mask


def _without_specks(mask: Image.Image) -> Image.Image:
    return mask.point(lambda level: 0 if level <= FAINT else 255 if level >= 255 - FAINT else level)


def pixel_digest(image: Image.Image) -> str:
    digest = hashlib.sha256(f"{image.mode} {image.size}".encode())
    for box in _strips(image):
        digest.update(image.crop(box).tobytes())
    digest.update(image.info.get("icc_profile") or b"")
    return digest.hexdigest()[:16]
