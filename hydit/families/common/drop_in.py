"""What the stand-ins for diffusers' transformers share. A family's subclass adds the stock model's `forward`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput

from hydit.errors import InputError
from hydit.families.common.checkpoint import BlockCheckpoint
from hydit.families.common.hosted import HostedBlockDiT
from hydit.integrations.diffusers.placed import host_state
from hydit.integrations.diffusers.transformer import HostedTransformer
from hydit.request.settings import Settings
from hydit.stages.layers import Weights
from hydit.weights.checkpoint import Checkpoint


class BlockTransformer(HostedTransformer):
    hosted: HostedBlockDiT
    checkpoint_class: ClassVar[type[BlockCheckpoint]]
    pipelines: ClassVar[tuple[str, ...]]
    """The names of diffusers' pipelines that it runs in."""

    def __init__(self, state: Weights, source: str, settings: Settings, config: Mapping[str, Any]) -> None:
        """`config` is that of the stock model."""
        checkpoint = self.checkpoint_class.from_state(state, source).configured(config)
        super().__init__(state, HostedBlockDiT(checkpoint, settings))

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
        transformer = cls(state, "pipe.transformer", settings, stock.config)
        transformer.hosted.checkpoint.require_config(stock.config, "pipe.transformer")
        transformer.place(stock.device, stock.dtype)
        return transformer

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, source: str, settings: Settings) -> Self:
        """The tensors are copied, since their file may be saved anew. For a GPU they are kept in bf16."""
        is_wide = settings.precision == "fp32" or not torch.cuda.is_available()
        dtype = torch.float32 if is_wide else torch.bfloat16
        weights = {name: tensor.to(dtype, copy=True) for name, tensor in checkpoint.weights.items()}
        return cls(cls.checkpoint_class.namings[0].state(weights), source, settings, cls.config_of(checkpoint.arch))

    @staticmethod
    def blocks_to_compile(stock: Any) -> list[torch.nn.Module]:
        """Return the blocks of diffusers' own transformer."""
        return list(stock.transformer_blocks)

    def cache_context(self, name: str, **place_in_loop: object) -> AbstractContextManager[None]:
        """Some pipelines announce each call to diffusers' caches, of which this model has none."""
        return nullcontext()

    def velocity(self, latents: torch.Tensor, *arguments: Any) -> torch.Tensor:
        """Take the arguments of `HostedBlockDiT.velocity`."""
        self.follow_state()
        return self.hosted.velocity(latents.to(self.device, self.dtype), *arguments)


def require_positions(usual: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> None:
    if not all(torch.equal(ours.float(), ids.cpu().float()) for ours, ids in zip(usual, given, strict=True)):
        raise InputError("the ids of the tokens are not those that diffusers' pipelines make, and hydit runs no others")


def reply(sample: Any, return_dict: bool) -> Any:
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)
