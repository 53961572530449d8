"""A DiT on a backend: the one signature that the sampler calls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hydit.backends.graphs import Graph, side_stream
from hydit.backends.protocol import Backend
from hydit.model.architecture import PATCH
from hydit.model.dit import Conditioning, DiT
from hydit.model.stages import Runner

KEPT_SHAPES = 2  # Each holds its own activation memory.


class _Shape:
    """The runner and the graphs for one shape of latents."""

    def __init__(self, dit: DiT, run: Runner) -> None:
        self.dit, self.run = dit, run
        self.graphs: dict[int, Graph] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def _step(self, latents: Tensor, timestep: Tensor, *rest: Tensor) -> tuple[Tensor]:
        extra, text_k, text_v, cos, sin, *residuals = rest
        return (self.dit.step(self.run, latents, timestep, Conditioning(extra, text_k, text_v), (cos, sin), residuals),)

    def __call__(self, *inputs: Tensor) -> Tensor:
        if len(inputs) not in self.graphs:
            self.graphs[len(inputs)] = Graph(self._step, inputs, self.pool)
        return self.graphs[len(inputs)](*inputs)[0]


class Denoiser:
    def __init__(self, dit: DiT, backend: Backend) -> None:
        self.dit, self.backend = dit, backend
        self._shapes: dict[torch.Size, _Shape] = {}

    def is_ready(self, shape: tuple[int, ...]) -> bool:
        return not self.backend.graphs or shape in self._shapes

    @torch.no_grad()
    def __call__(
        self,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        rotary: tuple[Tensor, Tensor],
        residuals: Sequence[Tensor] = (),
    ) -> Tensor:
        """See `DiT.step`. The first call with a shape does that shape's one-time work."""
        batch, _, height, width = latents.shape
        tokens = height * width // PATCH**2
        if not self.backend.graphs:
            run = self.backend.runner(self.dit, batch, tokens)
            return self.dit.step(run, latents, timestep, conditioning, rotary, residuals)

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
            return shape(latents, timestep, *conditioning, *rotary, *residuals)
