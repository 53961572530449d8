"""What does the work, and the simplest such thing: a pipeline in this process."""

from typing import Protocol

from hydit.pipeline import Pipeline
from hydit.tools.workers.monitor import RunMonitor, Value, Work
from hydit.tools.workers.offer import Offer


class Workers(Protocol):
    count: int

    @property
    def offer(self) -> Offer: ...

    @property
    def is_ready(self) -> bool:
        """Whether any has loaded its model and warmed up."""

    def run(self, work: Work[Value], monitor: RunMonitor) -> Value:
        """On a free pipeline. As many threads may call it as there are workers."""


class LocalWorker:
    count = 1

    def __init__(self, pipeline: Pipeline, warm_up: Work[None] | None = None) -> None:
        """`warm_up` runs before the first work."""
        self.pipeline = pipeline
        self.offer = Offer.of(pipeline)
        self._warm_up = warm_up

    @property
    def is_ready(self) -> bool:
        return self._warm_up is None

    def run(self, work: Work[Value], monitor: RunMonitor) -> Value:
        if self._warm_up:
            monitor.perform(self._warm_up, self.pipeline)
            self._warm_up = None
        return monitor.perform(work, self.pipeline)
