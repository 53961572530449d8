"""What the stand-ins for diffusers' transformers share. A family's subclass adds the stock model's `forward`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from hydit.errors import InputError
from hydit.families.single_stream.checkpoint import StreamCheckpoint
from hydit.families.single_stream.hosted import HostedStreamDiT
from hydit.integrations.diffusers.placed import host_state, stock_model
from hydit.integrations.diffusers.transformer import HostedTransformer
from hydit.request.settings import Settings
from hydit.stages.layers import Weights
from hydit.weights.checkpoint import Checkpoint


class StreamTransformer(HostedTransformer, ModelMixin, ConfigMixin):
    """For inference only. It follows `.to()`, and sets its backend up again at the next call."""

    config_name = "config.json"
    hosted: HostedStreamDiT
    checkpoint_class: ClassVar[type[StreamCheckpoint]]
    stock_class: ClassVar[type]
    pipelines: ClassVar[tuple[str, ...]]
    """The names of diffusers' pipelines that it runs in."""

    def __init__(self, state: Weights, source: str, settings: Settings) -> None:
        """`state` has diffusers' names, and `source` says where it came from. It starts on the CPU, in float32."""
        super().__init__()
        checkpoint = self.checkpoint_class.from_state(state, source)
        ConfigMixin.register_to_config(self, **self.config_of(checkpoint.arch))
        self.place(torch.device("cpu"), torch.float32)
        self.hold(state)
        self.host(HostedStreamDiT(checkpoint, settings))

    @staticmethod
    def config_of(arch: Any) -> Mapping[str, Any]:
        """Return the stock model's config for an architecture."""
        raise NotImplementedError

    @classmethod
    def in_place_of(cls, pipe: Any, stock: Any, settings: Settings) -> Self:
        """Return what takes the place of the pipeline's `stock` transformer."""
        if {one.__name__ for one in type(pipe).__mro__}.isdisjoint(cls.pipelines):
            raise InputError(f"hydit does not run a {type(pipe).__name__}; use one of {', '.join(cls.pipelines)}")
        for name, layer in stock.named_modules():
            if hasattr(layer, "processor") and type(layer.processor).__module__ != cls.stock_class.__module__:
                kind = type(layer.processor).__name__
                raise InputError(
                    f"the processor of {name} is a {kind}, and hydit runs only the stock one; set that back"
                )
        state = stock.state_dict() if isinstance(stock, cls) else host_state(stock, "pipe.transformer")
        transformer = cls(state, "pipe.transformer", settings)
        transformer.hosted.checkpoint.require_config(stock.config, "pipe.transformer")
        transformer.place(stock.device, stock.dtype)
        return transformer

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, source: str, settings: Settings) -> Self:
        """The tensors are copied, since their file may be saved anew. For a GPU they are kept in bf16."""
        is_wide = settings.precision == "fp32" or not torch.cuda.is_available()
        dtype = torch.float32 if is_wide else torch.bfloat16
        weights = {name: tensor.to(dtype, copy=True) for name, tensor in checkpoint.weights.items()}
        return cls(cls.checkpoint_class.namings[0].state(weights), source, settings)

    @staticmethod
    def blocks_to_compile(stock: Any) -> list[torch.nn.Module]:
        """Return the blocks of diffusers' own transformer."""
        return list(stock.transformer_blocks)

    def take_state(self, state: Weights) -> None:
        self.unload()
        self.hosted.checkpoint = self.checkpoint_class.from_state(state, "the state dict")

    def stock(self) -> Any:
        return stock_model(self.stock_class, self.config, self.state_dict(), self.device, self.dtype)

    def velocity(self, latents: torch.Tensor, *arguments: Any) -> torch.Tensor:
        """Take the arguments of `HostedStreamDiT.velocity`."""
        self.follow_state()
        return self.hosted.velocity(latents.to(self.device, self.dtype), *arguments)


def reply(sample: Any, return_dict: bool) -> Any:
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)
