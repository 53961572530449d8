"""The form's input pictures, which stay encoded until their turn. The server makes the previews, in every format.

A box's value is empty, or JSON with the uploads' `paths`. With a brush it also has `strokes`, each a width and then the
coordinates of its points, on a canvas of this `size`.
"""

import io
import json
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import Response
from fastapi.responses import PlainTextResponse
from PIL import Image, ImageDraw

from hydit.errors import InputError, require_range
from hydit.messages import Message
from hydit.pictures.reading import read_photo
from hydit.request import table
from hydit.request.kinds import MAX_EDITED
from hydit.request.sizes import ENLARGEMENT_STEP
from hydit.server.limits import MAX_UPLOAD, MB
from hydit.web.controls import QUIETLY, Fold, Values, choice, script, slider
from hydit.web.translator import Translator
from hydit.web.uploads import Uploads

PREVIEW_SIDE = 1024

decoding = threading.Lock()
"""The page decodes one upload at a time, which bounds its memory."""


def preview_route(say: Translator, uploads: Uploads) -> Callable[[str], Response]:
    def preview(path: str) -> Response:
        try:
            with decoding:
                image = read_photo(uploads.picture(path), Message("the picture"))
                image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        except InputError as error:
            return PlainTextResponse(say.message(error), 400)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=90)
        return Response(file.getvalue(), media_type="image/jpeg", headers={"Cache-Control": "private, max-age=60"})

    return preview


