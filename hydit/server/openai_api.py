"""OpenAI's routes for generations, edits and models, and their answers: all at once, or as a stream of events."""

import base64
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import FileResponse, Response, StreamingResponse
from PIL import Image
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.types import Scope

from hydit.errors import HyditError, InputError
from hydit.pictures.colour import flattened
from hydit.pictures.metadata import QUALITY, require_fits_jpeg
from hydit.pictures.png import Picture, file_version
from hydit.request.request import Request
from hydit.request.sizes import Size
from hydit.server.access import LINKS, PICTURE_NAME
from hydit.server.api_fields import PICTURE_FIELDS
from hydit.server.customers import CUSTOMER
from hydit.server.metrics import STATUS, TICKET
from hydit.server.openai_body import OpenAiBody, read_body
from hydit.server.queue import Ticket
from hydit.server.replies import HUNG_UP, HttpError, public
from hydit.server.service import GenerationService, MadePicture

_NO_TOKENS = {
    "input_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
    "output_tokens": 0,
    "total_tokens": 0,
}


class ImageEntry(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    revised_prompt: str | None = None
    size: str
    background: str
    model: str = Field(description="The id of the model that ran.")
    seed: int
    seconds: float = Field(description="Of sampling and decoding.")


class ImagesResponse(BaseModel):
    created: int
    model: str
    data: list[ImageEntry]
    output_format: str
    size: str
    background: str
    warnings: list[str]


def _encoded(picture: Picture, body: OpenAiBody) -> bytes:
    quality = QUALITY if body.output_compression is None else body.output_compression
    return picture.encode(body.output_format or "png", quality)


def entries(
    body: OpenAiBody, link: Callable[[Path], str], model: str, hides_settings: bool, pictures: list[MadePicture]
) -> list[ImageEntry]:
    found = []
    for made in pictures:
        request = made.settings["request"]
        size = "{}x{}".format(*made.picture.image.size)
        is_transparent = made.picture.image.mode == "RGBA" and body.output_format != "jpeg"
        background = "transparent" if is_transparent else "opaque"
        entry = ImageEntry(
            size=size, background=background, model=model, seed=request["seed"], seconds=made.settings["seconds"]
        )
        if body.response_format == "url" and made.path:
            entry.url = link(made.path)
        else:
            picture = Picture(made.picture.image, {}) if hides_settings else made.picture
            is_encoded = body.output_format in (None, "png") and not hides_settings
            data = made.png if is_encoded else _encoded(picture, body)
            entry.b64_json = base64.b64encode(data).decode()
            if body.expects_a_link:
                kind = body.output_format or "png"
                saved = made.path if kind == "png" else None
                entry.url = link(saved) if saved else f"data:image/{kind};base64,{entry.b64_json}"
        if request["original_prompt"] is not None:
            entry.revised_prompt = request["prompt"]
        found.append(entry)
    return found


def whole_reply(body: OpenAiBody, ticket: Ticket[list[ImageEntry]]) -> str:
    data = ticket.result()
    kind = body.output_format or "png"
    reply = ImagesResponse(
        created=int(time.time()),
        model=data[0].model,
        data=data,
        output_format=kind,
        size=data[0].size,
        background="opaque" if all(entry.background == "opaque" for entry in data) else "transparent",
        warnings=list(map(public, ticket.state.warnings)),
    )
    return reply.model_dump_json(exclude_none=True)


class EventStream:
    """`family` is image_generation or image_edit. Partial pictures are rough ones of the first, evenly spaced."""

    def __init__(self, family: str, body: OpenAiBody, size: Size | None, ticket: Ticket, scope: Scope) -> None:
        self._family = family
        self._body = body
        self._size = size
        self._ticket = ticket
        self._scope = scope

    async def events(self) -> AsyncIterator[str]:
        self._scope[STATUS] = HUNG_UP
        try:
            async for event in self._partial_images():
                yield event
            for entry in self._ticket.result():
                facts = entry.model_dump(exclude_none=True) | {
                    "warnings": list(map(public, self._ticket.state.warnings))
                }
                yield self._event("completed", usage=_NO_TOKENS, **facts)
            self._scope[STATUS] = 200
        except HyditError as error:
            refusal = HttpError.of(error)
            self._scope[STATUS] = refusal.status
            yield f"event: error\ndata: {json.dumps({'type': 'error', **refusal.body()})}\n\n"
        finally:
            self._ticket.stop()

    async def _partial_images(self) -> AsyncIterator[str]:
        wanted = self._body.partial_images or 0
        sent = 0
        async for _ in self._ticket.waiting():
            state = self._ticket.state
            done, total = state.steps or (0, 1)
            if sent < wanted and state.preview and self._ticket.turn == 0 and done / total >= (sent + 1) / (wanted + 1):
                yield await run_in_threadpool(self._partial_image, state.preview, sent)
                sent += 1

    def _partial_image(self, preview: Image.Image, index: int) -> str:
        image = flattened(preview)
        image = image.resize(self._size[::-1], Image.Resampling.BILINEAR) if self._size else image
        text = base64.b64encode(_encoded(Picture(image, {}), self._body)).decode()
        return self._event("partial_image", b64_json=text, partial_image_index=index, size="{}x{}".format(*image.size))

    def _event(self, name: str, **facts: Any) -> str:
        kind = f"{self._family}.{name}"
        usual = {"created_at": int(time.time()), "background": "opaque", "quality": "auto"}
        data = {"type": kind, "output_format": self._body.output_format or "png", **usual, **facts}
        return f"event: {kind}\ndata: {json.dumps(data)}\n\n"


BODY_SCHEMA = "#/components/schemas/ImagesRequest"
_FILES = {"properties": {name: {"type": "string", "format": "binary"} for name in PICTURE_FIELDS}}
_DESCRIBED: dict[str, Any] = {
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": {"$ref": BODY_SCHEMA}},
                "multipart/form-data": {"schema": {"allOf": [{"$ref": BODY_SCHEMA}, _FILES]}},
            },
        }
    },
    "responses": {200: {"model": ImagesResponse, "content": {"text/event-stream": {}}}},
}


