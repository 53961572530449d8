"""Pictures as files that Gradio can serve."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from gradio.utils import get_upload_folder

from hydit.server.service import MadePicture


class ShownPicture(NamedTuple):
    path: Path
    settings: dict[str, Any]


def as_files(pictures: list[MadePicture], tracked: set[str]) -> list[ShownPicture]:
    """One that was not saved goes into Gradio's cache, and into `tracked`, whose files Gradio removes in time."""
    shown = []
    for made in pictures:
        path = made.path
        if path is None:
            path = Path(tempfile.mkdtemp(dir=get_upload_folder())) / f"seed-{made.settings['request']['seed']}.png"
            path.write_bytes(made.png)
            tracked.add(str(path))
        shown.append(ShownPicture(path, made.settings))
    return shown
