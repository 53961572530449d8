"""The HTTP API as an application, with the routes for whoever runs it. The page, if there is one, is mounted on it."""

from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request

from hydit.errors import HyditError
from hydit.host.installation import __version__
from hydit.server.customers import CUSTOMER
from hydit.server.openai_api import openai_routes
from hydit.server.openai_body import REFUSED, SYNONYMS, ImagesRequest
from hydit.server.replies import HttpError, Refusal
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
    description = f"OpenAI's images API. These fields of OpenAI's are refused: {', '.join(REFUSED)}. "
    description += f"These names of other servers' are taken too: {', '.join(SYNONYMS)}, width and height."
    app = FastAPI(title="hydit", version=__version__, description=description, docs_url=None, redoc_url=None)
    app.include_router(openai_routes(service), responses=errors)
    app.include_router(operator_routes(service), responses=errors)
    app.add_exception_handler(HttpError, _refuse)
    app.add_exception_handler(HyditError, _refuse)
    app.add_exception_handler(HTTPException, refuse_as_openai)

    described = app.openapi()
    app.openapi = lambda: described  # type: ignore[method-assign]
    schemas = described["components"]["schemas"]  # The routes read their own bodies, so FastAPI has not seen those.
    body = ImagesRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    schemas |= body.pop("$defs") | {"ImagesRequest": body}
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    return HttpError.of(error).response()


async def refuse_as_openai(request: Request, error: Any) -> Response:
    """Put the framework's own refusals in OpenAI's form. Gradio's clients read `detail`."""
    message = f"{request.method} {request.url.path[:80]}: {error.detail}"
    body = HttpError(error.status_code, message).body() | {"detail": error.detail}
    return Refusal(body, error.status_code, error.headers)


def operator_routes(service: GenerationService) -> APIRouter:
    router = APIRouter()

    @router.get("/livez")
    async def live() -> Response:
        """The process answers. It needs no password."""
        return JSONResponse({"status": "ok"})

    @router.get("/readyz")
    async def ready() -> Response:
        """503 while warming up or shutting down. It needs no password."""
        if not service.is_ready:
            raise HttpError(503, "not ready")
        return JSONResponse({"status": "ok"})

    @router.get("/health")
    async def health() -> dict[str, Any]:
        queue = {"open": len(service.queue.open_tickets(service.customer)), "size": service.queue.size}
        return {
            "status": "ok",
            "hydit": __version__,
            "model": service.files.name,
            "backend": service.latest.backend,
            "queue": queue,
        }

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """Return the metrics in Prometheus's format. A customer sees no other's."""
        return Response(
            generate_latest(service.metrics.seen_by(request.scope.get(CUSTOMER))), media_type=CONTENT_TYPE_LATEST
        )

    return router