def _require_deliverable(service: GenerationService, body: OpenAiBody, request: Request) -> None:
    if body.output_format == "jpeg":
        require_fits_jpeg(request.prompt, request.negative, request.original_prompt)
        if request.background == "transparent":
            raise HttpError(400, "a JPEG has no transparent background; use png or webp", "background")
    if body.response_format != "url":
        return
    if service.results is None:
        raise HttpError(400, "this server saves no pictures to link to; use b64_json", "response_format")
    if body.stream or body.output_format not in (None, "png"):
        raise HttpError(400, "a url is for a whole PNG; use b64_json to stream, or for jpeg or webp", "response_format")


def _link(http: HttpRequest, path: Path) -> str:
    links = http.scope.get(LINKS)
    query = {"v": file_version(path), **(links.query_for(path, http.scope[CUSTOMER]) if links else {})}
    return f"{http.base_url}results/{path.name}?{urlencode(query)}"


async def _wait(ticket: Ticket, http: HttpRequest, until_started: bool) -> None:
    async for _ in ticket.waiting():
        if await http.is_disconnected():
            ticket.stop()
        elif until_started and ticket.started:
            return


async def _answer(service: GenerationService, http: HttpRequest, family: str) -> Response:
    service.queue.require_room(service.customer)
    body, files = await read_body(http)

    def submit() -> tuple[Ticket, Request]:
        orders = body.orders(files, family == "image_edit", service.checkpoints)
        _require_deliverable(service, body, orders[0].request)
        preview = bool(body.stream and body.partial_images)
        if preview and service.content_filter:
            orders[0] = replace(orders[0], warnings=(*orders[0].warnings, "This server's filter allows no previews."))
        model = orders[0].checkpoint or service.files.name
        finish = partial(entries, body, partial(_link, http), model, service.hides_settings)
        return service.submit(*orders, preview=preview, finish=finish), orders[0].request

    ticket, request = await run_in_threadpool(submit)
    http.scope[TICKET] = ticket
    await _wait(ticket, http, until_started=bool(body.stream))  # Until then, a refusal can have its own status.
    if not body.stream:
        return Response(whole_reply(body, ticket), media_type="application/json")
    if ticket.future.done():
        ticket.result()
    has_own_size = request.image is not None or request.control is not None or request.edit
    size = request.size or (None if has_own_size else service.files.defaults.sizes[0])
    stream = EventStream(family, body, size, ticket, http.scope)
    return StreamingResponse(stream.events(), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


def openai_routes(service: GenerationService) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    def listed_as(model: str) -> str:
        name = service.checkpoints.listed_as(model)
        if name is None:
            raise HttpError(404, f"there is no model {model[:80]!r}; /v1/models lists them", "model")
        return name

    def describe(name: str) -> dict[str, Any]:
        files = service.checkpoints.files(name)
        ours = {"family": files.family.name, "recorded_as": files.name, "example_prompt": files.defaults.prompts[0]}
        return {"id": name, "object": "model", "created": started, "owned_by": "hydit", **ours}

    @router.post("/v1/images/generations", **_DESCRIBED)
    async def generations(http: HttpRequest) -> Response:
        """Make pictures. In `mask`, white is repainted."""
        return await _answer(service, http, "image_generation")

    @router.post("/v1/images/edits", **_DESCRIBED)
    async def edits(http: HttpRequest) -> Response:
        """Change a picture by `strength`, or where `mask` is transparent. Some models edit several by the prompt."""
        return await _answer(service, http, "image_edit")

    @router.get("/v1/models")
    def models() -> dict[str, Any]:
        """List the checkpoints. The first is the usual one. Those that lack a file are `unavailable`."""
        listed = []
        for name in service.checkpoints.names():
            with suppress(InputError):  # Its configs may rule it out.
                listed.append(describe(name))
        unavailable = [
            {"id": offer.name, "family": offer.family.name, "lacks": list(map(public, offer.lacks))}
            for offer in service.checkpoints.unavailable()
        ]
        return {"object": "list", "data": listed, "unavailable": unavailable}

    @router.get("/v1/models/{model:path}")
    def model(model: str) -> dict[str, Any]:
        return describe(listed_as(model))

    @router.get("/v1/loras")
    def loras(model: str | None = None) -> dict[str, Any]:
        """List the LoRAs that the caller may use, or those of them that fit a `model`."""
        offered = service.fitting_loras(service.checkpoints.files(listed_as(model)) if model else None)
        data = [{"id": name, "object": "lora", "trigger_words": words} for name, words in offered.items()]
        return {"object": "list", "data": data}

    @router.get("/results/{name}", response_class=FileResponse)
    def picture(name: str, v: str | None = None) -> Response:
        """Return a saved picture. A deleted one's number is given to the next, so a link has its version as `v`."""
        if not (service.results and PICTURE_NAME.fullmatch(name) and (service.results / name).is_file()):
            raise HttpError(404, "there is no such picture")
        if v not in (None, file_version(service.results / name)):
            raise HttpError(404, "that picture has been deleted or changed")
        headers = {"Cache-Control": "private, no-cache"}
        if not service.hides_settings:
            return FileResponse(service.results / name, headers=headers)
        with Image.open(service.results / name) as image:
            return Response(Picture(image, {}).png(), media_type="image/png", headers=headers)

    return router
