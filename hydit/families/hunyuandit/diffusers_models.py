"""hydit's DiT in the place of diffusers' `HunyuanDiT2DModel`. It runs the attention processors that it knows."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self
from weakref import proxy

import torch
from diffusers import ConfigMixin, HunyuanDiT2DControlNetModel, HunyuanDiT2DModel, ModelMixin
from diffusers.models.attention import AttentionMixin
from diffusers.models.attention_processor import (
    Attention,
    FusedHunyuanAttnProcessor2_0,
    HunyuanAttnProcessor2_0,
    PAGCFGHunyuanAttnProcessor2_0,
    PAGHunyuanAttnProcessor2_0,
)
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from hydit.backends.denoiser import Denoiser
from hydit.errors import InputError
from hydit.families.hunyuandit.checkpoint import from_state
from hydit.families.hunyuandit.conditioning import TextEmbeddings
from hydit.families.hunyuandit.diffusers_controlnet import AcceleratedControlNet, DeferredSamples, rotary_from_diffusers
from hydit.families.hunyuandit.dit import HunyuanDiT
from hydit.families.hunyuandit.hosted import Encode, Extras, HostedHunyuanDiT, Perturbation, require_residuals
from hydit.families.hunyuandit.keys import diffusers_config, require_supported_config, to_diffusers
from hydit.host.private_torch import uncompiled
from hydit.integrations.diffusers.placed import WithoutLayers, host_state, stock_model
from hydit.integrations.diffusers.transformer import HostedTransformer
from hydit.request.settings import Settings
from hydit.stages.layers import Weights
from hydit.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_PLAIN = (HunyuanAttnProcessor2_0, FusedHunyuanAttnProcessor2_0)
_PAG_BRANCHES = {PAGHunyuanAttnProcessor2_0: 2, PAGCFGHunyuanAttnProcessor2_0: 3}


class _ProcessorSlot(WithoutLayers, Attention):
    """Has no weights. The PAG pipeline looks for layers of this class, and sets their `processor`."""

    def __init__(self, is_cross_attention: bool) -> None:
        torch.nn.Module.__init__(self)
        self.is_cross_attention = is_cross_attention
        self.processor = HunyuanAttnProcessor2_0()


class _BlockSlots(WithoutLayers):
    def __init__(self) -> None:
        super().__init__()
        self.attn1 = _ProcessorSlot(is_cross_attention=False)
        self.attn2 = _ProcessorSlot(is_cross_attention=True)


def processor_slots(depth: int) -> torch.nn.ModuleList:
    """Return slots under the names of the stock blocks' attention layers."""
    return torch.nn.ModuleList(_BlockSlots() for _ in range(depth))


def perturbation_of(model: torch.nn.Module) -> Perturbation | None:
    """Return PAG's perturbation, if any. Raise if `model` has a processor that hydit cannot run."""
    processors = {name: layer.processor for name, layer in model.named_modules() if isinstance(layer, Attention)}
    blocks = []
    branches = 0
    for name, processor in processors.items():
        if type(processor) in _PAG_BRANCHES and name.endswith(".attn1"):
            blocks.append(int(name.split(".")[-2]))
            branches = _PAG_BRANCHES[type(processor)]
        elif type(processor) not in _PLAIN:
            raise InputError(
                f"the processor of {name} is a {type(processor).__name__}, and hydit runs only the stock "
                "ones and PAG's; call set_default_attn_processor(), or use this one without hydit"
            )
    return Perturbation(tuple(blocks), branches) if blocks else None


