"""The line that says how a run is going, and the Stop button's hold on that run. All that it shows is escaped."""

from collections.abc import AsyncIterator, Callable
from html import escape
from typing import Any

import gradio as gr
from starlette.concurrency import run_in_threadpool

from hydit.errors import HyditError
from hydit.server.queue import Queue, QueueFullError, StoppedError, Ticket
from hydit.web.strings import Translator

Updates = dict[Any, Any]
QUIETLY = {"api_visibility": "private", "show_progress": "hidden"}
"""For the page's events: they are no part of the API, and Gradio's spinners would cover the status line."""


def _paragraphs(*lines: str, kind: str = "") -> str:
    return "".join(f'<p class="{kind}">{escape(line)}</p>' for line in lines)


def caption(settings: dict[str, Any], say: Translator) -> str:
    seconds = say("seconds", seconds=settings["seconds"]) if "seconds" in settings else ""
    facts = {"seed": settings["request"]["seed"], "backend": settings["backend"], "preset": say(settings["preset"])}
    return say("caption", **facts, seconds=seconds).rstrip(" ·")


class Status:
    def __init__(self, queue: Queue, say: Translator, name: str) -> None:
        self._queue = queue
        self._say = say
        self._tickets: dict[str, Ticket] = {}
        self.html = gr.HTML(elem_id=name, elem_classes="status", padding=False)

    def note(self, line: str, *warnings: str) -> Updates:
        return {self.html: _paragraphs(line) + _paragraphs(*dict.fromkeys(warnings), kind="warning")}

    def fault(self, line: str) -> Updates:
        return {self.html: _paragraphs(line, kind="fault")}

    def stop(self, visitor: gr.Request) -> None:
        ticket = self._tickets.get(visitor.session_hash)
        if ticket:
            ticket.stop()

    def _progress(self, ticket: Ticket) -> str:
        if ticket.steps:
            done, total = ticket.steps
            bar = f'<progress value="{done}" max="{total}"></progress>'
            return _paragraphs(self._say("step", done=done, total=total)) + bar
        ahead = self._queue.ahead_of(ticket)
        line = self._say("queued", ahead=ahead) if ahead else self._say("preparing", activity=ticket.activity)
        return _paragraphs(line) + "<progress></progress>"

    async def follow(
        self,
        visitor: gr.Request,
        submit: Callable[[], Ticket],
        finish: Callable[[Any], Updates],
        during: Callable[[Ticket], Updates] = lambda ticket: {},
    ) -> AsyncIterator[Updates]:
        """Updates for the page, from submitting to the result. A run whose page is closed still ends in History."""
        try:
            ticket = await run_in_threadpool(submit)
            self._tickets[visitor.session_hash] = ticket
            shown = None
            async for _ in ticket.waiting():
                line = self._progress(ticket)
                if line != shown:
                    shown = line
                    yield {self.html: line} | during(ticket)
            results = await run_in_threadpool(finish, ticket.result())
            yield self.note(self._say("done"), *ticket.warnings) | results
        except StoppedError:
            yield self.note(self._say("stopped"))
        except QueueFullError:
            yield self.fault(self._say("queue_full"))
        except HyditError as error:
            yield self.fault(self._say("failed", cause=error))
        finally:
            self._tickets.pop(visitor.session_hash, None)
