"""A DiT on a backend: the one signature that the sampler calls."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydit.backends.base import Backend, Variant, backend_failures
from hydit.backends.checks import WeightCheck
from hydit.backends.findings import PASSED
from hydit.components.graphs import Graph, Replay, can_capture, capture, side_stream
from hydit.components.precision import wider_precision
from hydit.errors import EngineError
from hydit.host.devices import device_guard, synchronize
from hydit.host.private_torch import flatten_tensors
from hydit.messages import Message, as_message, warn
from hydit.request.settings import WHOLE
from hydit.request.sizes import MAX_IMAGES
from hydit.stages.stage import Conditioning, DiT, Runner, Step, StepShape

KEPT_SHAPES = 2  # With guidance and without. Each holds engines and activation memory.
MAX_BATCH = 2 * MAX_IMAGES  # The engines' limit.

RunnerWrapper = Callable[[Runner, Tensor, Tensor, Any], Runner]
"""It is given a step's runner, latents, timestep and conditioning."""


class _Arguments(NamedTuple):
    """Those of `DiT.step`."""

    latents: Tensor
    timestep: Tensor
    conditioning: Any
    deep: Tensor | None

    def select_samples(self, index: slice) -> "_Arguments":
        deep = None if self.deep is None else self.deep[index]
        return _Arguments(self.latents[index], self.timestep[index], self.conditioning.select_samples(index), deep)


class _GraphKey(NamedTuple):
    cached: bool
    """Whether the deep blocks are skipped."""
    inputs: tuple[tuple[int, ...], ...]
    """The shapes of its tensors, which tell the adapters in use and the length of a prefix."""

    @classmethod
    def of(cls, arguments: _Arguments) -> "_GraphKey":
        return cls(arguments.deep is not None, tuple(tensor.shape for tensor in flatten_tensors(arguments)[0]))


class _Shape(NamedTuple):
    latents: tuple[int, ...]
    step: StepShape
    """One of the DiT's `step_shapes` for them."""

    @property
    def size(self) -> object:
        """The shapes that differ only in the length of their text have the same."""
        return self.latents, self.step.reference, self.step.chunk


class _LoadedShape:
    """One variant's runner and graphs for one shape, and the variants that could take its place."""

    def __init__(self, dit: DiT, variant: Variant, others: Iterator[Variant], is_fallback: bool) -> None:
        self.dit = dit
        self.variant = variant
        self.others = others
        self.is_fallback = is_fallback
        self.identity: object = None
        """That of the weights that the variant was chosen for."""
        self.checked = False
        self.run: Runner = variant.load()
        self.graphs: dict[_GraphKey, Replay] = {}

    def record(self, arguments: _Arguments, expected: Step, pool: Any) -> None:
        """A graph takes the tensors of the arguments as one list. `expected` is their eager result."""
        tensors, rebuild = flatten_tensors(arguments)
        dit = self.dit
        run = self.run

        def step(*static: Tensor) -> Step:
            return dit.step(run, *rebuild(static))

        self.graphs[_GraphKey.of(arguments)] = capture(step, tensors, self.variant.title, pool, expected)


