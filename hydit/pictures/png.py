"""Pictures with the settings that made them inside their files, and saving those."""

import io
import itertools
import json
import os
import re
import threading
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo, putchunk

from hydit.errors import InputError, NewerFormatError
from hydit.host.files import move_file, staged, user_path, write_atomically
from hydit.host.records import require_format
from hydit.messages import Message
from hydit.pictures.metadata import QUALITY, encode_lossy, parameters_text, xmp_record
from hydit.prompts import as_text

FORMAT = 1
KEY = "hydit"
SUFFIXES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
_END = b"IEND\xaeB`\x82"
HEADER_BYTES = 33  # A PNG's signature and its IHDR chunk, which must come first.


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    settings: dict[str, Any]
    """Its `request` entry holds the arguments of a `Request` for this picture alone. If it is empty, a file says only
    that it is machine generated."""

    def png(self) -> bytes:
        """Return the picture as a PNG file's bytes, with its settings.

        OpenCV encodes in under half of Pillow's best time, for a file up to a sixth larger, but writes no text.
        """
        import cv2

        image = self.image if self.image.mode in ("RGB", "RGBA") else self.image.convert("RGB")
        swapped = image.tobytes("raw", "BGRA" if image.mode == "RGBA" else "BGR")
        _, encoded = cv2.imencode(".png", np.frombuffer(swapped, np.uint8).reshape(image.height, image.width, -1))
        header = encoded[:HEADER_BYTES].data
        pixels = encoded[HEADER_BYTES:].data
        return b"".join((header, self._metadata_chunks(), pixels))

    def encode(self, kind: str, quality: int = QUALITY) -> bytes:
        """`kind` is png, jpeg or webp."""
        if kind == "png":
            return self.png()
        return encode_lossy(self.image, kind, quality, self._record(), parameters_text(self.settings), self._notice())

    def write(self, path: str | Path) -> None:
        """Write the picture to `path`, in the format that its suffix says, in the place of any file there."""
        write_atomically(user_path(path), self.encode(kind_of(Path(path))))

    def _notice(self) -> str:
        return f"Machine generated with {self.settings.get('family', 'hydit')}."

    def _record(self) -> str:
        return json.dumps({"format": FORMAT, **self.settings}, ensure_ascii=False) if self.settings else ""

    def _metadata_chunks(self) -> bytes:
        info = PngInfo()
        if self.settings:
            info.add_itxt(KEY, self._record())
        parameters = parameters_text(self.settings)
        if parameters:
            info.add_text("parameters", parameters)
        info.add_text("Comment", self._notice())
        profile = self.image.info.get("icc_profile")  # That of an inpainted photo.
        if profile:
            info.add(b"iCCP", b"profile\0\0" + zlib.compress(profile))
        chunks = io.BytesIO()
        for kind, data, _ in info.chunks:
            putchunk(chunks, kind, data)
        return chunks.getvalue()

    def save(self, folder: str | Path) -> Path:
        """Write `N.png`, counting on from the largest number in `folder`, and return its path. Writers may share it."""
        return NumberedFolder(user_path(folder)).add(self.png())


def numbered_name(path: Path, number: int) -> Path:
    """Return `path` for the first file of that name, and add -2, -3 and so on for the others."""
    return path if number == 1 else path.with_stem(f"{path.stem}-{number}")


def write_beside(path: Path, data: bytes) -> Path:
    """Write a file that replaces none. It takes the first `numbered_name` that is free, and returns that."""
    with staged(path.parent, data) as part:
        names = (numbered_name(path, number) for number in itertools.count(1))
        return next(name for name in names if _claim(part, name))


def kind_of(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(
            "{path} does not say its format; end the name with {suffixes}", path=path, suffixes=", ".join(SUFFIXES)
        )
    return SUFFIXES[path.suffix.lower()]


class NumberedFolder:
    """Lists the folder once, and again only if its own last picture has gone, so that a full one costs no more."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: Path | None = None
        self._lock = threading.Lock()

    def add(self, png: bytes) -> Path:
        with staged(self._folder, png) as part, self._lock:
            if self._last and self._last.exists():
                number = 1 + int(self._last.stem)
            else:
                number = 1 + max(numbered(self._folder), default=-1)
            while not _claim(part, self._folder / f"{number}.png"):
                number += 1
            self._last = self._folder / f"{number}.png"
            return self._last


def numbered(folder: Path) -> dict[int, Path]:
    paths = {}
    for path in folder.glob("*"):
        match = re.fullmatch(r"([0-9]{1,18})\.png", path.name, re.IGNORECASE)
        if match:
            paths[int(match[1])] = path
    return paths


def file_version(path: Path) -> str:
    """Return what tells a file from an earlier one of its name, or nothing if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_mtime_ns:x}-{status.st_size:x}"


def _claim(part: Path, path: Path) -> bool:
    """Give `part` the name `path`, unless that is taken."""
    try:
        try:
            os.link(part, path)
        except FileExistsError:
            raise
        except OSError:  # Memory cards and some network drives have no hard links.
            path.touch(exist_ok=False)
            move_file(part, path)
    except FileExistsError:
        return False
    return True


def is_whole_png(path: Path) -> bool:
    """Return False for a file that is empty, or that stops before its last chunk."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_END)))
        if file.read() == _END:
            return True
    return _END in path.read_bytes()  # Some editors append to it.


def read_size(path: str | Path) -> tuple[int, int]:
    """Return the height and the width of a picture that `read_settings` has accepted."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), Image.open(path) as image:
        return image.height, image.width


def has_record(path: Path) -> bool:
    """Return whether a picture has hydit's own settings, of whatever format."""
    try:
        read_settings(path)
    except InputError as error:
        return isinstance(error, NewerFormatError)
    return True


def has_settings(path: Path) -> bool:
    """Return whether hydit wrote this picture."""
    try:
        read_settings(path)
    except InputError:
        return False
    return True


def read_settings(path: str | Path | BinaryIO) -> dict[str, Any]:
    """Return the `Picture.settings` of a PNG, JPEG or WebP that hydit wrote."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=("PNG", "JPEG", "WEBP")) as image,
        ):
            settings = dict(json.loads(image.info[KEY] if image.format == "PNG" else xmp_record(image)))
    except FileNotFoundError as error:
        raise InputError("there is no picture at {path}", path=path) from error
    except (OSError, KeyError, ValueError, TypeError, RecursionError, Image.DecompressionBombError) as error:
        raise InputError(
            "{path} is not a picture with hydit's settings; editors and chat apps often remove them", path=path
        ) from error
    require_format(path, settings.pop("format", None), FORMAT, Message("give another picture"))
    return settings if "prompt_syntax" in settings else _with_prompts_as_text(settings)


def _with_prompts_as_text(settings: dict[str, Any]) -> dict[str, Any]:
    """A picture from before prompts had weights and tags took them as text, so they are given escapes."""
    request = settings.get("request")
    if not isinstance(request, dict):
        return settings
    names = [name for name in ("prompt", "negative") if isinstance(request.get(name), str)]
    escaped = request | {name: as_text(request[name]) for name in names}
    return settings if escaped == request else settings | {"request": escaped, "prompt_syntax": False}
