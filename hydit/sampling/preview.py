"""Rough pictures of a run in progress."""

import time
from collections.abc import Callable

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.components.vae_decoder import VaeDecoder
from hydit.host.devices import synchronize

Preview = Callable[[Image.Image], None]
"""Shown a rough picture every few steps. An exception raised in it stops the run."""

SIDE = 32  # Latents. A sixteenth of the work of decoding 1024x1024.
SHARE = 0.05  # Of the run's time.


class LatentPreviewer:
    """Waits for each step, so that the GPU is never more than one step ahead of a wish to stop."""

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
