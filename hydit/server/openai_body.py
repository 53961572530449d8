"""The body of a request for pictures: OpenAI's fields and hydit's own, from JSON or from a form."""

import codecs
import json
import re
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request as HttpRequest

from hydit.errors import InputError, require_range
from hydit.models.checkpoints import CheckpointIndex
from hydit.pictures.reading import transparent_part
from hydit.request.fields import BY_API_NAME
from hydit.request.request import settled_seed
from hydit.request.sizes import MAX_IMAGES, Size
from hydit.request.table import USUAL_STRENGTH
from hydit.server.api_fields import CHOICES, PICTURE_FIELDS, make_request, picture_bytes
from hydit.server.caps import MAX_N
from hydit.server.limits import require_modest_json
from hydit.server.replies import HttpError
from hydit.server.service import GenerationRequest

_OPENAIS_MODELS = ("dall-e-", "gpt-image-", "chatgpt-image-")
"""How the names begin that clients send unasked. They mean the usual model."""
_IN_OPENAIS_WORDS = ("prompt", "size", "images")
_OUR_FIELDS = [name for name in BY_API_NAME if name not in _IN_OPENAIS_WORDS]
_NO_STORE = "this server stores no edits; send the picture again"
REFUSED = {
    "frame_count": "hydit makes still pictures",
    "frame_duration_ms": "hydit makes still pictures",
    "svg": "hydit makes no SVG",
    "markup": "send a mask instead",
    "previous_request_id": _NO_STORE,
    "encrypted_edit_state": _NO_STORE,
    "store": _NO_STORE,
}
"""Fields of OpenAI's that cannot be honoured, unless they are null or false."""
SYNONYMS = {
    "negative_prompt": "negative",
    "num_inference_steps": "steps",
    "true_cfg_scale": "guidance",
    "guidance_scale": "guidance",
    "cfg_scale": "guidance",
    "num_images_per_prompt": "n",
    "denoising_strength": "strength",
}
"""What other servers of this API call hydit's fields."""
_IGNORED = Field(None, description="Accepted, and ignored.")


Files = dict[str, list[bytes]]
"""The files of a form, by the name of their field."""


