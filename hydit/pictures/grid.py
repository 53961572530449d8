"""A sheet of pictures, with a label for each row and column."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from hydit.pictures.colour import flattened

LARGEST_TILE = 512
LARGEST_SIDE = 8192  # Pixels, about. The tiles of a larger sheet shrink.
GAP = 6
LINE = 20
FONT_SIZE = 14


def tile_side(rows: int, columns: int) -> int:
    return min(LARGEST_TILE, LARGEST_SIDE // max(rows, columns))


def tile(image: Image.Image, side: int) -> Image.Image:
    small = flattened(image).copy()
    small.thumbnail((side, side))
    return small


def labelled_grid(tiles: Sequence[Image.Image], rows: Sequence[Sequence[str]], columns: Sequence[str]) -> Image.Image:
    """`tiles` go row by row, and each of `rows` is the lines of a row's label."""
    font = ImageFont.load_default(FONT_SIZE)
    width = GAP + max(picture.width for picture in tiles)
    height = GAP + max(picture.height for picture in tiles)
    left = GAP + max((GAP + round(font.getlength(line)) for lines in rows for line in lines), default=0)
    top = GAP + LINE
    sheet = Image.new("RGB", (left + len(columns) * width, top + len(rows) * height), "white")
    draw = ImageDraw.Draw(sheet)
    for column, label in enumerate(columns):
        while len(label) > 4 and font.getlength(label) > width - GAP:
            label = "..." + label[4:]  # Its end is the value.
        draw.text((left + column * width, GAP), label, "black", font)
    for row, lines in enumerate(rows):
        draw.multiline_text((GAP, top + row * height), "\n".join(lines), "black", font)
    for index, picture in enumerate(tiles):
        row, column = divmod(index, len(columns))
        sheet.paste(picture, (left + column * width, top + row * height))
    return sheet
