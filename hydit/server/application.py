"""The HTTP API as an application. The page, if there is one, is mounted on it."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from hydit.errors import HyditError
from hydit.host.version import __version__
from hydit.server.openai_api import openai_routes
from hydit.server.openai_body import REFUSED, ImagesRequest
from hydit.server.operator_api import operator_routes
from hydit.server.replies import HttpError
from hydit.server.service import GenerationService


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: ErrorDetail


def api_application(service: GenerationService) -> FastAPI:
    errors: dict[int | str, Any] = {
        status: {"model": ErrorResponse, "description": "A refusal."} for status in ("4XX", "5XX")
    }
    description = f"OpenAI's images API, for HunyuanDiT. These fields of OpenAI's are refused: {', '.join(REFUSED)}."
    app = FastAPI(title="hydit", version=__version__, description=description, docs_url=None, redoc_url=None)
    app.include_router(openai_routes(service), responses=errors)
    app.include_router(operator_routes(service), responses=errors)
    app.add_exception_handler(HttpError, _refuse)
    app.add_exception_handler(HyditError, _refuse)
    app.add_exception_handler(HTTPException, refuse_as_openai)

    schemas = app.openapi()["components"]["schemas"]  # It is kept. The routes read their own bodies.
    body = ImagesRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    schemas |= body.pop("$defs") | {"ImagesRequest": body}
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    return HttpError.of(error).response()


async def refuse_as_openai(request: Request, error: Any) -> Response:
    """For the framework's own refusals. Gradio's clients read `detail`."""
    message = f"{request.method} {request.url.path[:80]}: {error.detail}"
    body = HttpError(error.status_code, message).body() | {"detail": error.detail}
    return JSONResponse(body, error.status_code, error.headers)
