"""A DiT on a backend: the one signature that the sampler calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from hydit.backends.base import Backend
from hydit.backends.graphs import Graph, side_stream
from hydit.model.architecture import PATCH
from hydit.model.dit import Conditioning, DiT, Step
from hydit.model.stages import Runner

KEPT_SHAPES = 2  # With guidance and without. Each holds activation memory.


class _Shape:
    """The runner and the graphs for one shape of latents."""

    def __init__(self, dit: DiT, run: Runner) -> None:
        self.dit, self.run = dit, run
        self.graphs: dict[tuple[bool, int], Graph] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, *arguments: Any) -> Step:
        """The arguments of `DiT.step`, from `latents` to `deep`. A graph takes their tensors as one list."""
        leaves, structure = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if leaf is not None]

        def step(*static: Tensor) -> Step:
            given = iter(static)
            nested = tree_unflatten([None if leaf is None else next(given) for leaf in leaves], structure)
            return self.dit.step(self.run, *nested)

        if (kind := (arguments[-1] is not None, len(tensors))) not in self.graphs:
            self.graphs[kind] = Graph(step, tensors, self.pool)
        return Step(*self.graphs[kind](*tensors))


class Denoiser:
    def __init__(self, dit: DiT, backend: Backend, graphs: bool = True) -> None:
        """Without `graphs` no activations stay between steps, and Python launches every kernel."""
        self.dit, self.backend, self._graphs = dit, backend, graphs
        self._shapes: dict[tuple[int, ...], _Shape] = {}

    def is_ready(self, shape: tuple[int, ...], cached: bool) -> bool:
        if not (self.backend.graphs and self._graphs):
            return True
        return shape in self._shapes and any(kind[0] == cached for kind in self._shapes[shape].graphs)

    def admit(self, shape: tuple[int, ...]) -> None:
        """Load and check what latents of this shape need, in the place of the shape that was used longest ago."""
        if not self.backend.graphs:
            return
        if (kept := self._shapes.pop(shape, None)) is None:
            with torch.cuda.device(self.dit.device), side_stream():
                if len(self._shapes) == KEPT_SHAPES:
                    torch.cuda.synchronize()  # The evicted shape's last step may still be running.
                    del self._shapes[next(iter(self._shapes))]
                kept = _Shape(self.dit, self.backend.runner(self.dit, shape[0], shape[2] * shape[3] // PATCH**2))
        self._shapes[shape] = kept

    @torch.no_grad()
    def __call__(
        self,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        rotary: tuple[Tensor, Tensor],
        residuals: Sequence[Tensor] = (),
        deep: Tensor | None = None,
    ) -> Step:
        """See `DiT.step`. The first call with a shape does that shape's one-time work."""
        if not self.backend.graphs:
            run = self.backend.runner(self.dit, len(latents), latents[0, 0].numel() // PATCH**2)
            return self.dit.step(run, latents, timestep, conditioning, rotary, residuals, deep)

        # Buffers made in inference mode could not be refilled outside it.
        with torch.cuda.device(self.dit.device), torch.inference_mode(False), torch.no_grad():
            self.admit(latents.shape)
            shape = self._shapes[latents.shape]
            if self._graphs:
                return shape(latents, timestep, conditioning, rotary, tuple(residuals), deep)
            with side_stream():
                return self.dit.step(shape.run, latents, timestep, conditioning, rotary, residuals, deep)
