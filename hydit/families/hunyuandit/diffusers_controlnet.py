"""A ControlNet whose blocks run inside the accelerated transformer's step, on its engines and in its CUDA graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from diffusers import HunyuanDiT2DControlNetModel, ModelMixin
from diffusers.models.controlnets.controlnet_hunyuan import HunyuanControlNetOutput
from torch import Tensor

from hydit.errors import InputError
from hydit.families.hunyuandit.architecture import PATCH, Architecture
from hydit.families.hunyuandit.checkpoint import controlnet_from_state, on_device
from hydit.families.hunyuandit.conditioning import TextEmbeddings, condition, embed_hint
from hydit.families.hunyuandit.dit import ControlNet, ControlNetInputs, HunyuanConditioning, patchify
from hydit.families.hunyuandit.keys import require_supported_config, to_diffusers
from hydit.integrations.diffusers.placed import PlacedModule, host_state, stock_model
from hydit.stages.layers import Weights
from hydit.stages.stage import run_eagerly


class AcceleratedControlNet(PlacedModule, HunyuanDiT2DControlNetModel):
    """The pipeline asks for the stock class, so this is one, with none of its layers."""

    def __init__(self, stock: Any, arch: Architecture) -> None:
        ModelMixin.__init__(self)
        self.register_to_config(**stock.config)
        require_supported_config(stock.config, "pipe.controlnet")
        self._arch = arch
        self.hold(host_state(stock, "pipe.controlnet"))
        self.take_state(self._state)
        self.place(stock.device, stock.dtype)

    def take_state(self, state: Weights) -> None:
        self._weights = controlnet_from_state(state, "pipe.controlnet", self._arch)
        self._network: ControlNet | None = None

    def unload(self) -> None:
        self._network = None

    def network(self, device: torch.device, dtype: torch.dtype) -> ControlNet:
        self.follow_state()
        if self._network is None or (self._network.device, self._network.dtype) != (device, dtype):
            self._network = ControlNet(self._arch, on_device(self._weights, self._arch, device, dtype))
        return self._network

    def stock(self) -> Any:
        return stock_model(
            HunyuanDiT2DControlNetModel, self.config, to_diffusers(self._weights), self.device, self.dtype
        )

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise InputError("an accelerated ControlNet has no save_pretrained; call it after hydit.unaccelerate(pipe)")

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        controlnet_cond: Tensor,
        conditioning_scale: float = 1.0,
        encoder_hidden_states: Any = None,
        text_embedding_mask: Any = None,
        encoder_hidden_states_t5: Any = None,
        text_embedding_mask_t5: Any = None,
        image_meta_size: Tensor | None = None,
        style: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        return_dict: bool = True,
    ) -> Any:
        text = TextEmbeddings(
            encoder_hidden_states, text_embedding_mask, encoder_hidden_states_t5, text_embedding_mask_t5
        )
        rotary = rotary_from_diffusers(image_rotary_emb, hidden_states, self._arch)
        samples = DeferredSamples(
            self, hidden_states, timestep, controlnet_cond, conditioning_scale, text, image_meta_size, rotary
        )
        return HunyuanControlNetOutput(controlnet_block_samples=samples) if return_dict else (samples,)


@dataclass(eq=False)
class DeferredSamples(Sequence[Tensor]):
    """A call of the ControlNet, for the transformer to make. For any other reader, PyTorch works the samples out."""

    model: AcceleratedControlNet
    latents: Tensor
    timestep: Tensor
    hint: Tensor
    scale: float
    text: TextEmbeddings
    sizes: Tensor | None
    rotary: tuple[Tensor, Tensor]

    def inputs(self, network: ControlNet, conditioning: HunyuanConditioning) -> ControlNetInputs:
        hint = embed_hint(network, self.hint).expand(len(self.latents), -1, -1)
        return ControlNetInputs(conditioning, hint, hint.new_full((network.arch.skips,), self.scale))

    @property
    def was_read(self) -> bool:
        """If so, the reader may have changed the samples in place."""
        return "_samples" in vars(self)

    @cached_property
    def _samples(self) -> list[Tensor]:
        network = self.model.network(self.latents.device, self.latents.dtype)
        inputs = self.inputs(network, condition(network, self.text, self.sizes))
        timesteps = self.timestep.float().expand(len(self.latents))
        return list(network.residuals(run_eagerly, patchify(self.latents), timesteps, inputs, self.rotary))

    def pop(self) -> Tensor:
        """The stock transformer takes them so."""
        return self._samples.pop()

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    def __len__(self) -> int:
        return len(self._samples)


def rotary_from_diffusers(
    tables: tuple[Tensor, Tensor] | None, latents: Tensor, arch: Architecture
) -> tuple[Tensor, Tensor]:
    if tables is None:
        sin = torch.zeros(latents[0, 0].numel() // PATCH**2, arch.head_size // 2, device=latents.device)
        return sin + 1, sin
    # Diffusers repeats each entry for both channels of its pair.
    cos, sin = (table[:, ::2].to(latents.device, torch.float32).contiguous() for table in tables)
    return cos, sin
