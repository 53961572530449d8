"""Training the demo's DiT, through the same stages that run it."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from demo.captions import training_scenes
from demo.optimise import Trainer
from demo.parts import CAPTIONS_PER_SCENE, MODEL_SIZES
from demo.scenes import Painter
from hydit.components.vae import SCALE
from hydit.families.hunyuandit.architecture import LATENT_CHANNELS, PATCH
from hydit.families.hunyuandit.conditioning import TextEmbeddings, condition
from hydit.families.hunyuandit.dit import HunyuanDiT, rope_tables
from hydit.families.hunyuandit.random_model import random_dit
from hydit.families.hunyuandit.stages import BLOCK
from hydit.request.settings import Schedule
from hydit.request.sizes import Size
from hydit.sampling.schedule import Sampler
from hydit.stages.layers import Weights
from hydit.stages.stage import Outputs, Stage

BETA_END = 0.018
SHARES = {(256, 256): 5, (256, 384): 1, (384, 256): 1, (384, 384): 1}
"""The trained sizes, and the share of steps that each gets."""
CAPTION_DROPOUT = 0.1
LATENT_SPREAD = 0.7  # Below 1, so that the layout of a scene is still open at the first sampling steps.


def initial_dit(device: torch.device) -> HunyuanDiT:
    """Each residual branch, and the output, starts at zero."""
    dit = random_dit(MODEL_SIZES.arch, device, torch.float32)
    for name, tensor in dit.weights.items():
        if name.endswith(".bias") or any(part in name for part in ("out_proj", "fc2", "final_layer")):
            tensor.zero_()
        tensor.requires_grad_()
    return dit


class Diffusion:
    """The data lives in fixed buffers, so that compiling can start before the other parts are trained."""

    def __init__(self, device: torch.device, batch: int, pictures: int) -> None:
        arch = MODEL_SIZES.arch
        self.device = device
        self.batch = batch
        self.dit = initial_dit(device)
        self.scenes = torch.tensor(training_scenes(), device=device)
        rows = len(self.scenes) * CAPTIONS_PER_SCENE + 1
        self.text = TextEmbeddings(
            torch.zeros(rows, arch.bert_length, arch.bert_dim, device=device),
            torch.ones(rows, arch.bert_length, dtype=torch.bool, device=device),
            torch.zeros(rows, arch.t5_length, arch.t5_dim, device=device),
            torch.ones(rows, arch.t5_length, dtype=torch.bool, device=device),
        )
        self.latents = {}
        self.labels = {}
        self.rope = {}
        for size, share in SHARES.items():
            count = pictures * share // sum(SHARES.values())
            grid = (size[0] // SCALE, size[1] // SCALE)
            self.latents[size] = torch.zeros(count, LATENT_CHANNELS, *grid, device=device)
            self.labels[size] = torch.randint(len(self.scenes), (count,), device=device)
            cos, sin = rope_tables(grid[0] // PATCH, grid[1] // PATCH, arch.head_dim)
            self.rope[size] = cos.to(device), sin.to(device)
        self.signal = Sampler("ddpm", Schedule(BETA_END), 1).scheduler.alphas_cumprod.to(device)
        self.block = torch.compile(BLOCK.function, dynamic=False, disable=device.type != "cuda")
        losses = []
        for size, share in SHARES.items():
            losses += [partial(self._loss, size)] * share
        self.trainer = Trainer(list(self.dit.weights.values()), losses[::2] + losses[1::2], rate=4e-3)

    @torch.no_grad()
    def draw(self, vae: Any) -> float:
        """Fill the buffers of latents, and return the VAE's scaling factor."""
        paint = Painter(self.device)
        for size, latents in self.latents.items():
            for labels, target in zip(self.labels[size].split(64), latents.split(64), strict=True):
                target.copy_(vae.encode(paint(self.scenes[labels], *size).to(vae.dtype)).latent_dist.mean)
        factor = round(LATENT_SPREAD / float(self.latents[256, 256].square().mean().sqrt()), 4)
        for latents in self.latents.values():
            latents *= factor
        return factor

    def _run(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
        return self.block(stage.select(weights), *inputs) if stage is BLOCK else stage(weights, *inputs)

    def _loss(self, size: Size) -> Tensor:
        def draw(limit: int) -> Tensor:
            return torch.randint(limit, (self.batch,), device=self.device)

        picks = draw(len(self.latents[size]))
        captions = self.labels[size][picks] * CAPTIONS_PER_SCENE + draw(CAPTIONS_PER_SCENE)
        captions = captions.masked_fill(draw(100) < 100 * CAPTION_DROPOUT, len(self.text.bert) - 1)
        # The larger of two draws, half the time: shapes are decided in the noisiest steps.
        timesteps = torch.maximum(draw(len(self.signal)), draw(len(self.signal)) * draw(2))
        clean = self.latents[size][picks]
        signal = self.signal[timesteps][:, None, None, None]
        noise = torch.randn_like(clean)
        noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise
        velocity = signal.sqrt() * noise - (1 - signal).sqrt() * clean
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            conditioning = condition(self.dit, TextEmbeddings(*(table[captions] for table in self.text)))
            prediction = self.dit.step(
                self._run, noisy, timesteps.float(), conditioning._replace(rope=self.rope[size])
            ).output
        return F.mse_loss(prediction[:, :LATENT_CHANNELS].float(), velocity)
