"""All that a job's steps are conditioned on. Rows are the negative branch's images, if any, and then the prompt's."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from PIL import Image
from torch import Tensor

from hydit.backends.loaded_dit import LoadedDiT
from hydit.components.vae import FullVae
from hydit.errors import InputError
from hydit.families.hunyuandit.calibration import calibration_jobs, measure_scales
from hydit.families.hunyuandit.conditioning import (
    PROMPT_MATRICES,
    TextEmbeddings,
    branch_prompts,
    embed_hint,
    image_rows,
    ip_adapter_context,
    latent_shape,
    prompt_conditioning,
)
from hydit.families.hunyuandit.dit import ControlNet, ControlNetInputs, HunyuanConditioning, HunyuanDiT, Network
from hydit.families.hunyuandit.image_encoder import embed_reference
from hydit.families.hunyuandit.quantize import CONVERTED_LAYERS
from hydit.families.hunyuandit.text_encoders import TextEncoders
from hydit.host.devices import device_guard
from hydit.host.files import Stamp
from hydit.models.adapters import AdapterFiles
from hydit.pictures.fitting import canny_edges, fitted, is_edge_map
from hydit.pictures.reading import pixel_digest, read_control
from hydit.pipeline.config import ModelConfig
from hydit.request.request import Job
from hydit.request.settings import Schedule
from hydit.request.sizes import Size
from hydit.request.table import Control
from hydit.sampling.schedule import RunNoise
from hydit.stages.eight_bit import BY_NAME
from hydit.weights.checkpoint import dit_digest
from hydit.weights.lora import Updates
from hydit.weights.scales import Scales

log = logging.getLogger(__name__)


class _EmbeddedReference(NamedTuple):
    encoder: Stamp
    pixels: str
    """Their digest."""
    embedding: Tensor


class Conditioner:
    def __init__(self, config: ModelConfig) -> None:
        self.encoders = TextEncoders(config.files, config.checkpoint.arch, config.device, config.dtype, config.low_vram)
        self._low_vram = config.low_vram
        self._reference: _EmbeddedReference | None = None

    def change(self, updates: Mapping[str, Updates]) -> None:
        self.encoders.change(updates)

    def warm_up(self) -> None:
        self.encoders.warm_up()

    def condition(self, job: Job, dit: HunyuanDiT, adapters: AdapterFiles, vae: FullVae) -> HunyuanConditioning:
        text = self.encoders(*branch_prompts(job))
        conditioning = prompt_conditioning(job, dit, text)
        if adapters.image_encoder and dit.ip_adapter:
            conditioning = conditioning._replace(ip_kv=self._ip_kv(job, dit.ip_adapter, adapters.image_encoder))
        if job.control and dit.controlnet:
            conditioning = conditioning._replace(controlnet=_controlnet_inputs(job, dit.controlnet, text, vae))
        return conditioning

    def calibrate(self, config: ModelConfig, precision: str, prompts: Sequence[str]) -> Scales:
        """With --low-vram the DiT's large matrices stay on the host, so that it fits where 8 bits do."""
        assert isinstance(config.schedule, Schedule)
        checkpoint = config.files.read_checkpoint()
        large = (*PROMPT_MATRICES, *(f"{layer}.weight" for layer in CONVERTED_LAYERS))
        with device_guard(config.device):
            dit = LoadedDiT(checkpoint, config.device, config.dtype, on_host=large if config.low_vram else ()).dit
            runs = [(job, self.encoders(*branch_prompts(job))) for job in calibration_jobs(prompts, config.defaults)]
        return measure_scales(cast(HunyuanDiT, dit), dit_digest(checkpoint), BY_NAME[precision], config.schedule, runs)

    def _ip_kv(self, job: Job, ip_adapter: Network, encoder: Stamp) -> tuple[Tensor, ...]:
        assert job.reference and isinstance(job.reference.image, Image.Image)
        embedding = self._embedded(job.reference.image, ip_adapter, encoder)
        embeddings = [torch.zeros_like(embedding), embedding] if job.guided else [embedding]
        keys, values = ip_adapter_context(ip_adapter, torch.stack(embeddings), job.reference.scale)
        rows = image_rows(job, ip_adapter.device)
        return keys[:, rows], values[:, rows]

    def _embedded(self, image: Image.Image, ip_adapter: Network, encoder: Stamp) -> Tensor:
        """Return the embedding of a reference picture. The last one is kept."""
        pixels = pixel_digest(image)
        last = self._reference
        if last is None or last.encoder != encoder or last.pixels != pixels:
            device = torch.device("cpu") if self._low_vram else ip_adapter.device
            dtype = torch.float32 if self._low_vram else ip_adapter.dtype
            embedding = embed_reference(encoder.path, image, device, dtype)
            last = _EmbeddedReference(encoder, pixels, embedding.to(ip_adapter.device))
            self._reference = last
        given = len(last.embedding)
        needed = ip_adapter.weights["ip_adapter_clip_len_trans_block.weight"].shape[1]
        if given != needed:
            raise InputError(
                "{path} gives {given} numbers, and the IP-Adapter beside it needs {needed}",
                path=encoder.path,
                given=given,
                needed=needed,
            )
        return last.embedding


def _controlnet_inputs(job: Job, controlnet: ControlNet, text: TextEmbeddings, full_vae: FullVae) -> ControlNetInputs:
    assert job.control
    image = hint(job.control, job.size, job.fit)
    latents = full_vae.encode(image, RunNoise.of(job, latent_shape(job), controlnet.device).hint)
    embedded = embed_hint(controlnet, latents).repeat(len(branch_prompts(job)), 1, 1)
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
