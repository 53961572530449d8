"""One customer's part of Gradio's cache: its uploads, and the pictures that it is shown without their being saved."""

import json
import tempfile
from pathlib import Path

import gradio as gr
from gradio.utils import get_upload_folder

from hydit.errors import InputError
from hydit.host.records import digest_of
from hydit.messages import Message
from hydit.pictures.reading import require_picture


class Uploads:
    def __init__(self, page: gr.Blocks, customer: str | None) -> None:
        """Give a `customer` only where there are several."""
        self.folder = Path(get_upload_folder(), digest_of(customer) if customer else "").resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._tracked: set[str] = page.upload_file_set  # Gradio removes those in time.

    def holds(self, path: object) -> bool:
        """`path` is a visitor's word for it."""
        file = Path(str(path).replace("\0", "")).absolute()
        is_here = file.drive.lower() == self.folder.drive.lower()  # Windows would log in to another host's share.
        return is_here and file.resolve().is_relative_to(self.folder)

    def picture(self, path: object) -> Path:
        file = Path(str(path).replace("\0", ""))
        if not (self.holds(path) and file.is_file()):
            raise InputError("the picture has expired on the server; remove it, and upload it again")
        require_picture(file.resolve(), Message("the picture"))
        return file.resolve()

    def add(self, name: str, data: bytes) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.folder)) / name
        path.write_bytes(data)
        self._tracked.add(str(path))
        return path

    def box_with(self, path: Path) -> str:
        """Return the value of a picture box that holds a copy of this file."""
        return json.dumps({"paths": [str(self.add(path.name, path.read_bytes()))], "strokes": []})
