"""All that a job's steps are conditioned on. Rows are the negative branch's images, if any, and then the prompt's."""

from typing import TYPE_CHECKING

import torch
from PIL import Image

from hydit.model.architecture import LATENT_CHANNELS
from hydit.model.conditioning import condition, embed_hint, picture_context
from hydit.model.dit import Conditioning, DiT, Steering
from hydit.photos import hint
from hydit.request import Job
from hydit.sampling.noise import seeded_noise
from hydit.vae import SCALE

if TYPE_CHECKING:
    from hydit.pipeline import Pipeline


def latent_shape(job: Job) -> tuple[int, ...]:
    return job.images, LATENT_CHANNELS, job.size[0] // SCALE, job.size[1] // SCALE


def make_conditioning(pipeline: "Pipeline", dit: DiT, job: Job) -> Conditioning:
    prompts = (job.negative, job.prompt) if job.guided else (job.prompt,)
    text = pipeline.encoders(*prompts)
    # Upstream trained on width before height here.
    sizes = torch.tensor([[*job.size_cond, *job.size[::-1], 0, 0]] * len(prompts), device=dit.device)
    rows = torch.arange(len(prompts)).repeat_interleave(job.images).to(dit.device) if job.images > 1 else slice(None)

    conditioning = condition(dit, text, sizes)
    if job.reference and dit.ip_adapter:
        assert isinstance(job.reference.image, Image.Image)
        embedding = pipeline.adapters.reference(job.reference.image)
        embeddings = torch.stack([torch.zeros_like(embedding), embedding][-len(prompts) :])
        conditioning = conditioning._replace(picture=picture_context(dit.ip_adapter, embeddings, job.reference.scale))
    conditioning = conditioning.rows(rows)
    if job.control and dit.controlnet:
        noise = seeded_noise([single.seed for single in job.singles()], latent_shape(job)[1:], dit.device)
        next(noise)  # The first draw is the initial latents.
        latents = pipeline.autoencoder.encode(hint(job.control, job.size, job.fit), next(noise))
        embedded = embed_hint(dit.controlnet, latents).repeat(len(prompts), 1, 1)
        weights = torch.tensor(job.control.weights).to(embedded).expand(dit.arch.skips)
        steering = Steering(condition(dit.controlnet, text, sizes).rows(rows), embedded, weights)
        conditioning = conditioning._replace(steering=steering)
    return conditioning
