"""The denoising loop. It does not know which backend it calls."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hydit.backends.denoiser import Denoiser
from hydit.model.architecture import LATENT_CHANNELS, PATCH
from hydit.model.dit import Conditioning
from hydit.model.rotary import rotary_tables
from hydit.sampling.schedule import Sampler
from hydit.sampling.watch import Progress, Watch


class Guide:
    """The guided prediction for one request. With guidance, `conditioning` has the negative rows first."""

    def __init__(self, denoiser: Denoiser, conditioning: Conditioning, scale: float, shape: tuple[int, ...]) -> None:
        self.denoiser, self.conditioning, self.scale, self.shape = denoiser, conditioning, scale, shape
        self.device = denoiser.dit.device
        cos, sin = rotary_tables(shape[2] // PATCH, shape[3] // PATCH, denoiser.dit.arch.head_size)
        self.rotary = cos.to(self.device), sin.to(self.device)

    def prepare(self) -> None:
        """Do this shape's one-time work now, so that it is not counted as sampling."""
        if not self.denoiser.is_ready((len(self.conditioning.extra), *self.shape[1:])):
            self(torch.zeros(self.shape, device=self.device), 0.0)

    def __call__(self, latents: Tensor, timestep: float) -> Tensor:
        batch = torch.cat([latents, latents]) if self.scale > 1 else latents
        timesteps = torch.full((len(batch),), timestep, dtype=torch.float32, device=self.device)
        prediction = self.denoiser(batch, timesteps, self.conditioning, self.rotary)[:, :LATENT_CHANNELS].float()
        if self.scale <= 1:
            return prediction
        negative, positive = prediction.chunk(2)
        return negative + self.scale * (positive - negative)


def denoise(guide: Guide, sampler: Sampler, noise: Iterator[Tensor], progress: Progress | None = None) -> Tensor:
    """The final latents. They stay in float32 throughout."""
    latents = sampler.start(next(noise))
    watch = Watch(sampler.timesteps, latents.device, progress)
    for index, timestep in enumerate(sampler.timesteps):
        prediction = guide(sampler.model_input(latents, timestep), float(timestep))
        latents = sampler.step(prediction, timestep, latents, next(noise) if sampler.stochastic else None)
        watch.submit(index, latents)
    watch.finish()
    return latents
