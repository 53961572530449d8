"""From the streams of a DiT's step to the optimisation profile of each engine that the step calls."""

from collections.abc import Iterable
from typing import NamedTuple

from hydit.backends.tensorrt.build import Wanted
from hydit.backends.tensorrt.profiles import Profiles, Ranges, Shape
from hydit.backends.tensorrt.signature import EngineCall
from hydit.stages.stage import DiT, StepShape


class StepProfile(NamedTuple):
    """A step runs on `ranges`. A stream whose length lies outside them gets a fixed profile of its own."""

    shape: StepShape
    ranges: Ranges

    @classmethod
    def fixed(cls, shape: StepShape) -> "StepProfile":
        return cls(shape, Ranges.exactly((shape.batch, shape.seq_len)))

    def bindings(self, calls: Iterable[EngineCall]) -> list[tuple[Wanted, Shape]]:
        """Return each engine that these calls need, with the shape that it runs at. An empty stream needs none."""
        found = []
        for signature, stream in calls:
            shape = (self.shape.batch, self.shape.sizes[stream])
            if all(shape):
                found.append(((signature, self.ranges if self.ranges.covers(shape) else Ranges.exactly(shape)), shape))
        return found

    def engines(self, calls: Iterable[EngineCall]) -> list[Wanted]:
        return [engine for engine, _ in self.bindings(calls)]


class DiTProfiles:
    """The user's `Profiles` count an image's tokens. These add the padding and the text stream of one DiT."""

    def __init__(self, settled: Profiles, dit: DiT) -> None:
        images = Ranges.dynamic(settled)
        least = dit.step_shapes(*images.least)[0]
        best = dit.step_shapes(*images.best)[0]
        greatest = dit.step_shapes(*images.greatest)[-1]
        self.dynamic = StepProfile(best, Ranges(*((shape.batch, shape.seq_len) for shape in (least, best, greatest))))
        shapes = dict.fromkeys(shape for use in settled.fixed for shape in dit.step_shapes(*use.shape))
        self.fixed = list(map(StepProfile.fixed, shapes))

    def covers(self, shape: StepShape) -> bool:
        return self.dynamic.ranges.covers((shape.batch, shape.image + shape.text))