class ImageReference(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    image_url: str = Field(description="A data URL. The server fetches nothing, and has no file ids.")


class OpenAiBody(BaseModel):
    """A null is the same as no field."""

    model_config = ConfigDict(extra="forbid", strict=True)

    prompt: str
    model: str | None = Field(None, description="An id from /v1/models. OpenAI's own names mean the usual model.")
    n: int | None = Field(None, description=f"1 to {MAX_N}.")
    size: str | None = Field(None, description="WIDTHxHEIGHT, in multiples of 16 within the model's limits, or auto.")
    images: list[ImageReference] | None = Field(None, description="OpenAI's JSON form of `image`.")
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: int | None = Field(None, ge=0, le=100, description="The quality of jpeg and webp.")
    stream: bool | None = None
    partial_images: int | None = Field(None, ge=0, le=3, description="Rough pictures to stream before the last.")
    quality: str | None = _IGNORED
    style: str | None = _IGNORED
    complexity: str | None = _IGNORED
    input_fidelity: str | None = _IGNORED
    moderation: str | None = _IGNORED
    safety_identifier: str | None = _IGNORED
    user: str | None = _IGNORED

    @property
    def expects_a_link(self) -> bool:
        """For DALL-E's names OpenAI's default is a url, so such a client may read nothing else."""
        return self.response_format is None and not self.stream and "dall-e-" in (self.model or "")

    def orders(self, files: Files, is_edit: bool, checkpoints: CheckpointIndex) -> list[GenerationRequest]:
        """Return a request for each batch. `files` are a form's."""
        choices = self._choices(checkpoints)
        values = {name: getattr(self, name) for name in _OUR_FIELDS}
        images = [*files.get("image", ()), *(image.image_url for image in self.images or ())]
        images += filter(None, [values["image"]])
        values |= {name: sent if name == "edit" else sent[-1] for name, sent in files.items()}
        features = checkpoints.files(choices.get("checkpoint")).features
        if values["background"] == "transparent" and not features.draws_alpha:
            raise HttpError(400, f"{features.title} draws no transparent background; leave that out", "background")
        takes_instructions = "edit" in features.fields
        if is_edit and images and takes_instructions and values["strength"] is None:
            values |= {"image": None, "edit": [*images, *(values["edit"] or ())]}
        elif images:
            _require_one_image(len(images))
            values["image"] = images[0]
        if isinstance(values["mask"], ImageReference):
            values["mask"] = picture_bytes("mask", values["mask"].image_url)
        if is_edit and not (images or values["edit"]):
            raise HttpError(400, "an edit needs a picture; send it as image", "image")
        if is_edit:
            values["fit"] = values["fit"] or "crop"  # Clients send a stock size, whatever the picture's shape.
        count = 1 if self.n is None else self.n
        require_range("n", count, 1, MAX_N)
        request = make_request(values | {"prompt": self.prompt, "size": _size(self.size)})
        request = replace(request, seed=settled_seed(request.seed))
        warnings = []
        if is_edit and request.image is not None and not (request.strength or request.keeps_pixels or request.hires):
            warnings.append(
                f"{features.title} takes no instructions, so the picture was redrawn to fit the prompt, at a strength "
                f"of {USUAL_STRENGTH}. Send a mask or a strength to say what may change."
            )
        read_mask = transparent_part if is_edit else None
        orders = []
        for start in range(0, count, MAX_IMAGES):
            batch = replace(request.after(start), images=min(count - start, MAX_IMAGES))
            orders.append(GenerationRequest(batch, read_mask=read_mask, warnings=tuple(warnings), **choices))
        return orders

    def _choices(self, checkpoints: CheckpointIndex) -> dict[str, Any]:
        choices = {name: getattr(self, name) for name in CHOICES if getattr(self, name) is not None}
        if listed := self.model and checkpoints.listed_as(self.model):
            choices.setdefault("checkpoint", listed)
        elif self.model and not self.model.removeprefix("openai/").startswith(_OPENAIS_MODELS):
            message = f"there is no model {self.model[:80]!r}; this server has {', '.join(checkpoints.names())}"
            raise HttpError(404, message, "model")
        return choices


def _our_field(name: str) -> tuple[Any, Any]:
    option = BY_API_NAME[name].option
    kind = option.kind.json_type | ImageReference if name == "mask" else option.kind.json_type
    note = "The file, in base64 or a data URL. " if name in PICTURE_FIELDS else ""
    return kind | None, Field(None, description=f"{option.what}. {note}{option.kind.limits()}".strip())


_definitions: dict[str, Any] = {name: _our_field(name) for name in _OUR_FIELDS}
_definitions |= {name: (kind | None, None) for name, kind in CHOICES.items()}
ImagesRequest = create_model("ImagesRequest", __base__=OpenAiBody, **_definitions)


def _size(text: str | None) -> Size | None:
    if text is None or text == "auto":
        return None
    match = re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", text)
    if not match:
        raise InputError(f"size is {text[:40]!r}; give WIDTHxHEIGHT, such as 1280x768, or auto")
    return int(match[2]), int(match[1])


def _require_one_image(count: int) -> None:
    if count > 1:
        message = (
            f"there are {count} images, and this model edits one; send another as reference_image or control_image"
        )
        raise HttpError(400, message, "image")


async def read_body(http: HttpRequest) -> tuple[OpenAiBody, Files]:
    """Return the body, with the files of a form."""
    kind = http.headers.get("content-type", "").lower()
    files: Files = {}
    if kind.startswith("multipart/form-data"):
        fields, files = await _read_form(http)
    elif kind.startswith("application/json"):
        fields = await _read_json(http)
    else:
        raise HttpError(415, "the body must be JSON or a form; send application/json or multipart/form-data")
    for name, reason in REFUSED.items():
        if fields.pop(name, None):
            raise HttpError(400, f"{name} cannot be honoured: {reason}", name)
    try:
        return ImagesRequest.model_validate(_under_own_names(fields)), files
    except ValidationError as error:
        faults = [(".".join(map(str, fault["loc"]))[:80], fault["msg"]) for fault in error.errors()[:9]]
        param = faults[0][0].partition(".")[0]
        raise HttpError(400, "; ".join(f"{place}: {cause}" for place, cause in faults), param) from error


def _under_own_names(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in fields.items() if value is not None or name == "prompt"}
    if "true_cfg_scale" in given:  # Beside that, `guidance_scale` is another thing, which no model here has.
        given.pop("guidance_scale", None)
    others = [(name, own, given.pop(name)) for name, own in SYNONYMS.items() if name in given]
    if not given.keys().isdisjoint(("width", "height")):
        others.append(("width", "size", f"{given.pop('width', '')}x{given.pop('height', '')}"))
    for name, own, value in others:
        if given.setdefault(own, value) != value:
            raise HttpError(400, f"{name} and {own} are one field, and they differ; send one", name)
    for name in sorted(given.keys() - ImagesRequest.model_fields.keys()):
        near = get_close_matches(name[:80], ImagesRequest.model_fields, 1)
        remedy = f"did you mean {near[0]}?" if near else "/openapi.json lists those that it has"
        raise HttpError(400, f"hydit has no field {name[:80]}; {remedy}", name[:80])
    return given


async def _read_json(http: HttpRequest) -> dict[str, Any]:
    data = bytearray()
    async for chunk in http.stream():  # `body` would keep a copy for as long as the request waits.
        data += chunk
    require_modest_json(data)
    try:  # `json.loads` would first decode the whole body, pictures and all, to four bytes a character.
        fields = from_json(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise HttpError(400, f"the body is not JSON ({error})") from error
    if not isinstance(fields, dict):
        raise HttpError(400, "the body must be a JSON object")
    return fields


async def _read_form(http: HttpRequest) -> tuple[dict[str, Any], Files]:
    parser = MultiPartParser(http.headers, http.stream(), max_files=20, max_fields=100)
    parser.spool_max_size = 2**31  # Never on disk. The body's own limit is far lower.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise HttpError(400, f"the form cannot be read ({error})") from error
    fields: dict[str, Any] = {}
    files: Files = {}
    for key, value in form.multi_items():
        name = key.partition("[")[0]
        if isinstance(value, UploadFile) and name in (*PICTURE_FIELDS, "edit"):
            files.setdefault(name, []).append(await value.read())
        elif isinstance(value, UploadFile):
            fields[name] = {"file": value.filename}  # It is refused by name.
        elif key.endswith("[]"):
            fields[name] = [*_listed(fields.get(name)), _typed(name, value)]
        else:
            fields[name] = _typed(name, value)
    await form.close()
    return fields, files


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _typed(name: str, text: str) -> Any:
    """A form holds only text, in which numbers, truth values and lists are written as in JSON."""
    field = ImagesRequest.model_fields.get(SYNONYMS.get(name, name))
    if field and field.annotation in (str, str | None):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
