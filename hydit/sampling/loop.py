"""The denoising loop, with its guidance, its tiles and its progress. It does not know which family or backend it calls.

As in MultiDiffusion (Bar-Tal et al., arXiv 2302.08113), the tiles' predictions are blended at every step, so neighbours
cannot drift apart. All tiles have one shape, and so one set of engines.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.backends.denoiser import Denoiser
from hydit.components.precision import wider_precision
from hydit.components.vae import VaeDecoder
from hydit.errors import NonFiniteError
from hydit.host.devices import synchronize
from hydit.sampling.flow import FlowSampler
from hydit.sampling.noise import RunNoise
from hydit.sampling.schedule import Sampler
from hydit.sampling.step_kinds import Forecaster, StepKind
from hydit.stages.stage import Conditioning

WARM_UP_TIMESTEP = 500.0

Progress = Callable[[int, int], None]
"""Called with the steps done and their total. An exception raised in it stops the run."""


class StepMonitor:
    def __init__(self, timesteps: Tensor, device: torch.device, progress: Progress | None) -> None:
        self._timesteps = timesteps
        self._device = device
        self._progress = progress
        self._finite = torch.empty(len(timesteps), dtype=torch.bool, pin_memory=device.type == "cuda")
        self._pending: deque[tuple[int, torch.cuda.Event | None]] = deque()

    def submit(self, index: int, latents: Tensor) -> None:
        self._finite[index].copy_(latents.isfinite().all(), non_blocking=True)
        event = torch.cuda.current_stream(self._device).record_event() if latents.is_cuda else None
        self._pending.append((index, event))
        while self._pending and self._oldest_has_run():
            self._report()

    def finish(self) -> None:
        while self._pending:
            self._report()

    def _oldest_has_run(self) -> bool:
        _, event = self._pending[0]
        return event is None or event.query()

    def _report(self) -> None:
        index, event = self._pending.popleft()
        if event is not None and not event.query():
            event.synchronize()
        if not self._finite[index]:
            raise NonFiniteError(
                "step {index} of {count} (timestep {timesteps:.0f}) gave a NaN or an infinity, so no picture was "
                "written. If fp16 overflowed, {precision} will help; otherwise check the weights and the LoRAs' "
                "strength",
                index=index + 1,
                count=len(self._timesteps),
                timesteps=float(self._timesteps[index]),
                precision=wider_precision(self._device),
            )
        if self._progress:
            self._progress(index + 1, len(self._timesteps))


Preview = Callable[[Image.Image], None]
"""Shown a rough picture every few steps. An exception raised in it stops the run."""

SIDE = 32  # Latents. A sixteenth of the work of decoding 1024x1024.
SHARE = 0.05  # Of the run's time.


class LatentPreviewer:
    """This waits for each step, so that the GPU is never more than one step ahead of a request to stop."""

    def __init__(self, vae: VaeDecoder, show: Preview) -> None:
        self._vae = vae
        self._show = show
        self._due = 0.0

    def __call__(self, latents: Tensor) -> None:
        synchronize(latents.device)
        start = time.perf_counter()
        if start < self._due:
            return
        scale = min(1, SIDE / max(latents.shape[2:]))
        small = F.interpolate(latents[:1], [round(side * scale) for side in latents.shape[2:]], mode="nearest-exact")
        rgb, _ = self._vae(self._vae.unscale(small))
        image = Image.fromarray(rgb.contiguous().cpu().numpy())
        took = time.perf_counter() - start
        self._due = start + min(took / SHARE, 5)  # The first may have loaded kernels.
        self._show(image)


class GuidedDenoiser:
    """The guided prediction for one request. `conditioning` has any negative samples, and then the prompt's."""

    def __init__(
        self,
        denoiser: Denoiser,
        conditioning: Conditioning,
        scale: float,
        shape: tuple[int, ...],
        schedule: Sequence[float] = (),
    ) -> None:
        """`schedule` has the timesteps of the run."""
        self.schedule = schedule
        self.denoiser = denoiser
        self.conditioning = conditioning
        self.scale = scale
        self.shape = shape
        self.device = denoiser.dit.device
        self._deep: Tensor | None = None

    def batch(self, kind: StepKind) -> int:
        return self.shape[0] * kind.branches

    def prepare(self, every_step: Sequence[StepKind]) -> None:
        """Do the one-time work for these steps now, so that it is not counted as sampling."""
        kinds = dict.fromkeys(kind for kind in every_step if not kind.skipped)
        self._conditioning_at(self.schedule[0] if self.schedule else WARM_UP_TIMESTEP, batch=1)
        if all(self._is_ready(kind) for kind in kinds):
            return
        noise = torch.randn(self.shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        for kind in kinds:
            if kind.cached:
                self(noise, WARM_UP_TIMESTEP, kind._replace(cached=False))
            self(noise, WARM_UP_TIMESTEP, kind)

    def __call__(self, latents: Tensor, timestep: float, kind: StepKind) -> Tensor:
        samples = slice(-self.batch(kind), None)
        batch = torch.cat([latents, latents]) if kind.guided else latents
        timesteps = torch.full((len(batch),), timestep, dtype=torch.float32, device=self.device)
        deep = self._deep[samples] if kind.cached and self._deep is not None else None
        step = self.denoiser(batch, timesteps, self._conditioning_at(timestep, len(batch)), deep)
        self._deep = step.deep
        prediction = step.output[:, : latents.shape[1]].float()
        if not kind.guided:
            return prediction
        negative, positive = prediction.chunk(2)
        return self.denoiser.dit.guide(negative, positive, self.scale)

    def _conditioning_at(self, timestep: float, batch: int) -> Conditioning:
        """Return that of the last `batch` samples."""
        conditioning = self.conditioning.select_samples(slice(-batch, None))
        return self.denoiser.dit.at_timestep(conditioning, torch.full((batch,), timestep), self.schedule)

    def _is_ready(self, kind: StepKind) -> bool:
        return self.denoiser.is_ready((self.batch(kind), *self.shape[1:]), self.conditioning, kind.cached)


class InitImage(NamedTuple):
    """A picture to start from."""

    latents: Tensor
    keep: Tensor | None
    """True at each latent with no masked pixel."""
    outline: float = 0.0
    """The share of each axis's frequencies, from the lowest, that stays as in `latents`."""

    def restore(self, latents: Tensor, noised: Tensor) -> Tensor:
        """Put back what must stay, from `noised`, which is this picture at the noise level of `latents`."""
        if self.keep is not None:
            return torch.where(self.keep, noised, latents)
        height, width = latents.shape[2:]
        rows = torch.fft.fftfreq(height, device=latents.device).abs()[:, None]
        columns = torch.fft.rfftfreq(width, device=latents.device)
        is_low = torch.maximum(rows, columns) <= self.outline / 2
        return latents + torch.fft.irfft2(is_low * torch.fft.rfft2(noised - latents), (height, width))


def denoise(
    guided: Callable[[Tensor, float, StepKind], Tensor],
    sampler: Sampler | FlowSampler,
    kinds: Sequence[StepKind],
    noise: RunNoise,
    progress: Progress | None = None,
    init: InitImage | None = None,
    preview: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Return the final latents, which stay in float32 throughout. `preview` is shown each step's guess at them."""
    if init is None or sampler.is_whole:
        latents = sampler.start(noise.initial)
    else:
        latents = sampler.noised(init.latents, noise.initial, 0)
    forecaster = Forecaster(extrapolate=not sampler.stochastic)
    monitor = StepMonitor(sampler.timesteps, latents.device, progress)
    for index, (timestep, kind) in enumerate(zip(sampler.timesteps, kinds, strict=True)):
        if kind.skipped:
            prediction = sampler.prediction_for(forecaster.forecast(index), latents, index)
        else:
            prediction = guided(sampler.model_input(latents, timestep), float(timestep), kind)
        latents, clean = sampler.step(prediction, timestep, latents, noise)
        if not kind.skipped:
            forecaster.observe(index, clean)
        if init and (init.keep is not None or init.outline):
            latents = init.restore(latents, sampler.noised(init.latents, noise.initial, index + 1))
        monitor.submit(index, latents)
        if preview:
            preview(clean)
    monitor.finish()
    return latents


OVERLAP = 1 / 4  # Of a tile's side, at least.


def tile_starts(length: int, tile: int) -> list[int]:
    """Return where tiles begin, evenly spread, so that they cover `length`."""
    gaps = math.ceil((length - tile) / (tile * (1 - OVERLAP)))
    return [round(index * (length - tile) / max(gaps, 1)) for index in range(gaps + 1)]


def _window(side: int, device: torch.device) -> Tensor:
    """A tile counts least at its edges, where it sees least."""
    from_edge = torch.minimum(torch.arange(side) + 0.5, side - 0.5 - torch.arange(side))
    return (from_edge / (OVERLAP * side)).clamp(max=1).to(device)


class TiledDenoiser:
    """It is called as a `GuidedDenoiser` is, with latents of any size from that one's upward. No step may be cached."""

    def __init__(self, guided: GuidedDenoiser) -> None:
        self._guided = guided
        height, width = guided.shape[2:]
        self._window = _window(height, guided.device)[:, None] * _window(width, guided.device)

    def __call__(self, latents: Tensor, timestep: float, kind: StepKind) -> Tensor:
        height, width = self._window.shape
        blended = torch.zeros_like(latents)
        total = latents.new_zeros(latents.shape[2:])
        corners = itertools.product(tile_starts(latents.shape[2], height), tile_starts(latents.shape[3], width))
        for top, left in corners:
            tile = (..., slice(top, top + height), slice(left, left + width))
            blended[tile] += self._window * self._guided(latents[tile].contiguous(), timestep, kind)
            total[tile] += self._window
        return blended / total