class Transformer(HostedTransformer, ModelMixin, AttentionMixin, ConfigMixin):
    """For inference only. It follows `.to()`, and sets its backend up again at the next call."""

    config_name = "config.json"
    hosted: HostedHunyuanDiT

    def __init__(self, state: Weights, source: str, settings: Settings, encode: Encode | None = None) -> None:
        """`state` has diffusers' names, and `source` says where it came from. It starts on the CPU, in float32."""
        super().__init__()
        checkpoint = from_state(state, source)
        ConfigMixin.register_to_config(self, **diffusers_config(checkpoint.arch))
        self.arch = checkpoint.arch
        self.settings = settings
        self.inner_dim = self.arch.width
        self.num_heads = self.arch.heads
        self.out_channels = self.arch.out_channels
        self.blocks = processor_slots(self.arch.depth)
        self.place(torch.device("cpu"), torch.float32)
        self.hold(state)
        self.host(HostedHunyuanDiT(checkpoint, settings, encode))

    @classmethod
    def in_place_of(cls, pipe: Any, stock: Any, settings: Settings) -> Self:
        """Return what takes the place of the pipeline's `stock` transformer. Its ControlNet is replaced here."""
        require_supported_config(stock.config, "pipe.transformer")
        state = stock.state_dict() if isinstance(stock, cls) else host_state(stock, "pipe.transformer")
        perturbation_of(stock)
        has_encoders = pipe.text_encoder is not None and pipe.text_encoder_2 is not None
        encode = partial(_encode, proxy(pipe)) if has_encoders else None
        transformer = cls(state, "pipe.transformer", settings, encode)
        transformer.place(stock.device, stock.dtype)
        controlnet = uncompiled(getattr(pipe, "controlnet", None))
        if type(controlnet) is HunyuanDiT2DControlNetModel:
            perturbation_of(controlnet)
            pipe.controlnet = AcceleratedControlNet(controlnet, transformer.arch)
        elif controlnet is not None and not isinstance(controlnet, AcceleratedControlNet):
            kind = type(controlnet).__name__
            log.warning("The pipeline's %s stays diffusers' own; hydit accelerates a single one.", kind)
        return transformer

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, source: str, settings: Settings) -> Self:
        """The tensors are copied, since their file may be saved anew."""
        state = {name: tensor.clone() for name, tensor in to_diffusers(checkpoint.weights).items()}
        return cls(state, source, settings)

    @staticmethod
    def blocks_to_compile(stock: Any) -> list[torch.nn.Module]:
        """Return the blocks of diffusers' own transformer, in their fastest form."""
        stock.fuse_qkv_projections()
        return list(stock.blocks)

    def take_state(self, state: Weights) -> None:
        self.unload()
        self.hosted.checkpoint = from_state(state, "the state dict")

    def stock(self) -> Any:
        weights = to_diffusers(self.hosted.checkpoint.weights)
        return stock_model(HunyuanDiT2DModel, self.config, weights, self.device, self.dtype)

    @property
    def dit(self) -> HunyuanDiT:
        return self.hosted.load(self.device, self.dtype, None)

    @property
    def denoiser(self) -> Denoiser:
        """The denoiser of a plain step."""
        return self.hosted.denoiser(self.dit.arch.text_length, Extras())

    def set_default_attn_processor(self) -> None:
        AttentionMixin.set_attn_processor(self, HunyuanAttnProcessor2_0())

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        return 0 if only_trainable else sum(map(math.prod, self.arch.shapes().values()))

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """In 8 bits, it takes less."""
        return self.num_parameters() * self.dtype.itemsize

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        text_embedding_mask: Tensor,
        encoder_hidden_states_t5: Tensor,
        text_embedding_mask_t5: Tensor,
        image_meta_size: Tensor | None = None,
        style: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        controlnet_block_samples: Sequence[Tensor] | None = None,
        return_dict: bool = True,
    ) -> Transformer2DModelOutput | tuple[Tensor]:
        """`style` is accepted and unused: the models have a single style."""
        text = TextEmbeddings(
            encoder_hidden_states, text_embedding_mask, encoder_hidden_states_t5, text_embedding_mask_t5
        )
        self.follow_state()
        dit = self.hosted.load(self.device, self.dtype, text)
        prompt = self.hosted.condition(dit, text, image_meta_size)
        conditioning = prompt
        extras = Extras(perturbation=perturbation_of(self))
        samples = controlnet_block_samples
        if isinstance(samples, DeferredSamples) and not samples.was_read:
            controlnet = samples.model.network(dit.device, dit.dtype)
            inputs = samples.inputs(controlnet, self.hosted.condition(controlnet, samples.text, samples.sizes))
            conditioning = prompt._replace(controlnet=inputs)
            extras = extras._replace(controlnet=controlnet)
            samples = None
        residuals = [sample.to(dit.dtype) for sample in samples or ()]
        require_residuals(dit.arch, residuals)

        batch = len(hidden_states)
        timesteps = timestep.to(dit.device, torch.float32).expand(batch).contiguous()
        kind = self._run.next_step(hidden_states, timesteps, prompt, is_perturbed=extras.perturbation is not None)
        rows = slice(None) if kind.guided else slice(-batch // 2, None)
        rotary = rotary_from_diffusers(image_rotary_emb, hidden_states, dit.arch)
        conditioning = conditioning._replace(rotary=rotary, residuals=tuple(residuals))
        deep = self._run.deep[rows] if kind.cached and self._run.deep is not None else None
        denoiser = self.hosted.denoiser(prompt.text_k.shape[2], extras)
        step = denoiser(hidden_states[rows], timesteps[rows], conditioning.rows(rows), deep)
        self._run.deep = step.deep
        sample = (step.output if kind.guided else step.output.repeat(2, 1, 1, 1)).to(self.dtype)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


@torch.no_grad()
def _encode(pipe: Any, negative: str, prompt: str) -> TextEmbeddings:
    columns = []
    for index in (0, 1):
        states, negative_states, mask, negative_mask = pipe.encode_prompt(
            prompt, negative_prompt=negative, text_encoder_index=index
        )
        columns += [torch.cat([negative_states, states]), torch.cat([negative_mask, mask])]
    return TextEmbeddings(*columns)
