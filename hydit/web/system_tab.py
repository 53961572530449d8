"""The System tab: what `hydit doctor` and `hydit engines` report."""

from collections.abc import AsyncIterator
from html import escape

import gradio as gr

from hydit.server.service import GenerationService
from hydit.tools.doctor import Finding
from hydit.web.status import QUIETLY, Status, Updates
from hydit.web.strings import Translator


class SystemTab:
    def __init__(self, service: GenerationService, say: Translator, tab: gr.Tab) -> None:
        self._service = service
        self._say = say
        gr.Markdown(f"### {say('doctor')}")
        start = gr.Button(say("examine"), variant="primary", elem_id="examine")
        self._status = Status(service.queue, say, "system-status")
        self._findings = gr.HTML(elem_id="findings", padding=False)
        gr.Markdown(f"### {say('engines')}")
        engines = gr.HTML(elem_id="engines", padding=False)
        tab.select(self._engines, outputs=engines, **QUIETLY)
        start.click(self._examine, outputs={self._status.html, self._findings}, **QUIETLY)

    def _engines(self) -> str:
        return "<pre>{}</pre>".format(escape("\n".join(self._service.engines()) or self._say("no_engines")))

    async def _examine(self, visitor: gr.Request) -> AsyncIterator[Updates]:
        async for updates in self._status.follow(visitor, self._service.examine, self._show):
            yield updates

    def _show(self, findings: list[Finding]) -> Updates:
        rows = ("".join(f"<td>{escape(cell)}</td>" for cell in finding) for finding in findings)
        return {self._findings: "<table>{}</table>".format("".join(f"<tr>{row}</tr>" for row in rows))}
