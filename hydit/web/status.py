"""Each visitor's latest run, the line that says how it is going, and pictures' captions. All that is shown is escaped.

The server keeps a run, so that it outlives a reload.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

import gradio as gr

from hydit.catalog import family_named
from hydit.errors import HyditError, InputError, StoppedError
from hydit.messages import Message, as_message
from hydit.request.recipe import Recipe
from hydit.request.settings import EIGHT_BIT_PRECISIONS, EXACT
from hydit.server.queue import QueueFullError, Ticket, new_id
from hydit.server.service import GenerationService
from hydit.web.controls import QUIETLY, Updates, Values, hidden_text, in_browser
from hydit.web.translator import Translator

UNANSWERED = Message("That did not work: the server failed, or did not answer. Try again.")


def paragraphs(*lines: str, kind: str = "") -> str:
    return "".join(f'<p class="{kind}">{escape(line)}</p>' for line in lines)


def caption(settings: Mapping[str, Any], say: Translator) -> str:
    """It names whatever ran otherwise than the preset's name would suggest."""
    recipe = Recipe.from_settings(settings)
    features = family_named(recipe.family).features
    stated = recipe.short_cuts(features.presets.get(recipe.preset, EXACT), "cache_interval" in features.fields)
    speed = [say.choice(recipe.preset)]
    if recipe.setup.precision in EIGHT_BIT_PRECISIONS:
        speed.append(recipe.setup.precision)
    if "cache_interval" in stated:
        speed.append(say("cache interval {interval}", interval=stated["cache_interval"]))
    if "guidance_interval" in stated:
        low, high = stated["guidance_interval"]
        speed.append(say("guided from {low} to {high}", low=low, high=high))
    if "evaluations" in stated:
        speed.append(say("{count} evaluations", count=stated["evaluations"]))
    parts = [say("seed {seed}", seed=recipe.request.seed), recipe.setup.backend, " + ".join(speed)]
    if "seconds" in settings:
        parts.append(say("{seconds:.2f} s", seconds=settings["seconds"]))
    return " · ".join(parts)


_INTO_VIEW = """watch('value', () => setTimeout(() => {
    const named = document.getElementById(element.querySelector('[data-shows]')?.dataset.shows)
    if (props.value) (named ?? element).scrollIntoView({block: 'center'})
}, 200))"""  # The wait lets a tab or a fold open first.


class Status:
    def __init__(self, name: str, comes_into_view: bool = False) -> None:
        self.html = gr.HTML(elem_id=name, elem_classes="status", padding=False, js_on_load=_INTO_VIEW * comes_into_view)

    def note(self, line: str, *warnings: str, shows: str = "") -> Updates:
        """`shows` is the id of an element that comes into view in its place."""
        return self._update(paragraphs(line) + paragraphs(*warnings, kind="warning"), shows)

    def fault(self, line: str) -> Updates:
        return self._update(paragraphs(line, kind="fault"))

    def lost(self, say: Translator) -> Updates:
        return self.fault(say("The server was restarted, and your run was lost. Start it again."))

    def unanswered(self, say: Translator) -> Updates:
        return self.fault(say.message(UNANSWERED))

    def _update(self, html: str, shows: str = "") -> Updates:
        """The time makes each a change, so that the same words come into view again."""
        return {self.html: f'<div data-shows="{shows}" data-time="{time.time()}">{html}</div>'}


_AFTER_UPLOADS = """async () => {
    const arrivals = await Promise.all(window.hyditUploads ?? [])
    if (arrivals.length) await new Promise(resolve => setTimeout(resolve, 200))  // The form follows a new picture.
    return arrivals.every(Boolean) ? '' : 'failed'
}"""


class UploadGate:
    """It holds a press back until the pictures that are on their way have arrived."""

    def __init__(self, presses: Sequence[Any], status: Status, say: Translator) -> None:
        self.outcome = hidden_text()
        in_browser(presses, status.note(say("Waiting for the upload ...")), "window.hyditUploads?.size")
        waited = gr.on(presses, None, outputs=self.outcome, js=_AFTER_UPLOADS, trigger_mode="multiple", **QUIETLY)
        self.passed = waited.then

    def require_arrived(self, values: Values) -> None:
        if values[self.outcome]:
            raise InputError("a picture did not arrive; its box says why")


