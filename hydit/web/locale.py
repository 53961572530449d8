"""Gradio's own words follow the browser's language. This makes them follow the page's."""

from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class LocaleMiddleware:
    """Edits the first response, since a script in Gradio's `head` argument runs after the language is chosen."""

    def __init__(self, app: ASGIApp, language: str) -> None:
        self._app = app
        self._language = {"zh": "zh-CN"}.get(language, language)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope.get("method"), scope.get("path")) != ("GET", "/"):
            return await self._app(scope, receive, send)
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        uncompressed = [header for header in scope["headers"] if header[0] != b"accept-encoding"]
        await self._app({**scope, "headers": uncompressed}, receive, keep)
        script = f"<script>Object.defineProperty(navigator, 'language', {{value: '{self._language}'}})</script>"
        html = b"".join(message.get("body", b"") for message in messages).decode()
        html = html.replace('lang="en"', f'lang="{self._language}"', 1).replace("<head>", f"<head>{script}", 1)
        await HTMLResponse(html, messages[0]["status"])(scope, receive, send)
