"""The VAE's decoder as an engine, through to 8-bit RGB. Like the others, it holds no weights.

Each size has an engine of its own: a dynamic one is four times as large, and takes twice as long to build.
"""

import json
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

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
DECODE = "decode"
_CONFIG_KEYS = (
    "act_fn",
    "block_out_channels",
    "down_block_types",
    "latent_channels",
    "layers_per_block",
    "norm_num_groups",
    "out_channels",
    "up_block_types",
)


def decoder_source(config: Mapping[str, Any]) -> str:
    """All that decides the graph. `config` is a loaded VAE's, or its config.json."""
    shape = {key: config.get(key) for key in _CONFIG_KEYS}
    shape["mid_block_add_attention"] = config.get("mid_block_add_attention", True)
    return json.dumps({"diffusers": version("diffusers"), "config": shape})


def meta_vae(source: str, dtype: torch.dtype) -> Vae:
    from diffusers import AutoencoderKL

    with torch.device("meta"):
        return Vae(AutoencoderKL(**json.loads(source)["config"]).eval()).to(dtype)


def latents_port(size: Size, dtype: torch.dtype) -> Port:
    return Port("latents", (1, LATENT_CHANNELS, size[0] // SCALE, size[1] // SCALE), dtype)


def decoder_signature(vae: Vae, size: Size) -> Signature:
    def decode(w: Weights, latents: Tensor) -> Outputs:
        return torch.func.functional_call(vae, dict(w), (latents,))

    latents = latents_port(size, vae.dtype)
    outputs = Port("rgb", (*size, 3), torch.uint8), Port("total", (1,), torch.float32)
    stage = Stage(decode, (latents.name,), tuple(port.name for port in outputs), ("",))
    return Signature(stage, (latents,), weight_ports(vae.state_dict()), outputs, decoder_source(vae.config))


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