MAX_VISITORS = 256


@dataclass
class Run:
    ticket: Ticket | None = None
    refusal: HyditError | None = None
    earlier: "Run | None" = None
    """The last one before it that has a result."""
    was_pressed_again: bool = False
    id: str = field(default_factory=new_id)

    @property
    def is_open(self) -> bool:
        return self.ticket is not None and not self.ticket.future.done()

    @property
    def last_success(self) -> "Run | None":
        has_result = self.ticket and self.ticket.future.done() and not self.ticket.error()
        return self if has_result else self.earlier

    @property
    def result(self) -> Any:
        assert self.ticket
        return self.ticket.result()


class Runs:
    def __init__(self, service: GenerationService, say: Translator, route: str) -> None:
        """`route` is what the log calls them."""
        self._service = service
        self._say = say
        self._route = route
        self._runs: dict[str, Run] = {}
        self._lock = threading.Lock()

    def of(self, visitor: object) -> Run | None:
        return self._runs.get(_key(visitor))

    def start(self, visitor: object, submit: Callable[[], Ticket]) -> None:
        """A second press starts nothing while the first one's run goes on, unless that is being stopped."""
        with self._lock:
            last = self.of(visitor) or Run()
            if last.is_open and last.ticket and not last.ticket.is_stopped:
                last.was_pressed_again = True
                return
            run = Run(earlier=last.last_success)
            if run.earlier:
                run.earlier.earlier = None
            try:
                run.ticket = self._service.follow(self._route, submit)
            except HyditError as error:
                kind = QueueFullError if isinstance(error, QueueFullError) else HyditError
                run.refusal = kind(as_message(error))  # The error itself holds on to the request.
            self._runs.pop(_key(visitor), None)
            self._runs[_key(visitor)] = run
            self._forget_the_oldest()

    def stop(self, visitor: object) -> None:
        run = self.of(visitor)
        if run and run.ticket:
            run.ticket.stop()

    def status(self, run: Run, lead: str = "", outcome: Callable[[Any], str] | None = None) -> str:
        """Return the status as HTML. `lead` goes before the progress, and `outcome` words a result."""
        say = self._say
        if run.ticket and run.is_open:
            again = say("This run has yet to end. Wait for it, or press Stop, and then start the next.")
            notice = paragraphs(again, kind="warning") if run.was_pressed_again else ""
            return self._progress(run.ticket, lead) + notice
        error = run.ticket.error() if run.ticket else run.refusal
        if isinstance(error, StoppedError):
            return paragraphs(say("Stopped."))
        if isinstance(error, QueueFullError):
            return paragraphs(say("The queue is full. Try again shortly."), kind="fault")
        if error or not run.ticket:
            return paragraphs(say("That did not work: {cause}", cause=error), kind="fault")
        warnings = map(say.message, run.ticket.state.warnings)
        return paragraphs(outcome(run.result) if outcome else say("Done.")) + paragraphs(*warnings, kind="warning")

    def _progress(self, ticket: Ticket, lead: str) -> str:
        say = self._say
        state = ticket.state
        ahead = self._service.queue.ahead_of(ticket)
        bar = "<progress></progress>"
        if ticket.is_stopped:
            line = say("Stopping ...")
        elif ahead:
            line = say("Waiting, with {ahead} ahead in the queue", ahead=ahead)
        elif state.steps:
            line = lead + say("Step {done} of {total}", done=state.steps[0], total=state.steps[1])
            bar = '<progress value="{}" max="{}"></progress>'.format(*state.steps)
        else:
            line = lead + say("Preparing. {activity}", activity=state.activity)
        return paragraphs(line) + bar

    def _forget_the_oldest(self) -> None:
        ended = [visitor for visitor, run in self._runs.items() if not run.is_open]
        for visitor in ended[:-MAX_VISITORS]:
            del self._runs[visitor]


def _key(visitor: object) -> str:
    return str(visitor)[:64]
