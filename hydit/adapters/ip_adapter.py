"""Reading an IP-Adapter, and the Chinese-CLIP encoder that turns its reference picture into one vector."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.errors import InputError
from hydit.model.architecture import Architecture
from hydit.model.layers import Weights
from hydit.weights.checkpoint import read_state, require_shapes, upstream_names

HEAD_SIZE = 80  # ViT-H's. The tensors' shapes do not tell it.
# From the names of the original CLIP to those of transformers.
_RENAMED = {
    r"^conv1": "embeddings.patch_embedding",
    r"^class_embedding": "embeddings.class_embedding",
    r"^positional_embedding": "embeddings.position_embedding.weight",
    r"^ln_pre": "pre_layrnorm",
    r"^ln_post": "post_layernorm",
    r"^transformer\.resblocks": "encoder.layers",
    r"\.ln_([12])": r".layer_norm\1",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc": ".fc1",
    r"\.c_proj": ".fc2",
}


class IpAdapter(NamedTuple):
    added: Weights
    replaced: Weights
    """The file is loaded over the DiT, so it may also hold tensors of the DiT's own."""


def read_ip_adapter(path: Path, arch: Architecture) -> IpAdapter:
    weights, shapes = upstream_names(read_state(path))
    if (first := shapes.get("ip_adapter_clip_len_trans_block.weight")) is None:
        raise InputError(f"{path} is not a HunyuanDiT IP-Adapter. Get the released one with: hydit download ip-adapter")
    added = arch.ip_adapter_shapes(embedding=first[-1])
    replaced = {name: shape for name, shape in arch.shapes().items() if name in shapes}
    require_shapes(shapes, added | replaced, f"{path} is not an IP-Adapter for this {arch.version} DiT")
    return IpAdapter(*({name: weights[name] for name in names} for names in (added, replaced)))


def _vision_model(state: Weights) -> Any:
    from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

    width, _, patch, _ = state["conv1.weight"].shape
    config = CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=len(state["transformer.resblocks.0.mlp.c_fc.weight"]),
        num_hidden_layers=sum(name.endswith(".ln_1.weight") for name in state),
        num_attention_heads=width // HEAD_SIZE,
        patch_size=patch,
        image_size=patch * round((len(state["positional_embedding"]) - 1) ** 0.5),
        projection_dim=state["proj"].shape[1],
        hidden_act="quick_gelu",
    )
    renamed = {"visual_projection.weight": state["proj"].T}
    for name in state.keys() - {"proj"}:
        tensor = state[name]
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        parts = [name.replace("in_proj_", f"{side}_proj.") for side in "qkv"] if "in_proj_" in name else [name]
        renamed |= zip((f"vision_model.{part}" for part in parts), tensor.chunk(len(parts)), strict=True)
    with torch.device("meta"):
        model = CLIPVisionModelWithProjection(config)
    model.load_state_dict(renamed, assign=True)
    embeddings = model.vision_model.embeddings
    embeddings.position_ids = torch.arange(embeddings.num_positions)[None]  # A buffer that no file holds.
    return model.eval()


@torch.no_grad()
def embed_reference(path: Path, image: Image.Image, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A unit vector. The encoder, 1.3 GB in 16 bits, is on the device only for this call."""
    from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

    state = {name.partition("visual.")[2]: tensor for name, tensor in read_state(path).items() if "visual." in name}
    try:
        model = _vision_model(state)
    except (KeyError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise InputError(f"{path} is not the IP-Adapter's image encoder; run: hydit download ip-adapter") from error
    square = image.resize((model.config.image_size,) * 2, Image.Resampling.BICUBIC)
    pixels = torch.from_numpy((np.asarray(square) / 255 - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD).permute(2, 0, 1)
    return F.normalize(model.to(device, dtype)(pixels[None].to(device, dtype)).image_embeds.float())[0]
