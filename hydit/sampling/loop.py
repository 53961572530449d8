"""The denoising loop. It does not know which backend it calls."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from hydit.backends.denoiser import Denoiser
from hydit.model.architecture import LATENT_CHANNELS, PATCH
from hydit.model.dit import Conditioning
from hydit.model.rotary import rotary_tables
from hydit.sampling.canvas import Canvas
from hydit.sampling.plan import StepKind
from hydit.sampling.schedule import Sampler
from hydit.sampling.watch import Progress, Watch


class Guide:
    """The guided prediction for one request. `conditioning` has the negative rows, if any, and then the prompt's."""

    def __init__(self, denoiser: Denoiser, conditioning: Conditioning, scale: float, shape: tuple[int, ...]) -> None:
        self.denoiser, self.conditioning, self.scale, self.shape = denoiser, conditioning, scale, shape
        self.device = denoiser.dit.device
        cos, sin = rotary_tables(shape[2] // PATCH, shape[3] // PATCH, denoiser.dit.arch.head_size)
        self.rotary = cos.to(self.device), sin.to(self.device)
        self._deep: Tensor | None = None

    def batch(self, kind: StepKind) -> int:
        return self.shape[0] * kind.branches

    def prepare(self, plan: Sequence[StepKind]) -> None:
        """Do the one-time work for these steps now, so that it is not counted as sampling."""
        kinds = dict.fromkeys(plan)
        if not all(self.denoiser.is_ready((self.batch(kind), *self.shape[1:]), kind.cached) for kind in kinds):
            for kind in kinds:
                if kind.cached:
                    self(torch.zeros(self.shape, device=self.device), 0.0, kind._replace(cached=False))
                self(torch.zeros(self.shape, device=self.device), 0.0, kind)

    def __call__(self, latents: Tensor, timestep: float, kind: StepKind) -> Tensor:
        rows = slice(-self.batch(kind), None)
        batch = torch.cat([latents, latents]) if kind.guided else latents
        timesteps = torch.full((len(batch),), timestep, dtype=torch.float32, device=self.device)
        deep = self._deep[rows] if kind.cached and self._deep is not None else None
        output, self._deep = self.denoiser(batch, timesteps, self.conditioning.rows(rows), self.rotary, deep=deep)
        prediction = output[:, :LATENT_CHANNELS].float()
        if not kind.guided:
            return prediction
        negative, positive = prediction.chunk(2)
        return negative + self.scale * (positive - negative)


def denoise(
    guide: Guide,
    sampler: Sampler,
    plan: Sequence[StepKind],
    noise: Iterator[Tensor],
    progress: Progress | None = None,
    canvas: Canvas | None = None,
    peek: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """The final latents, which stay in float32 throughout. `peek` is shown each step's guess at them."""
    first = next(noise)
    if guide.conditioning.steering:
        next(noise)  # The second draw samples the hint's latents, as upstream's does.
    latents = sampler.start(first) if canvas is None or sampler.is_whole else sampler.noised(canvas.latents, first, 0)
    watch = Watch(sampler.timesteps, latents.device, progress)
    for index, (timestep, kind) in enumerate(zip(sampler.timesteps, plan, strict=True)):
        prediction = guide(sampler.model_input(latents, timestep), float(timestep), kind)
        latents, clean = sampler.step(prediction, timestep, latents, next(noise) if sampler.stochastic else None)
        if canvas and canvas.keep is not None:
            latents = torch.where(canvas.keep, sampler.noised(canvas.latents, first, index + 1), latents)
        watch.submit(index, latents)
        if peek:
            peek(clean)
    watch.finish()
    return latents
