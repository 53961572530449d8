"""The System tab: what `hydit doctor` and `hydit engines` report."""

from html import escape

import gradio as gr

from hydit.server.service import GenerationService
from hydit.tools.doctor import Diagnosis
from hydit.web.controls import QUIETLY, Part, Poller, Updates, Values
from hydit.web.status import Runs, Status, paragraphs
from hydit.web.translator import Translator

EVERYONE = "everyone"
"""The checks are of the machine, so one customer's visitors share one run of them."""


class SystemTab:
    def __init__(self, service: GenerationService, say: Translator, poller: Poller, tab: gr.Tab) -> None:
        self._service = service
        self._say = say
        self._runs = Runs(service, say, "checks")
        self._running = gr.HTML(elem_id="running", padding=False)
        gr.Markdown(f"### {say('Checks (hydit doctor)')}")
        self._findings = gr.HTML(elem_id="findings", padding=False)
        self._status = Status("system-status")
        again = gr.Button(say("Run the checks again"), elem_id="examine")
        gr.Markdown(f"### {say('Engines (hydit engines)')}")
        self._engines = gr.HTML(elem_id="engines", padding=False)
        tab.select(lambda: self._listing(service.engines()), outputs=self._engines, **QUIETLY)
        poller.act([tab.select], self._examine_once, self._status.unanswered(say))
        poller.act([again.click], self._examine, self._status.unanswered(say))
        poller.watch(self._parts, {self._running, self._status.html, self._findings, self._engines})

    def _listing(self, engines: list[str]) -> str:
        lines = list(map(self._say.message, engines))
        return "<pre>{}</pre>".format(escape("\n".join(lines) or self._say("None has been built.")))

    def _examine_once(self, values: Values) -> None:
        run = self._runs.of(EVERYONE)
        success = run and run.last_success
        if not (success and success.result[-1] == self._service.latest.files):
            self._examine(values)

    def _examine(self, _: Values) -> None:
        self._runs.start(EVERYONE, self._service.examine)

    def _parts(self, _: Values) -> list[Part]:
        latest = self._service.latest
        running = self._say(
            "Model: {model} · Backend: {backend} · Precision: {precision}",
            model=latest.files.name,
            backend=latest.backend,
            precision=latest.precision,
        )
        parts = [Part("running", running, lambda: {self._running: paragraphs(running)})]
        run = self._runs.of(EVERYONE)
        if run:
            is_open = run.is_open
            line = self._runs.status(run)
            parts.append(Part("system", line, lambda: {self._status.html: line}, is_open))
        if run and (success := run.last_success):
            findings, engines, files = success.result
            is_current = files == latest.files
            parts.append(
                Part("findings", (success.id, is_current), lambda: self._results(findings, engines, is_current))
            )
        return parts

    def _results(self, findings: list[Diagnosis], engines: list[str], is_current: bool) -> Updates:
        table = (
            self._table(findings) if is_current else paragraphs(self._say("The model has changed since the checks."))
        )
        return {self._findings: table, self._engines: self._listing(engines)}

    def _table(self, findings: list[Diagnosis]) -> str:
        rows = ("".join(f"<td>{escape(self._say.message(cell))}</td>" for cell in finding) for finding in findings)
        return "<table>{}</table>".format("".join(f"<tr>{row}</tr>" for row in rows))