class PictureBox:
    def __init__(
        self, title: str, name: str, say: Translator, uploads: Uploads, most: int = 1, paints: bool = False
    ) -> None:
        """It takes `most` pictures. A further one replaces a lone one."""
        self._uploads = uploads
        words = {
            "title": title,
            "choose": say("Choose, drop or paste a picture"),
            "arriving": say("Uploading ..."),
            "remove": say("Remove"),
            "brush": say("Brush"),
            "undo": say("Undo"),
            "erase": say("Erase all"),
            "too_many": say("There can be {count} pictures at most.", count=most),
            "too_large": say("That file is past the limit of {size} MB.", size=MAX_UPLOAD // MB),
            "lost": say("The upload did not get through. Try again."),
            "expired": say("This picture has expired on the server. Remove it, and upload it again."),
        }
        settings = {"words": words, "most": most, "paints": paints, "max_bytes": MAX_UPLOAD}
        # They are not Gradio's props, which it drops when it updates a component in a fold that has yet to open.
        code = f"const settings = {json.dumps(settings)};\n{script('picture_box.js')}"
        self.html = gr.HTML("", html_template="<i></i>", js_on_load=code, elem_id=name)

    def paths(self, values: Values) -> list[Path]:
        return list(map(self._uploads.picture, self._held(values).get("paths", ())))

    def path(self, values: Values) -> Path | None:
        return next(iter(self.paths(values)), None)

    def mask(self, values: Values) -> Image.Image:
        held = self._held(values)
        if not held.get("strokes"):
            raise InputError("nothing is painted; paint over the part that should change")
        for side in held["size"]:
            require_range(Message("the mask"), side, 1, PREVIEW_SIDE)
        mask = Image.new("L", held["size"])
        draw = ImageDraw.Draw(mask)
        for width, *points in held["strokes"]:
            require_range(Message("the mask"), width, 1, PREVIEW_SIDE)
            draw.line(points[:2] + points, 255, width)
            for centre in zip(points[::2], points[1::2], strict=True):
                draw.circle(centre, width / 2, 255)
        return mask

    def _held(self, values: Values) -> dict[str, Any]:
        return json.loads(values[self.html] or "{}")


STARTS = ("image", "mask", "outpaint", "hires")
"""The boxes whose picture is the request's `image`."""


class PictureInputs:
    def __init__(self, say: Translator, uploads: Uploads) -> None:
        self._uploads = uploads
        self._say = say
        self.accordions: dict[str, gr.Accordion] = {}
        """By the request's field that each sets, like `boxes`."""
        self.boxes: dict[str, PictureBox] = {}
        strength = say("Strength")

        self._fold("edit", say("Editing"), say("Pictures that the prompt says how to change"), most=MAX_EDITED)
        with self._fold("image", say("Image to image"), say("Picture to start from")):
            self.strength = slider(strength, 0.01, 1, table.USUAL_STRENGTH, 0.01)
            self.fit = choice(say("Fit input pictures by"), say.choices(table.FITS), "crop")
        with self._fold("mask", say("Inpainting"), say("Paint over what should change"), paints=True):
            self.mask_strength = slider(strength, 0.01, 1, 1, 0.01)
            self.only_masked = gr.Checkbox(label=say("Only the masked part, at the chosen size"))
        with self._fold("outpaint", say("Extending"), say("Picture to extend, by these pixels")):
            self.margins: list[gr.Slider] = []
            for sides in ((say("Above"), say("On the right")), (say("Below"), say("On the left"))):
                with gr.Row():
                    self.margins += [slider(side, 0, 1024, 128, 8) for side in sides]
            self.outpaint_strength = slider(strength, 0.01, 1, table.OUTPAINT_STRENGTH, 0.01)
        self._lay_out_enlarging()
        with self._fold("control", say("ControlNet"), say("Picture to follow")), gr.Row():
            self.control_type = choice(say("Type"), say.choices(table.CONTROL_TYPES), table.CONTROL_TYPES[0])
            self.control_weight = slider(strength, 0, 2, 1, 0.05)
        with self._fold("reference", say("Reference image"), say("Reference image")):
            gr.Markdown(say("Upstream's examples use the module weights, guidance 3 and 100 steps."))
            self.reference_scale = slider(strength, 0, 2, 1, 0.05)

    def _fold(self, field: str, title: str, box_title: str, **options: Any) -> gr.Accordion:
        """Make a fold that begins with a box, and that is in use while the box has a picture."""
        fold = Fold(title, self._say)
        with fold.accordion:
            self.boxes[field] = PictureBox(box_title, field, self._say, self._uploads, **options)
        fold.mark_when("values[0]", [self.boxes[field].html])
        self.accordions[field] = fold.accordion
        return fold.accordion

    def _lay_out_enlarging(self) -> None:
        say = self._say
        fold = Fold(say("Enlarging"), say)
        self.accordions["hires"] = fold.accordion
        with fold.accordion:
            self.hires = slider(say("Times as large (1 is off)"), 1, 4, 1, ENLARGEMENT_STEP)
            self.hires_strength = slider(say("Strength"), 0.01, 1, table.HIRES_STRENGTH, 0.01)
            self.boxes["hires"] = PictureBox(say("A picture to enlarge, if not a new one"), "hires", say, self._uploads)
        self.boxes["hires"].html.clear(None, outputs=self.hires, js="() => 1", **QUIETLY)
        fold.mark_when("values[0] > 1 || values[1]", [self.hires, self.boxes["hires"].html])

    def controls(self) -> list[Any]:
        return [*vars(self).values(), *self.margins, *(box.html for box in self.boxes.values())]

    def request_fields(self, values: Values, taken: Collection[str]) -> dict[str, Any]:
        """`taken` are the fields that the model takes. The boxes of the others are hidden, and count as empty."""
        values = {**values, **{box.html: "" for field, box in self.boxes.items() if field not in taken}}
        fields = self.pictures_of(values) | {"fit": values[self.fit], "hires_strength": values[self.hires_strength]}
        if (values[self.hires] or 1) > 1:
            return fields | {"hires": values[self.hires]}
        if values[self.boxes["hires"].html]:
            raise InputError("there is a picture to enlarge; say how many times as large, or remove it")
        return fields

    def pictures_of(self, values: Values) -> dict[str, Any]:
        """Return the fields that hold pictures, with those that say how each is used."""
        paths = {field: box.path(values) for field, box in self.boxes.items()}
        fields: dict[str, Any] = {}
        if paths["edit"]:
            fields["edit"] = self.boxes["edit"].paths(values)
        if paths["control"]:
            fields["control"] = table.Control(
                paths["control"], values[self.control_type], weight=values[self.control_weight]
            )
        if paths["reference"]:
            fields["reference"] = table.Reference(paths["reference"], values[self.reference_scale])
        starts = [paths[field] for field in STARTS if paths[field]]
        if len(starts) > 1:
            raise InputError("only one of image to image, inpainting, extending and enlarging can have a picture")
        if starts:
            fields["image"] = starts[0]
        if paths["image"]:
            fields["strength"] = values[self.strength]
        if paths["mask"]:
            fields |= {"mask": self.boxes["mask"].mask(values), "strength": values[self.mask_strength]}
            fields["only_masked"] = bool(values[self.only_masked])
        if paths["outpaint"]:
            fields |= {"outpaint": [values[side] for side in self.margins], "strength": values[self.outpaint_strength]}
        return fields
