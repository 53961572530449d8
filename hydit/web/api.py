"""The HTTP routes: OpenAI's image generation, the pictures that it links to, and a health check."""

import base64
import re
import time
from typing import Any, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, ValidationError

from hydit import __version__
from hydit.errors import HyditError, InputError
from hydit.request import Request, Size
from hydit.web.queue import QueueFullError
from hydit.web.replies import Refusal, read_body
from hydit.web.studio import Made, Order, Studio


class Generation(BaseModel):
    """OpenAI's fields, and then ours. A null is the same as no field."""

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

    negative: str | None = None
    steps: int | None = None
    guidance: float | None = None
    sampler: str | None = None
    seed: int | None = None
    loras: list[str] | None = None
    backend: str | None = None
    preset: str | None = None
    checkpoint: str | None = None

    def order(self) -> Order:
        request = Request(
            self.prompt,
            size=_size(self.size),
            images=1 if self.n is None else self.n,
            seed=-1 if self.seed is None else self.seed,
            loras=self.loras or (),
            **self.model_dump(include={"negative", "steps", "guidance", "sampler"}),
        )
        return Order(request, self.backend, self.preset, self.checkpoint)


def _size(text: str | None) -> Size | None:
    if text is None or text == "auto":
        return None
    if not (match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", text)):
        raise InputError(f"size is {text[:40]!r}; give WIDTHxHEIGHT, such as 1280x768, or auto")
    return int(match[2]), int(match[1])


async def _read(http: HttpRequest) -> Generation:
    # Any web site can make a browser post a form to this port, but not JSON.
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise Refusal(415, "the body must be JSON; send Content-Type: application/json")
    try:
        return Generation.model_validate_json(await read_body(http))
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, fault['loc']))[:80] or 'the body'}: {fault['msg']}" for fault in error.errors()[:9]
        )
        raise Refusal(400, "; ".join(faults)) from error


def _entry(made: Made, body: Generation, http: HttpRequest) -> dict[str, Any]:
    entry = {"seed": made.settings["request"]["seed"], "seconds": made.settings["seconds"]}
    if body.response_format == "url":
        return {"url": f"{http.base_url}results/{made.path.name}", **entry}
    return {"b64_json": base64.b64encode(made.path.read_bytes()).decode(), **entry}


def routes(studio: Studio) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/images/generations")
    async def generate(http: HttpRequest) -> dict[str, Any]:
        body = await _read(http)
        try:
            ticket = studio.submit(body.order())
            async for _ in ticket.waiting():
                if await http.is_disconnected():
                    ticket.stop()
            data = [_entry(made, body, http) for made in ticket.result()]
        except HyditError as error:
            status = 400 if isinstance(error, InputError) else 429 if isinstance(error, QueueFullError) else 500
            raise Refusal(status, error) from error
        return {"created": int(time.time()), "data": data, "output_format": "png", "warnings": ticket.warnings}

    @router.get("/results/{name}")
    async def picture(name: str) -> FileResponse:
        if not (re.fullmatch(r"[0-9]{1,18}\.png", name) and (studio.results / name).is_file()):
            raise Refusal(404, "there is no such picture")
        return FileResponse(studio.results / name)

    @router.get("/health")
    async def health() -> dict[str, Any]:
        queue = {"open": len(studio.queue.open_tickets()), "size": studio.queue.size}
        return {
            "status": "ok",
            "hydit": __version__,
            "model": studio.files.name,
            "backend": studio.backend,
            "queue": queue,
        }

    return router
