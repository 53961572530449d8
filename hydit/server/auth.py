"""One password in front of every route. Gradio's own login would cover the page, and not the routes beside it."""

import base64
import secrets
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote_to_bytes

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hydit.errors import InputError
from hydit.server.replies import HttpError

COOKIE = "hydit"
OPEN_ROUTES = ("/livez", "/readyz")


class Credentials(NamedTuple):
    user: str
    password: str

    @classmethod
    def parse(cls, text: str) -> "Credentials":
        user, _, password = text.partition(":")
        if not (user and password):
            raise InputError("--auth lacks a user or a password; give USER:PASSWORD")
        return cls(user, password)


def _same(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(), expected.encode())


def _header_says(given: str, expected: str) -> bool:
    """Starlette reads a header as Latin-1. Clients send other characters as UTF-8, or can only percent-encode them."""
    sent = given.encode("latin-1")
    readings = (given.encode(), sent, unquote_to_bytes(sent))
    return any(secrets.compare_digest(reading, expected.encode()) for reading in readings)


class AuthMiddleware:
    """Browsers use Basic authentication, OpenAI's clients a bearer token, and gradio_client `/login` and a cookie."""

    def __init__(self, app: ASGIApp, credentials: Credentials) -> None:
        self._app = app
        self._credentials = credentials
        self._token = secrets.token_urlsafe()
        basic = base64.b64encode(":".join(credentials).encode()).decode()
        self._secrets = {"basic": basic, "bearer": credentials.password}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in OPEN_ROUTES:
            try:
                if (scope.get("method"), scope["path"]) == ("POST", "/login"):
                    app = await self._login(Request(scope, receive))
                elif not self._admits(HTTPConnection(scope)):
                    raise HttpError(401, "this server needs the user and password that were given to --auth")
            except HttpError as error:
                app = error.response()
        await app(scope, receive, send)

    def _admits(self, connection: HTTPConnection) -> bool:
        scheme, _, given = connection.headers.get("authorization", "").partition(" ")
        expected = self._secrets.get(scheme.lower())
        if expected and _header_says(given, expected):
            return True
        return _same(connection.cookies.get(COOKIE, ""), self._token)

    async def _login(self, request: Request) -> Response:
        body = await request.body()
        form = dict(parse_qsl(body.decode(errors="replace")))
        given = f"{form.get('username', '')}:{form.get('password', '')}"
        if not _same(given, ":".join(self._credentials)):
            raise HttpError(401, "the user or the password is wrong")
        response = Response()
        response.set_cookie(COOKIE, self._token, httponly=True, samesite="strict")
        return response
