"""Pictures with the settings that made them, as numbered PNG files."""

import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo, putchunk

from hydit.errors import InputError
from hydit.files import staged

FORMAT = 1
KEY = "hydit"
NOTICE = "Machine generated with HunyuanDiT."
HEADER_BYTES = 33  # A PNG's signature and its IHDR chunk, which must come first.


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    settings: dict[str, Any]
    """Its `request` entry holds the arguments of a `Request` for this picture alone."""

    def png(self) -> bytes:
        """OpenCV encodes in under half of Pillow's best time, for a file up to a sixth larger, but writes no text."""
        import cv2

        info = PngInfo()
        info.add_itxt(KEY, json.dumps({"format": FORMAT, **self.settings}, ensure_ascii=False))
        info.add_text("Comment", NOTICE)
        if profile := self.image.info.get("icc_profile"):  # That of an inpainted photo.
            info.add(b"iCCP", b"profile\0\0" + zlib.compress(profile))
        _, encoded = cv2.imencode(".png", cv2.cvtColor(np.asarray(self.image.convert("RGB")), cv2.COLOR_RGB2BGR))
        text = io.BytesIO()
        for kind, data, _ in info.chunks:
            putchunk(text, kind, data)
        return b"".join((encoded[:HEADER_BYTES].data, text.getvalue(), encoded[HEADER_BYTES:].data))

    def save(self, folder: str | Path) -> Path:
        """Write `N.png`, counting on from the largest number in `folder`. Safe beside other writers."""
        folder = Path(folder)
        with staged(folder, self.png()) as part:
            first = 1 + max(numbered(folder), default=-1)
            paths = (folder / f"{number}.png" for number in itertools.count(first))
            return next(path for path in paths if _claim(part, path))


def numbered(folder: Path) -> dict[int, Path]:
    matches = (re.fullmatch(r"([0-9]{1,18})\.png", path.name, re.IGNORECASE) for path in folder.glob("*"))
    return {int(match[1]): folder / match[0] for match in matches if match}


class Saver:
    """Saves batches in order on another thread, while the next one is made. Leaving it waits for the last."""

    def __init__(self, folder: str | Path, on_saved: Callable[[Path, int], object] | None = None) -> None:
        """`on_saved` is given each file and its seed."""
        self._folder, self._on_saved = folder, on_saved
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._wait()

    def submit(self, pictures: Sequence[Picture]) -> None:
        self._wait()  # A full disk stops the run at the next batch, and pictures cannot pile up.
        self._last = self._thread.submit(self._save, pictures)

    def _wait(self) -> None:
        last, self._last = self._last, None
        if last:
            last.result()

    def _save(self, pictures: Sequence[Picture]) -> None:
        for picture in pictures:
            path = picture.save(self._folder)
            if self._on_saved:
                self._on_saved(path, picture.settings["request"]["seed"])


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


def read_settings(path: str | Path) -> dict[str, Any]:
    """The `Picture.settings` of a PNG that hydit wrote."""
    try:
        with Image.open(path) as image:
            settings = dict(json.loads(image.info[KEY]))
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is not a PNG with hydit's settings; editors and chat apps often remove them"
        ) from error
    if (found := settings.pop("format", None)) != FORMAT:
        raise InputError(f"{path} has settings of format {found!r} and this hydit reads {FORMAT}; upgrade hydit")
    return settings
