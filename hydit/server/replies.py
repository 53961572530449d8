"""What the HTTP routes share: a bounded body, and refusals in the form that OpenAI's clients read."""

from starlette.requests import Request
from starlette.responses import JSONResponse

MAX_BODY = 1_000_000
_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="hydit", charset="UTF-8"'}, 429: {"Retry-After": "5"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class HttpError(Exception):
    def __init__(self, status: int, message: object) -> None:
        super().__init__(message)
        self.status = status

    def response(self) -> JSONResponse:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": None, "code": None}
        # The same request would fail in the same way, and OpenAI's clients would send it twice more.
        return JSONResponse({"error": error}, self.status, _HEADERS.get(self.status, {"X-Should-Retry": "false"}))


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise HttpError(413, f"the body is past the limit of {MAX_BODY:,} bytes; send less")
    return bytes(body)
