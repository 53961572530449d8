"""A DiT on a backend: the one signature that the sampler calls."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hydit.backends.base import Backend
from hydit.backends.graphs import Graph, side_stream
from hydit.model.architecture import PATCH
from hydit.model.dit import Conditioning, DiT, Step
from hydit.model.stages import Runner

KEPT_SHAPES = 2  # With guidance and without. Each holds activation memory.


def _flat_step(dit: DiT, run: Runner, cached: bool, latents: Tensor, timestep: Tensor, *rest: Tensor) -> Step:
    extra, text_k, text_v, cos, sin, *residuals = rest
    deep = residuals.pop() if cached else None
    return dit.step(run, latents, timestep, Conditioning(extra, text_k, text_v), (cos, sin), residuals, deep)


class _Shape:
    """The runner and the graphs for one shape of latents."""

    def __init__(self, dit: DiT, run: Runner) -> None:
        self.dit, self.run = dit, run
        self.graphs: dict[tuple[bool, int], Graph] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, cached: bool, *inputs: Tensor) -> Step:
        if (kind := (cached, len(inputs))) not in self.graphs:
            self.graphs[kind] = Graph(partial(_flat_step, self.dit, self.run, cached), inputs, self.pool)
        return Step(*self.graphs[kind](*inputs))


class Denoiser:
    def __init__(self, dit: DiT, backend: Backend) -> None:
        self.dit, self.backend = dit, backend
        self._shapes: dict[tuple[int, ...], _Shape] = {}

    def is_ready(self, shape: tuple[int, ...], cached: bool) -> bool:
        if not self.backend.graphs:
            return True
        return shape in self._shapes and any(kind[0] == cached for kind in self._shapes[shape].graphs)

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
        batch, _, height, width = latents.shape
        tokens = height * width // PATCH**2
        if not self.backend.graphs:
            run = self.backend.runner(self.dit, batch, tokens)
            return self.dit.step(run, latents, timestep, conditioning, rotary, residuals, deep)

        # Buffers made in inference mode could not be refilled outside it.
        with torch.cuda.device(self.dit.device), torch.inference_mode(False), torch.no_grad():
            shape = self._shapes.pop(latents.shape, None)
            if shape is None:
                if len(self._shapes) == KEPT_SHAPES:
                    torch.cuda.synchronize()  # The evicted shape's last step may still be running.
                    del self._shapes[next(iter(self._shapes))]
                with side_stream():
                    shape = _Shape(self.dit, self.backend.runner(self.dit, batch, tokens))
            self._shapes[latents.shape] = shape
            cache = () if deep is None else (deep,)
            return shape(bool(cache), latents, timestep, *conditioning, *rotary, *residuals, *cache)
