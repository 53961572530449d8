"""The HTTP routes: OpenAI's image generation, the pictures that it links to, and a health check."""

import base64
import re
import time
from typing import Any, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from hydit.errors import HyditError, InputError
from hydit.host.version import __version__
from hydit.request.fields import API_FIELDS
from hydit.request.request import Request
from hydit.request.sizes import Size
from hydit.server.queue import QueueFullError
from hydit.server.replies import HttpError, read_body
from hydit.server.service import API_DEFAULTS, GenerationRequest, GenerationService, SavedPicture

_IN_OPENAIS_WORDS = ("prompt", "size", "images")
_OUR_FIELDS = [name for name in API_FIELDS if name not in _IN_OPENAIS_WORDS]


class _OpenAiBody(BaseModel):
    """OpenAI's fields, and the choice of what runs. A null is the same as no field."""

    model_config = ConfigDict(extra="forbid", strict=True)

    prompt: str
    n: int | None = None
    size: str | None = None
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png"] | None = None
    background: Literal["opaque", "auto"] | None = None
    stream: Literal[False] | None = None
    # Clients send these unasked, and they mean nothing here.
    model: str | None = None
    quality: str | None = None
    style: str | None = None
    moderation: str | None = None
    user: str | None = None

    backend: str | None = None
    preset: str | None = None
    checkpoint: str | None = None

    def to_request(self) -> GenerationRequest:
        ours = self.model_dump(include=set(_OUR_FIELDS), exclude_none=True)
        images = 1 if self.n is None else self.n
        request = Request(self.prompt, size=_size(self.size), images=images, **(API_DEFAULTS | ours))
        return GenerationRequest(request, self.backend, self.preset, self.checkpoint)


_definitions: dict[str, Any] = {name: (API_FIELDS[name].option.kind.json_type | None, None) for name in _OUR_FIELDS}
GenerationBody = create_model("GenerationBody", __base__=_OpenAiBody, **_definitions)


def _size(text: str | None) -> Size | None:
    if text is None or text == "auto":
        return None
    match = re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", text)
    if not match:
        raise InputError(f"size is {text[:40]!r}; give WIDTHxHEIGHT, such as 1280x768, or auto")
    return int(match[2]), int(match[1])


async def _read(http: HttpRequest) -> _OpenAiBody:
    # Any web site can make a browser post a form to this port, but not JSON.
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise HttpError(415, "the body must be JSON; send Content-Type: application/json")
    try:
        return GenerationBody.model_validate_json(await read_body(http))
    except ValidationError as error:
        faults = []
        for fault in error.errors()[:9]:
            place = ".".join(map(str, fault["loc"]))[:80] or "the body"
            faults.append(f"{place}: {fault['msg']}")
        raise HttpError(400, "; ".join(faults)) from error


def _entry(made: SavedPicture, body: _OpenAiBody, http: HttpRequest) -> dict[str, Any]:
    entry = {"seed": made.settings["request"]["seed"], "seconds": made.settings["seconds"]}
    if body.response_format == "url":
        return {"url": f"{http.base_url}results/{made.path.name}", **entry}
    return {"b64_json": base64.b64encode(made.path.read_bytes()).decode(), **entry}


def _status_of(error: HyditError) -> int:
    if isinstance(error, InputError):
        return 400
    if isinstance(error, QueueFullError):
        return 429
    return 500


def routes(service: GenerationService) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/images/generations")
    async def generate(http: HttpRequest) -> dict[str, Any]:
        body = await _read(http)
        try:
            ticket = service.submit(body.to_request())
            async for _ in ticket.waiting():
                if await http.is_disconnected():
                    ticket.stop()
            data = [_entry(made, body, http) for made in ticket.result()]
        except HyditError as error:
            raise HttpError(_status_of(error), error) from error
        return {"created": int(time.time()), "data": data, "output_format": "png", "warnings": ticket.warnings}

    @router.get("/results/{name}")
    async def picture(name: str) -> FileResponse:
        if not (re.fullmatch(r"[0-9]{1,18}\.png", name) and (service.results / name).is_file()):
            raise HttpError(404, "there is no such picture")
        return FileResponse(service.results / name)

    @router.get("/health")
    async def health() -> dict[str, Any]:
        queue = {"open": len(service.queue.open_tickets()), "size": service.queue.size}
        return {
            "status": "ok",
            "hydit": __version__,
            "model": service.files.name,
            "backend": service.backend,
            "queue": queue,
        }

    return router
