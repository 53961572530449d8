"""Who may use a server. With several customers, each has an application of its own, with its own files."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import combinations
from typing import Any, NamedTuple

from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from hydit.errors import InputError, require_at_most

MAX_CUSTOMERS = 1000
CUSTOMER = "hydit.customer"
"""The key of the caller's name in a request's scope. It is None where nobody is known."""
_FOLDER_NAME = re.compile(r"\w([\w.@-]{0,62}\w)?")


class Credentials(NamedTuple):
    user: str
    password: str

    @classmethod
    def parse(cls, text: str, flag: str = "--auth") -> "Credentials":
        user, _, password = text.partition(":")
        if not (user and password):
            raise InputError(f"{flag} lacks a user or a password; give USER:PASSWORD")
        return cls(user, password)


def require_distinct(accounts: Sequence[Credentials]) -> None:
    for one, other in combinations(accounts, 2):
        if one.password == other.password:
            raise InputError(
                f"{one.user} and {other.user} have the same password, and a Bearer token is the password alone; give "
                "each its own"
            )


def customer_names(accounts: Sequence[Credentials]) -> list[str]:
    """A name may have several passwords. Where there are several names, each becomes a folder's."""
    require_at_most("the number of --auth", len(accounts), MAX_CUSTOMERS, "give fewer")
    names = list(dict.fromkeys(account.user for account in accounts))
    for name in names if len(names) > 1 else ():
        if not _FOLDER_NAME.fullmatch(name):
            raise InputError(
                f"the customer {name[:80]!r} needs a folder of that name; use up to 64 letters and digits, with "
                ". _ @ or - between them"
            )
    for one, other in combinations(names, 2):
        if one.casefold() == other.casefold():
            raise InputError(f"the customers {one} and {other} would share a folder on Windows; rename one")
    return names


class CustomerRouter:
    """It hands each request to its customer's application. The first also answers the routes that need no password."""

    def __init__(self, apps: Mapping[str | None, Any]) -> None:
        self._apps = apps
        self._first = next(iter(apps.values()))
        self._lifespans = Router(lifespan=self._start_all)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._lifespans if scope["type"] == "lifespan" else self._apps.get(scope.get(CUSTOMER), self._first)
        await app(scope, receive, send)

    @asynccontextmanager
    async def _start_all(self, _: object) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for app in self._apps.values():
                await stack.enter_async_context(app.router.lifespan_context(app))
            yield
