"""Pictures with the settings that made them, as numbered PNG files."""

import io
import json
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo, putchunk

from hydit.errors import InputError
from hydit.host.files import staged

FORMAT = 1
KEY = "hydit"
NOTICE = "Machine generated with HunyuanDiT."
_END = b"IEND\xaeB`\x82"
HEADER_BYTES = 33  # A PNG's signature and its IHDR chunk, which must come first.


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    settings: dict[str, Any]
    """Its `request` entry holds the arguments of a `Request` for this picture alone."""

    def png(self) -> bytes:
        """OpenCV encodes in under half of Pillow's best time, for a file up to a sixth larger, but writes no text."""
        import cv2

        image = self.image if self.image.mode in ("RGB", "RGBA") else self.image.convert("RGB")
        swapped = image.tobytes("raw", "BGRA" if image.mode == "RGBA" else "BGR")
        _, encoded = cv2.imencode(".png", np.frombuffer(swapped, np.uint8).reshape(image.height, image.width, -1))
        header = encoded[:HEADER_BYTES].data
        pixels = encoded[HEADER_BYTES:].data
        return b"".join((header, self._metadata_chunks(), pixels))

    def _metadata_chunks(self) -> bytes:
        info = PngInfo()
        info.add_itxt(KEY, json.dumps({"format": FORMAT, **self.settings}, ensure_ascii=False))
        info.add_text("Comment", NOTICE)
        profile = self.image.info.get("icc_profile")  # That of an inpainted photo.
        if profile:
            info.add(b"iCCP", b"profile\0\0" + zlib.compress(profile))
        chunks = io.BytesIO()
        for kind, data, _ in info.chunks:
            putchunk(chunks, kind, data)
        return chunks.getvalue()

    def save(self, folder: str | Path) -> Path:
        """Write `N.png`, counting on from the largest number in `folder`. Safe beside other writers."""
        folder = Path(folder)
        with staged(folder, self.png()) as part:
            number = 1 + max(numbered(folder), default=-1)
            while not _claim(part, folder / f"{number}.png"):
                number += 1
        return folder / f"{number}.png"


def numbered(folder: Path) -> dict[int, Path]:
    paths = {}
    for path in folder.glob("*"):
        match = re.fullmatch(r"([0-9]{1,18})\.png", path.name, re.IGNORECASE)
        if match:
            paths[int(match[1])] = path
    return paths


def _claim(part: Path, path: Path) -> bool:
    """Give `part` the name `path`, unless that is taken."""
    try:
        try:
            os.link(part, path)
        except FileExistsError:
            raise
        except OSError:  # Memory cards and some network drives have no hard links.
            path.touch(exist_ok=False)
            part.replace(path)
    except FileExistsError:
        return False
    return True


def is_whole_png(path: Path) -> bool:
    """False for one that is empty, or that stops before its last chunk."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_END)))
        if file.read() == _END:
            return True
    return _END in path.read_bytes()  # Some editors append to it.


def read_settings(path: str | Path) -> dict[str, Any]:
    """The `Picture.settings` of a PNG that hydit wrote."""
    try:
        with Image.open(path) as image:
            settings = dict(json.loads(image.info[KEY]))
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is not a PNG with hydit's settings; editors and chat apps often remove them"
        ) from error
    found = settings.pop("format", None)
    if found != FORMAT:
        raise InputError(f"{path} has settings of format {found!r} and this hydit reads {FORMAT}; upgrade hydit")
    return settings
