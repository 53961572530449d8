"""A picture to start from, and the part of it that must stay."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.autoencoder import Autoencoder
from hydit.photos import fitted
from hydit.request import Job
from hydit.vae import SCALE


class Canvas(NamedTuple):
    latents: Tensor
    keep: Tensor | None
    """True at each latent with no masked pixel."""


def _pictures(job: Job, size: tuple[int, int]) -> tuple[Image.Image, Image.Image | None]:
    """Padding counts as masked, so that it is painted in."""
    assert job.image is not None
    return fitted(job.image, size, job.fit), job.mask and fitted(job.mask, size, job.fit, padding="white")


def make_canvas(job: Job, autoencoder: Autoencoder) -> Canvas | None:
    if job.image is None:
        return None
    image, mask = _pictures(job, job.size)
    latents = autoencoder.encode(image)
    if mask is None:
        return Canvas(latents, None)
    masked = F.max_pool2d(torch.from_numpy(np.array(mask)).float()[None], SCALE)
    return Canvas(latents, (masked == 0).to(latents.device))


def paste_back(job: Job, made: Image.Image) -> Image.Image:
    """The VAE alters every pixel a little, so the unmasked ones are taken from the user's picture."""
    if job.image is None or job.mask is None:
        return made
    image, mask = _pictures(job, job.size) if job.size_asked else (job.image, job.mask)
    assert mask is not None
    return Image.composite(made.resize(image.size, Image.Resampling.LANCZOS), image, mask)
