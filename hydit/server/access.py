"""Who can reach the server: its socket, the names that it answers to, and a password in front of every route.

A link to a saved picture needs no password, since it is signed for one file and for a short time.
"""

import base64
import hmac
import ipaddress
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit

from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hydit.errors import InputError, require_range
from hydit.pictures.png import file_version
from hydit.server.customers import CUSTOMER, Credentials
from hydit.server.replies import WRONG_PASSWORD, HttpError

LIFE_SECONDS = 3600  # As long as OpenAI's.
PICTURE_NAME = re.compile(r"[0-9]{1,18}\.(?i:png)")


class SignedLinks:
    """The key is made anew at each start, and so is never stored."""

    def __init__(self, results: Mapping[str | None, Path | None]) -> None:
        """`results` has each customer's folder."""
        self._results = results
        self._key = secrets.token_bytes(32)

    def query_for(self, path: Path, customer: str) -> dict[str, str]:
        expires = str(int(time.time()) + LIFE_SECONDS)
        owner = {"customer": customer} if len(self._results) > 1 else {}
        return {**owner, "expires": expires, "signature": self._signature(path, expires)}

    def owner(self, route: str, query: bytes) -> str | None:
        """Return whose picture a link is for, if it holds."""
        name = route.removeprefix("/results/")
        given = dict(parse_qsl(query.decode("latin-1")))
        customer = given.get("customer", next(iter(self._results)))
        folder = self._results.get(customer)
        expires = given.get("expires", "")
        if not (folder and name != route and PICTURE_NAME.fullmatch(name) and re.fullmatch("[0-9]{1,12}", expires)):
            return None
        is_signed = _same(given.get("signature", ""), self._signature(folder / name, expires))
        return customer if is_signed and int(expires) > time.time() else None

    def _signature(self, path: Path, expires: str) -> str:
        """It covers the file's version, since a deleted picture's number is given to the next."""
        return hmac.new(self._key, ascii((path, file_version(path), expires)).encode(), "sha256").hexdigest()


def listen(host: str, port: int) -> socket.socket:
    require_range("--port", port, 0, 65535)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host}, port {port} ({error}); give another --host or --port") from error
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class OriginMiddleware:
    """Refuses a request that another site's page has sent, and one to a name that the server was not told of.

    A site can point its own name at this machine, and then pass for the server itself. That gains it nothing where
    there is a password, and it cannot do so with an address.
    """

    def __init__(self, app: ASGIApp, names: Sequence[str], has_password: bool, origins: Sequence[str] = ()) -> None:
        """`names` are those by which clients reach the server, beside this machine's own. `origins` may call it."""
        self._app = app
        self._origins = origins
        self._names = [name.lower() for name in names]
        own = ["localhost", socket.gethostname().lower()]
        self._by_name = app if has_password else TrustedHostMiddleware(app, own + self._names, www_redirect=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        app = self._app if _is_address(_host_name(f"//{headers.get('host')}")) else self._by_name
        if self._is_from_another_site(headers):
            message = (
                "another site's page may not call this server; name it in --allow-origin, or a proxy in --allow-host"
            )
            app = HttpError(403, message).response()
        await app(scope, receive, send)

    def _is_from_another_site(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or origin in self._origins or origin.partition("://")[2] == headers.get("host"):
            return False
        # A proxy may have rewritten Host. A page cannot set Sec-Fetch-Site, but browsers omit it over plain HTTP.
        if "sec-fetch-site" in headers:
            return headers["sec-fetch-site"] != "same-origin"
        name = _host_name(origin)
        is_another_port = headers.get("host", "").lower().startswith(f"{name}:")
        return name not in self._names or _is_loopback_name(name) or is_another_port


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback_name(name: str) -> bool:
    return ipaddress.ip_address(name).is_loopback if _is_address(name) else name == "localhost"


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


LINKS = "hydit.links"
"""The key of the `SignedLinks` in a request's scope, on a server with a password."""
COOKIE = "hydit"
OPEN_ROUTES = ("/livez", "/readyz")


def _same(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(), expected.encode())


def _user_of(given: Iterable[bytes], users: Mapping[str, str]) -> str | None:
    """`users` go by their secrets, each of which is compared in constant time."""
    matches = [user for one in given for secret, user in users.items() if secrets.compare_digest(one, secret.encode())]
    return next(iter(matches), None)


def _user_in_header(headers: Headers, accounts: Sequence[Credentials]) -> str | None:
    """Starlette reads a header as Latin-1. Clients send other characters as UTF-8, or can only percent-encode them."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    known = {
        "basic": {base64.b64encode(":".join(account).encode()).decode(): account.user for account in accounts},
        "bearer": {account.password: account.user for account in accounts},
    }
    sent = given.encode("latin-1")
    return _user_of((sent, given.encode(), unquote_to_bytes(sent)), known.get(scheme.lower(), {}))


class Accounts:
    """Browsers use Basic authentication, OpenAI's clients a bearer token, and gradio_client `/login` and a cookie."""

    def __init__(self, customers: Sequence[Credentials], links: SignedLinks, monitor: Credentials | None) -> None:
        """`monitor` may read every customer's metrics, and nothing else."""
        self._customers = customers
        self._links = links
        self._monitors = [monitor] if monitor else []
        self._cookies = {account.user: secrets.token_urlsafe() for account in customers}

    def identifying(self, app: ASGIApp) -> ASGIApp:
        """Return `app` with the caller's name in each scope. This reads no body, and refuses nothing."""

        async def identify(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "lifespan":
                connection = HTTPConnection(scope)
                cookie = connection.cookies.get(COOKIE, "").encode()
                scope[LINKS] = self._links
                scope[CUSTOMER] = (
                    self._links.owner(scope["path"], scope["query_string"])
                    or _user_in_header(connection.headers, self._customers)
                    or _user_of([cookie], {token: user for user, token in self._cookies.items()})
                )
            await app(scope, receive, send)

        return identify

    def guarding(self, app: ASGIApp, say: Callable[[object], str]) -> ASGIApp:
        """Return `app` for known callers alone. `say` words the refusal that a browser shows."""

        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            chosen = app
            if scope["type"] != "lifespan" and scope["path"] not in OPEN_ROUTES:
                is_monitor = scope["path"] == "/metrics" and _user_in_header(Headers(scope=scope), self._monitors)
                if (scope.get("method"), scope["path"]) == ("POST", "/login"):
                    chosen = await self._login(Request(scope, receive))
                elif not (scope[CUSTOMER] or is_monitor):
                    refusal = HttpError(401, "this server needs the user and password that were given to --auth")
                    chosen = refusal.response(for_browsers=say(WRONG_PASSWORD))
            await chosen(scope, receive, send)

        return guard

    async def _login(self, request: Request) -> Response:
        body = await request.body()
        form = dict(parse_qsl(body.decode(errors="replace")))
        given = f"{form.get('username', '')}:{form.get('password', '')}"
        user = _user_of([given.encode()], {":".join(account): account.user for account in self._customers})
        if user is None:
            return HttpError(401, "the user or the password is wrong").response()
        response = Response()
        response.set_cookie(COOKIE, self._cookies[user], httponly=True, samesite="strict")
        return response
