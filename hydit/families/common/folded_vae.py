"""FLUX.2's VAE. The sampler's latents are its own with each 2x2 folded into the channels, and then a batch norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.catalog.family import VaeKind
from hydit.components.vae import VaeDecoder


class FoldedDecoder(VaeDecoder):
    def __init__(self, model: Any, kind: VaeKind) -> None:
        super().__init__(model, kind)
        # As no buffer, this stays in float32, and is no weight of the decoder's engine.
        self._moments = torch.stack([model.bn.running_mean, (model.bn.running_var + model.bn.eps).sqrt()]).float()

    def unscale(self, latents: Tensor) -> Tensor:
        mean, deviation = self._moments.to(latents.device)[..., None, None]
        return F.pixel_shuffle(latents * deviation + mean, self.kind.patch).to(self.dtype)

    def scaled(self, latents: Tensor) -> Tensor:
        mean, deviation = self._moments.to(latents.device)[..., None, None]
        return (F.pixel_unshuffle(latents, self.kind.patch) - mean) / deviation
