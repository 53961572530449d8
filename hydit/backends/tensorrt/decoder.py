"""The VAE's decoder as an engine, through to 8-bit RGB. Like the others, it holds no weights.

Each size has an engine of its own: a dynamic one is four times as large, and takes twice as long to build.
"""

import json
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from hydit.backends.tensorrt.engine import Context, Engine
from hydit.backends.tensorrt.profiles import Profiles
from hydit.backends.tensorrt.signature import Signature
from hydit.components.graphs import side_stream
from hydit.components.vae_decoder import VaeDecoder, decoder_input_ports, decoder_output_ports
from hydit.model.ports import weight_ports
from hydit.model.stages import Outputs
from hydit.request.sizes import Size

# TensorRT cannot fuse the decoder's attention, whose memory grows with the square of the area.
MAX_AREA = 1280 * 1280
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


def meta_vae(source: str, dtype: torch.dtype) -> VaeDecoder:
    from diffusers import AutoencoderKL

    with torch.device("meta"):
        return VaeDecoder(AutoencoderKL(**json.loads(source)["config"]).eval()).to(dtype)


def decoder_signature(vae: VaeDecoder, size: Size) -> Signature:
    inputs = decoder_input_ports(size, vae.dtype)
    weights = weight_ports(vae.state_dict())
    return Signature(vae.stage(), inputs, weights, decoder_output_ports(size), decoder_source(vae.config))


def decoder_sizes(profiles: Profiles) -> list[Size]:
    """The sizes that are used often enough to earn an engine."""
    sizes = [(use.height, use.width) for use in profiles.fixed if use.height * use.width <= MAX_AREA]
    return list(dict.fromkeys(sizes))


class EngineDecoder:
    def __init__(self, engine: Engine, vae: VaeDecoder) -> None:
        self.weights = vae.state_dict()
        self.context = Context(engine, 0, {})

    def __call__(self, latents: Tensor) -> Outputs:
        """Scratch memory, 2 GB at 1024x1024, goes back to PyTorch after each picture."""
        with torch.cuda.device(latents.device), side_stream():
            scratch = torch.empty(self.context.scratch_size + 1, dtype=torch.uint8, device=latents.device)
            return self.context(self.weights, [latents], scratch)
