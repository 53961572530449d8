"""The sizes of pictures, as height and width."""

import math

from hydit.errors import InputError, require_at_most, require_range
from hydit.messages import Message

Size = tuple[int, int]

PIXELS_PER_TOKEN = 16
MIN_SIDE = 256
MAX_SIDE = 2752
MAX_AREA = 2400 * 1792
MAX_DERIVED_SIDE = 2048
"""Of a size that follows from a picture or an enlargement, and that nobody has asked for."""
MAX_ENLARGED_SIDE = 4096
ENLARGEMENT_STEP = 0.05
MAX_IMAGES = 4
TILE = 512
"""Where memory is short, the VAE takes a picture of more than this side's square in tiles of this side."""


def require_size(size: Size) -> None:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise InputError("size is {size!r}; give a height and a width", size=size)
    for name, side in zip((Message("height"), Message("width")), size, strict=True):
        require_range(name, side, MIN_SIDE, MAX_SIDE)
        if side % PIXELS_PER_TOKEN:
            below = side - side % PIXELS_PER_TOKEN
            above = below + PIXELS_PER_TOKEN
            raise InputError(
                "{name} is {side}, not a multiple of {pixels_per_token}; use {below} or {above}",
                name=name,
                side=side,
                pixels_per_token=PIXELS_PER_TOKEN,
                below=below,
                above=above,
            )
    if size[0] * size[1] > MAX_AREA:
        raise InputError(
            "the size is {height}x{width}, and the limit is the area of 2400x1792; draw it smaller, and enlarge that",
            height=size[0],
            width=size[1],
        )


def require_enlargeable(size: Size, factor: float) -> None:
    """`size` is that after it is enlarged by `factor`."""
    if max(size) <= MAX_ENLARGED_SIDE:
        return
    own = round(max(size) / factor)
    most = ENLARGEMENT_STEP * math.floor(MAX_ENLARGED_SIDE / own / ENLARGEMENT_STEP + 1e-9)
    if most > 1:
        remedy = Message("enlarge it at most {most:g} times", most=most)
    else:
        remedy = Message("at {own} pixels it is too large to enlarge, so give a smaller picture", own=own)
    require_at_most(Message("the enlarged picture's longer side"), max(size), MAX_ENLARGED_SIDE, remedy)


def with_area(area: int, height: int, width: int, step: int) -> Size:
    """Return a picture's shape with about this area, and sides that are multiples of `step`."""
    scale = math.sqrt(area / (height * width))
    rows, columns = (max(round(side * scale / step), 1) for side in (height, width))
    return rows * step, columns * step


def nearest_side(pixels: float, step: int = PIXELS_PER_TOKEN) -> int:
    side = step * round(pixels / step)
    return min(max(side, MIN_SIDE), MAX_DERIVED_SIDE)


def exceeds_tile(size: Size) -> bool:
    return size[0] * size[1] > TILE**2


def token_count(size: Size) -> int:
    return size[0] * size[1] // PIXELS_PER_TOKEN**2
