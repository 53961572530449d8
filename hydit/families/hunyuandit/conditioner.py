"""All that a job's steps are conditioned on: its prompts, a ControlNet's picture and an IP-Adapter's.

Any samples of the negative branch come before the prompt's. Chinese-CLIP turns a reference into one vector.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hydit.backends.residency import load_for_calibration
from hydit.catalog.configs import require_size_of
from hydit.components.vae import FullVae
from hydit.errors import InputError
from hydit.families.hunyuandit.calibration import calibration_jobs, measure_scales
from hydit.families.hunyuandit.conditioning import (
    TextEmbeddings,
    embed_hint,
    image_index,
    ip_adapter_context,
    latent_shape,
    prompt_conditioning,
)
from hydit.families.hunyuandit.dit import ControlNet, ControlNetInputs, HunyuanConditioning, HunyuanDiT, Network
from hydit.families.hunyuandit.scales import announce_calibration
from hydit.families.hunyuandit.text_encoders import TextEncoders
from hydit.host.devices import device_guard
from hydit.host.stamps import Stamped
from hydit.messages import Message
from hydit.models.adapters import AdapterFiles
from hydit.pictures.fitting import canny_edges, fitted, is_edge_map
from hydit.pictures.reading import pixel_digest, read_control
from hydit.pipeline.loaded_model import ModelConfig
from hydit.request.request import Job
from hydit.request.settings import Schedule
from hydit.request.sizes import Size
from hydit.request.table import Control
from hydit.sampling.noise import RunNoise
from hydit.stages.layers import Weights
from hydit.stages.quantization import BY_NAME
from hydit.weights.checkpoint import dit_digest, read_state
from hydit.weights.quantized import Dequantized

log = logging.getLogger(__name__)


class _EmbeddedReference(NamedTuple):
    encoder: Stamped
    pixels: str
    """Their digest."""
    on_host: bool
    embedding: Tensor


class Conditioner:
    def __init__(self, config: ModelConfig) -> None:
        self.encoders = TextEncoders(config.files, config.checkpoint.arch, config.device, config.dtype)
        self.weights = [self.encoders.bert.weights, self.encoders.t5.weights]
        self._reference: _EmbeddedReference | None = None
        self.change = self.encoders.change
        self.warm_up = self.encoders.warm_up

    def record_graphs(self) -> None:
        """Each encoder records its own, at its third prompt."""

    def condition(self, job: Job, dit: HunyuanDiT, adapters: AdapterFiles, vae: FullVae) -> HunyuanConditioning:
        text = self.encoders(*job.prompts)
        conditioning = prompt_conditioning(job, dit, text)
        if adapters.image_encoder and dit.ip_adapter:
            conditioning = conditioning._replace(
                ip_kv=self._ip_kv(job, dit.ip_adapter, adapters.image_encoder, vae.tiled)
            )
        if job.control and dit.controlnet:
            conditioning = conditioning._replace(controlnet=_controlnet_inputs(job, dit.controlnet, text, vae))
        return conditioning

    def calibrate(self, config: ModelConfig, precision: str, prompts: Sequence[str], path: Path | None = None) -> Path:
        """The DiT is in 16 bits for this, so it has a plan of memory of its own."""
        assert isinstance(config.schedule, Schedule)
        checkpoint = config.files.read_checkpoint()
        path = path or announce_calibration(config.settings, checkpoint, precision)
        with device_guard(config.device):
            dit = load_for_calibration(checkpoint, config.device, config.dtype, config.settings).dit
            runs = [(job, self.encoders(*job.prompts)) for job in calibration_jobs(prompts, config.defaults)]
        digest = dit_digest(checkpoint)
        measure_scales(cast(HunyuanDiT, dit), digest, BY_NAME[precision], config.schedule, runs).write(path)
        return path

    def _ip_kv(self, job: Job, ip_adapter: Network, encoder: Stamped, on_host: bool) -> tuple[Tensor, ...]:
        assert job.reference and isinstance(job.reference.image, Image.Image)
        embedding = self._embedded(job.reference.image, ip_adapter, encoder, on_host)
        embeddings = [torch.zeros_like(embedding), embedding] if job.guided else [embedding]
        keys, values = ip_adapter_context(ip_adapter, torch.stack(embeddings), job.reference.scale)
        index = image_index(job, ip_adapter.device)
        return keys[:, index], values[:, index]

    def _embedded(self, image: Image.Image, ip_adapter: Network, encoder: Stamped, on_host: bool) -> Tensor:
        """Return the embedding of a reference picture. The last one is kept. A job with tiles makes it `on_host`."""
        pixels = pixel_digest(image)
        last = self._reference
        if last is None or (last.encoder, last.pixels, last.on_host) != (encoder, pixels, on_host):
            device = torch.device("cpu") if on_host else ip_adapter.device
            dtype = torch.float32 if on_host else ip_adapter.dtype
            embedding = embed_reference(encoder.path, image, device, dtype)
            last = _EmbeddedReference(encoder, pixels, on_host, embedding.to(ip_adapter.device))
            self._reference = last
        needed = ip_adapter.weights["ip_adapter_clip_len_trans_block.weight"].shape[1]
        require_size_of(Message("the width of the encoder"), encoder.path, len(last.embedding), needed)
        return last.embedding


def _controlnet_inputs(job: Job, controlnet: ControlNet, text: TextEmbeddings, full_vae: FullVae) -> ControlNetInputs:
    assert job.control
    image = hint(job.control, job.size, job.fit)
    latents = full_vae.encode(image, RunNoise.of(job, latent_shape(job), controlnet.device).hint)
    embedded = embed_hint(controlnet, latents).repeat(len(job.prompts), 1, 1)
    weights = torch.tensor(job.control.weights).to(embedded).expand(controlnet.arch.skips)
    return ControlNetInputs(prompt_conditioning(job, controlnet, text), embedded, weights)


def hint(control: Control, size: Size, fit: str) -> Image.Image:
    """Return what the ControlNet sees."""
    image = read_control(control.image, is_depth=control.type == "depth")
    if control.type != "canny" or control.edges == "given":
        return fitted(image, size, fit)
    if control.edges == "auto" and is_edge_map(image):
        log.info("The control image looks like an edge map, so it is taken as given.")
        return fitted(image, size, fit)
    return canny_edges(image, size, fit)


HEAD_DIM = 80  # ViT-H's. The tensors' shapes do not tell it.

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


def _transformers_names(state: Weights) -> dict[str, Tensor]:
    renamed = {"visual_projection.weight": state["proj"].T}
    for name in state.keys() - {"proj"}:
        tensor = state[name]
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        name = f"vision_model.{name}"
        if "in_proj_" in name:
            for side, part in zip("qkv", tensor.chunk(3), strict=True):
                renamed[name.replace("in_proj_", f"{side}_proj.")] = part
        else:
            renamed[name] = tensor
    return renamed


def _vision_model(state: Weights) -> Any:
    from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

    width, _, patch, _ = state["conv1.weight"].shape
    patches_a_side = round((len(state["positional_embedding"]) - 1) ** 0.5)
    config = CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=len(state["transformer.resblocks.0.mlp.c_fc.weight"]),
        num_hidden_layers=sum(name.endswith(".ln_1.weight") for name in state),
        num_attention_heads=width // HEAD_DIM,
        patch_size=patch,
        image_size=patch * patches_a_side,
        projection_dim=state["proj"].shape[1],
        hidden_act="quick_gelu",
    )
    with torch.device("meta"):
        model = CLIPVisionModelWithProjection(config)
    model.load_state_dict(_transformers_names(state), assign=True)
    embeddings = model.vision_model.embeddings
    embeddings.position_ids = torch.arange(embeddings.num_positions)[None]  # A buffer that no file holds.
    return model.eval()


@torch.no_grad()
def embed_reference(path: Path, image: Image.Image, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the picture's embedding, which is a unit vector.

    The encoder, 1.3 GB in 16 bits, is on the device only for this call.
    """
    from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

    stored = Dequantized(read_state(path), path)
    state = {name.partition("visual.")[2]: stored[name] for name in stored if "visual." in name}
    try:
        model = _vision_model(state)
    except (KeyError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise InputError(
            "{path} is not the IP-Adapter's image encoder; run: hydit download ip-adapter", path=path
        ) from error
    side = model.config.image_size
    square = image.resize((side, side), Image.Resampling.BICUBIC)
    normalized = (np.asarray(square) / 255 - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD
    pixel_values = torch.from_numpy(normalized).permute(2, 0, 1)[None].to(device, dtype)
    image_embeds = model.to(device, dtype)(pixel_values).image_embeds
    return F.normalize(image_embeds.float())[0]
