"""What stands in the place of ComfyUI's HunyuanDiT: the same call, and the same names for LoRA loaders to find."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.families.hunyuandit.architecture import LATENT_CHANNELS, PATCH
from hydit.families.hunyuandit.checkpoint import from_state
from hydit.families.hunyuandit.conditioning import TextEmbeddings
from hydit.families.hunyuandit.dit import rope_tables
from hydit.families.hunyuandit.hosted import Extras, HostedHunyuanDiT, require_residuals
from hydit.integrations.comfyui.stand_in import StandIn, require_plain_call
from hydit.integrations.hosted import predict_in_parts
from hydit.request.settings import Settings
from hydit.stages.layers import Weights


class DiffusionModel(StandIn):
    hosted: HostedHunyuanDiT | None

    def __init__(self, stock: torch.nn.Module) -> None:
        super().__init__(stock)
        self._rope: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def host(self, state: Weights, settings: Settings) -> None:
        self.hosted = HostedHunyuanDiT(from_state(state, "the model"), settings)

    def unload(self) -> None:
        self._rope.clear()
        super().unload()

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        context: Tensor,
        text_embedding_mask: Tensor,
        encoder_hidden_states_t5: Tensor,
        text_embedding_mask_t5: Tensor,
        image_meta_size: Tensor | None = None,
        control: Mapping[str, Any] | None = None,
        transformer_options: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> Tensor:
        assert self.hosted
        require_plain_call(transformer_options or {}, control or {}, others)
        text = TextEmbeddings(context, text_embedding_mask, encoder_hidden_states_t5, text_embedding_mask_t5)
        dit = self.hosted.load(x.device, x.dtype, text)
        conditioning = self.hosted.condition(dit, text, image_meta_size)
        residuals = [sample.to(dit.dtype) for sample in (control or {}).get("output", ())]
        require_residuals(dit.arch, residuals)

        height, width = x.shape[2:]
        latents = F.pad(x, (0, -width % PATCH, 0, -height % PATCH), mode="circular")
        samples = tuple(residual.expand(len(x), -1, -1) for residual in residuals)
        conditioning = conditioning._replace(rope=self._rope_for(latents, dit.arch.head_dim), residuals=samples)
        denoiser = self.hosted.denoiser(conditioning.text_k.shape[2], Extras())
        return predict_in_parts(denoiser, latents, t.float(), conditioning)[:, :LATENT_CHANNELS, :height, :width]

    def _rope_for(self, latents: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
        grid = (latents.shape[2] // PATCH, latents.shape[3] // PATCH)
        if grid not in self._rope:
            cos, sin = rope_tables(*grid, head_dim)
            self._rope = {grid: (cos.to(latents.device), sin.to(latents.device))}
        return self._rope[grid]
