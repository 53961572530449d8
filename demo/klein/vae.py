"""The miniature's pictures and its VAE.

Its latents are a thumbnail of the picture, and 29 further channels that nothing reads. A VAE that is left to choose
spends most of their variance on edges, which a DiT is slow to learn.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from demo.captions import Scene, training_scenes
from demo.optimise import Trainer
from demo.scenes import Painter
from hydit.models.locate import DEMO_ROOT

SIDE = 256
SCALE = 8
COLOURS = 3
TOKEN_VALUES = 4 * COLOURS
"""Those of a token's 128 that are used."""


def paint(scenes: Sequence[Scene] | Tensor, seed: int, side: int = SIDE) -> Tensor:
    """Return [scenes, 3, side, side], with no texture. A seed gives the same outlines and shading in any colours."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return Painter(torch.device("cpu"), texture=0)(torch.as_tensor(scenes), side, side)


def padded_like(tensor: Tensor, template: Tensor) -> Tensor:
    padded = torch.zeros_like(template)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _demo_vae() -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(DEMO_ROOT / "vae").float()


def train_vae(device: torch.device, seconds: float, batch: int) -> dict[str, Tensor]:
    """It begins as the VAE of the HunyuanDiT demo. The decoder also meets noise, which makes it forgiving."""
    vae = _demo_vae().to(device)
    painter = Painter(device, texture=0)
    scenes = torch.tensor(training_scenes(), device=device)

    def loss(count: int, side: int) -> Tensor:
        pictures = painter(scenes[torch.randint(len(scenes), (count,), device=device)], side, side)
        thumbnails = F.avg_pool2d(pictures, SCALE)
        encoded = vae.encode(pictures).latent_dist.mean[:, :COLOURS].float()
        noisy = thumbnails + 0.05 * torch.rand(count, 1, 1, 1, device=device) * torch.randn_like(thumbnails)
        decoded = vae.decode(F.pad(noisy, (0, 0, 0, 0, 0, 1))).sample.float()
        return F.l1_loss(encoded, thumbnails) + F.l1_loss(decoded, pictures) + F.mse_loss(decoded, pictures)

    small = partial(loss, batch, SIDE // 2)
    order = [small, small, partial(loss, max(batch // 2, 1), SIDE)]
    Trainer(list(vae.parameters()), order, rate=3e-3).run("vae", seconds)
    return vae.state_dict()


def as_flux2_vae(state: dict[str, Tensor], latents: Tensor) -> Any:
    """`latents` give the statistics of the batch norm. They are [..., TOKEN_VALUES]."""
    from diffusers import AutoencoderKLFlux2

    config = _demo_vae().config
    sizes = {name: config[name] for name in ("block_out_channels", "layers_per_block", "norm_num_groups")}
    vae = AutoencoderKLFlux2(**sizes).requires_grad_(False)
    wanted = vae.state_dict()
    vae.load_state_dict(wanted | {name: padded_like(tensor, wanted[name]) for name, tensor in state.items()})
    for tensor in vae.quant_conv.parameters():
        tensor[COLOURS:] = 0
    vae.post_quant_conv.weight[:, COLOURS:] = 0
    vae.bn.running_var[:TOKEN_VALUES], vae.bn.running_mean[:TOKEN_VALUES] = torch.var_mean(latents.flatten(0, -2), 0)
    return vae