class Denoiser:
    def __init__(self, dit: DiT, backend: Backend, graphs: bool = True, check: WeightCheck | None = None) -> None:
        """Without `graphs` no activations stay between steps, and Python launches every kernel."""
        self.dit = dit
        self.backend = backend
        self.last_backend = backend
        """The one that ran the last step. In auto mode it may be a later choice."""
        self.has_int8_attention = False
        """Whether the last step had."""
        self.graphs = graphs
        self.pieces = WHOLE
        self.kept_runners = 0
        """If it is not 0, only so many stay loaded, and a prompt of another length loads its own. Graphs need all."""
        self.check = check
        self.wrap_runner: RunnerWrapper | None = None
        """It adds work of its own between the stages. Such steps have no graph, and the checks go without it."""
        self._shapes: dict[_Shape, _LoadedShape] = {}
        self._prepared: set[_Shape] = set()
        """Those whose one-time work is done."""

    def is_ready(self, latents: tuple[int, ...], conditioning: Conditioning, cached: bool) -> bool:
        """Return whether latents of this shape have no one-time work left."""
        if not self.backend.graphs:
            return True
        shapes = self._shapes_of(latents, self.dit.step_shape(latents, conditioning).reference)
        checked = [self._shapes[shape] for shape in shapes if shape in self._shapes and self._shapes[shape].checked]
        if any(not self._captures(one) or any(key.cached == cached for key in one.graphs) for one in checked):
            return True
        return bool(checked) and not self.dit.graph_conditionings(conditioning)

    def part_of(self, latents: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of as many of these latents as go through the DiT together."""
        return min(latents[0], self.pieces.batch or MAX_BATCH), *latents[1:]

    def step_shape(self, latents: tuple[int, ...], conditioning: Conditioning) -> StepShape:
        return self.dit.step_shape(self.part_of(latents), conditioning)._replace(chunk=self.pieces.chunk)

    def drop_graphs(self) -> None:
        synchronize(self.dit.device)  # One may still be running.
        for shape in self._shapes.values():
            shape.graphs.clear()

    def prefetch(self, latents: tuple[int, ...], reference: int = 0) -> None:
        """Start any slow work that `admit` will wait for."""
        for shape in self._shapes_of(latents, reference):
            if shape not in (self._prepared if self.kept_runners else self._shapes):
                self.backend.prefetch(self.dit, shape.step)

    def admit(self, latents: tuple[int, ...], reference: int = 0) -> None:
        """Load and check all that such latents and so many reference tokens need, in the place of the oldest shape."""
        if not self.backend.graphs:
            return
        wanted = self._shapes_of(latents, reference)
        if self.kept_runners:
            for shape in reversed(wanted):  # The shortest is the likeliest.
                if shape in self._shapes or shape not in self._prepared:
                    self._admit(shape)
            return
        used = list(dict.fromkeys(shape.size for shape in self._shapes))
        if wanted[0].size not in used:
            for shape in [shape for shape in self._shapes if shape.size not in used[1 - KEPT_SHAPES :]]:
                self._drop(shape)
        for shape in wanted:
            self._admit(shape)

    @torch.no_grad()
    def __call__(
        self, latents: Tensor, timestep: Tensor, conditioning: Conditioning, deep: Tensor | None = None
    ) -> Step:
        """See `DiT.step`. The first call with a shape does that shape's one-time work."""
        arguments = _Arguments(latents, timestep, conditioning, deep)
        size, *_ = self.part_of(latents.shape)
        if size == len(latents):
            return self._predict(arguments)
        starts = range(0, len(latents), size)
        parts = [self._predict(arguments.select_samples(slice(start, start + size))) for start in starts]
        return Step(*map(torch.cat, zip(*parts, strict=True)))

    def _predict(self, arguments: _Arguments) -> Step:
        latents = arguments.latents
        shape = self._shape_of(arguments)
        if not self.backend.graphs:
            return self._eager_step(self.backend.runner(self.dit, shape.step), arguments)

        # Buffers made in inference mode could not be refilled outside it.
        with device_guard(self.dit.device), torch.inference_mode(False), torch.no_grad():
            self.admit(latents.shape, shape.step.reference)
            self._admit(shape)
            while True:
                try:
                    return self._step(self._shapes[shape], arguments)
                except EngineError as error:
                    failure = as_message(error)  # The error itself would keep the failed variant's memory.
                others = self._shapes[shape].others
                self._drop(shape)
                with side_stream():
                    self._load(shape, others, failure)

    def _shape_of(self, arguments: _Arguments) -> _Shape:
        return _Shape(arguments.latents.shape, self.step_shape(arguments.latents.shape, arguments.conditioning))

    def _shapes_of(self, latents: tuple[int, ...], reference: int) -> list[_Shape]:
        part = self.part_of(latents)
        steps = self.dit.step_shapes(part[0], self.dit.token_count(part), reference)
        return [_Shape(part, step._replace(chunk=self.pieces.chunk)) for step in steps]

    def _admit(self, shape: _Shape) -> None:
        kept = self._shapes.get(shape)
        if kept and self.check and kept.identity != self.check.identity():  # A LoRA has changed the weights.
            kept.identity = self.check.identity()
            kept.checked = False
            if kept.is_fallback:  # The faster variants get their chance on these weights.
                del kept
                self._drop(shape)
        if shape in self._shapes:
            self._shapes[shape] = self._shapes.pop(shape)
            return
        while 0 < self.kept_runners <= len(self._shapes):
            self._drop(next(iter(self._shapes)))
        with device_guard(self.dit.device), side_stream(), backend_failures(self.backend.name):
            self._load(shape, self.backend.variants(self.dit, shape.step))
        self._prepared.add(shape)

    def _captures(self, shape: _LoadedShape) -> bool:
        return self.graphs and not self.wrap_runner and shape.variant.backend.graphs and can_capture()

    def _step(self, shape: _LoadedShape, arguments: _Arguments) -> Step:
        latents, _, conditioning, _ = arguments
        self.last_backend = shape.variant.backend
        self.has_int8_attention = shape.variant.has_int8_attention
        with backend_failures(self.last_backend.name):
            if self.check and not shape.checked:
                with side_stream():
                    verdict = self.check.run(self.dit, shape.variant, shape.run, latents.shape, conditioning)
                self._require_passed(shape.variant, verdict)
                shape.checked = True
            if self._captures(shape):
                key = _GraphKey.of(arguments)
                if key not in shape.graphs:
                    self._record(arguments)
                if key in shape.graphs:
                    return Step(*shape.graphs[key](*flatten_tensors(arguments)[0]))
            with side_stream():
                return self._eager_step(shape.run, arguments)

    def _eager_step(self, run: Runner, arguments: _Arguments) -> Step:
        latents, timestep, conditioning, _ = arguments
        wrapped = self.wrap_runner(run, latents, timestep, conditioning) if self.wrap_runner else run
        return self.dit.step(wrapped, *arguments)

    def _record(self, arguments: _Arguments) -> None:
        """Record this kind of step at each length of text, so that no later prompt waits. They share their memory.

        All run eagerly before any is captured, since a graph's memory serves nothing else.
        """
        calls = [arguments._replace(conditioning=one) for one in self.dit.graph_conditionings(arguments.conditioning)]
        shapes = [self._shapes[self._shape_of(call)] for call in calls]
        with side_stream():
            steps = [
                (shape, call, self.dit.step(shape.run, *call))
                for shape, call in zip(shapes, calls, strict=True)
                if self._captures(shape) and _GraphKey.of(call) not in shape.graphs
            ]
        for shape, call, expected in steps:
            graphs = (graph for one in shapes for graph in one.graphs.values() if isinstance(graph, Graph))
            shape.record(call, expected, pool=next((graph.pool for graph in graphs), None))

    def _load(self, shape: _Shape, variants: Iterator[Variant], failure: str | None = None) -> None:
        """Keep the first variant that loads and is not known to be wrong. `failure` is why the last one went."""
        for variant in variants:
            if failure:
                warn("Using {variant} instead, because {failure}", variant=variant.title, failure=failure)
            tokens = self.dit.token_count(shape.latents)
            verdict = self.check.known_verdict(self.dit, variant, tokens) if self.check else PASSED
            try:
                self._require_passed(variant, verdict or PASSED)
                with backend_failures(variant.backend.name):
                    loaded = _LoadedShape(self.dit, variant, variants, is_fallback=failure is not None)
                    self.dit.warm_up(loaded.run, shape.step)
                loaded.identity = self.check and self.check.identity()
                loaded.checked = verdict == PASSED
                self._shapes[shape] = loaded
                return
            except EngineError as error:
                failure = as_message(error)
        raise EngineError(failure)

    def _require_passed(self, variant: Variant, verdict: str) -> None:
        if verdict != PASSED:
            is_bf16 = self.dit.dtype == torch.bfloat16
            remedy = "another --precision" if is_bf16 else wider_precision(self.dit.device)
            fault = Message("{variant} is wrong on these weights: {verdict}", variant=variant.title, verdict=verdict)
            raise EngineError(
                "{fault}. Another --infer-mode, or {remedy}, may suit them better", fault=fault, remedy=remedy
            )

    def _drop(self, shape: _Shape) -> None:
        synchronize(self.dit.device)  # Its last step may still be running.
        self._shapes.pop(shape, None)
