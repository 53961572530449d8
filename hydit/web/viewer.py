"""Pictures as the page shows them, with their buttons. Nothing here takes the focus or scrolls the page."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import gradio as gr
from PIL import Image

from hydit.errors import InputError
from hydit.pictures.colour import flattened
from hydit.pictures.png import file_version
from hydit.server.access import PICTURE_NAME
from hydit.server.service import MadePicture
from hydit.web.controls import script
from hydit.web.status import caption
from hydit.web.translator import Translator
from hydit.web.uploads import Uploads


class ShownPicture(NamedTuple):
    path: Path
    settings: dict[str, Any]
    version: str
    """That of its file. A deleted picture's number is given to the next, so a name alone could mean either."""

    @property
    def is_there(self) -> bool:
        return file_version(self.path) == self.version

    @property
    def is_saved(self) -> bool:
        return bool(PICTURE_NAME.fullmatch(self.path.name))

    @property
    def url(self) -> str:
        return (
            f"results/{self.path.name}?v={self.version}"
            if self.is_saved
            else f"gradio_api/file={quote(str(self.path))}"
        )

    @property
    def attributes(self) -> str:
        """What a figure's buttons send, for `named_file`."""
        file = self.path.name if self.is_saved else str(self.path)
        seed = escape(str(self.settings["request"]["seed"]))
        return f'data-file="{escape(file)}" data-version="{self.version}" data-seed="{seed}"'


def as_files(pictures: list[MadePicture], uploads: Uploads) -> list[ShownPicture]:
    """One that was not saved goes into Gradio's cache."""
    shown = []
    for made in pictures:
        path = made.path or uploads.add(f"seed-{made.settings['request']['seed']}.png", made.png)
        shown.append(ShownPicture(path, made.settings, file_version(path)))
    return shown


def named_file(event: Mapping[str, Any], results: Path | None, uploads: Uploads) -> Path:
    """Return the file of the picture whose button was pressed, if it is still the one that was shown."""
    name = str(event.get("file"))
    path = results / name if results and PICTURE_NAME.fullmatch(name) else uploads.picture(name)
    if not event.get("version") or file_version(path) != event["version"]:
        raise InputError("that picture is no longer on the server")
    return path


def picture_area(name: str) -> gr.HTML:
    """Its click event has an `action`, and what `named_file` reads. So has its delete event."""
    return gr.HTML(js_on_load=script("viewer.js"), padding=False, elem_id=name, elem_classes="pictures")


def buttons(titles: Mapping[str, str]) -> str:
    return "".join(f'<button data-action="{action}">{escape(title)}</button>' for action, title in titles.items())


def send_buttons(say: Translator) -> str:
    return buttons({"edit": say("Edit"), "mask": say("Inpaint"), "outpaint": say("Extend"), "hires": say("Enlarge")})


def results_html(pictures: Sequence[ShownPicture], say: Translator) -> str:
    figures = []
    thumbnails = []
    for index, picture in enumerate(pictures):
        words = escape(caption(picture.settings, say))
        download = f'<a href="{picture.url}" download="{picture.path.name}">{escape(say("Download"))}</a>'
        actions = download + buttons({"fullscreen": say("Fullscreen")}) + send_buttons(say)
        figures.append(
            f'<figure {picture.attributes}{" hidden" if index else ""}><img src="{picture.url}" alt="">'
            f'<figcaption class="caption">{words}</figcaption><div class="actions">{actions}</div></figure>'
        )
        state = f'data-show="{index}" aria-pressed="{"false" if index else "true"}"'
        thumbnails.append(f'<button {state}><img src="{picture.url}" alt="{words}"></button>')
    return "".join(figures) + (f'<div class="thumbnails">{"".join(thumbnails)}</div>' if len(pictures) > 1 else "")


def preview_html(image: Image.Image, say: Translator) -> str:
    file = io.BytesIO()
    flattened(image).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<figure><img src="{url}" alt=""><figcaption class="caption">{escape(say("Preview"))}</figcaption></figure>'
