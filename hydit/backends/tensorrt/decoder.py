"""The VAE's decoder as an engine, through to 8-bit RGB. Like the others, it holds no weights.

Each size has an engine of its own: a dynamic one is four times as large, and takes twice as long to build.
"""

import json
from importlib.metadata import version

import torch
from torch import Tensor

from hydit.backends.graphs import side_stream
from hydit.backends.tensorrt.engine import Context, Engine
from hydit.backends.tensorrt.profiles import Profiles
from hydit.backends.tensorrt.signature import Port, Signature, weight_ports
from hydit.model.architecture import LATENT_CHANNELS
from hydit.model.layers import Weights
from hydit.model.stages import Outputs, Stage
from hydit.request import Size
from hydit.vae import SCALE, Vae

# TensorRT cannot fuse the decoder's attention, whose memory grows with the square of the area.
MAX_AREA = 1280 * 1280


def decoder_signature(vae: Vae, size: Size) -> Signature:
    def decode(w: Weights, latents: Tensor) -> Outputs:
        return torch.func.functional_call(vae, dict(w), (latents,))

    latents = Port("latents", (1, LATENT_CHANNELS, size[0] // SCALE, size[1] // SCALE), vae.dtype)
    outputs = Port("rgb", (*size, 3), torch.uint8), Port("total", (1,), torch.float32)
    source = json.dumps([version("diffusers"), vae.config.norm_num_groups, vae.config.act_fn])
    stage = Stage(decode, (latents.name,), tuple(port.name for port in outputs), ("",))
    return Signature(stage, (latents,), weight_ports(vae.state_dict()), outputs, source)


def decoder_sizes(profiles: Profiles) -> list[Size]:
    """The sizes that are used often enough to earn an engine."""
    return list(dict.fromkeys((use.height, use.width) for use in profiles.fixed if use.height * use.width <= MAX_AREA))


class EngineDecoder:
    def __init__(self, engine: Engine, vae: Vae) -> None:
        self.weights, self.context = vae.state_dict(), Context(engine, 0, {})

    def __call__(self, latents: Tensor) -> Outputs:
        """Scratch memory, 2 GB at 1024x1024, goes back to PyTorch after each picture."""
        with torch.cuda.device(latents.device), side_stream():
            scratch = torch.empty(self.context.scratch_size + 1, dtype=torch.uint8, device=latents.device)
            return self.context(self.weights, [latents], scratch)
