"""hydit's DiT in the place of diffusers' `QwenImageTransformer2DModel`, and the stock pipelines for benchmarks."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from diffusers import QwenImageEditPlusPipeline, QwenImagePipeline, QwenImageTransformer2DModel
from torch import Tensor

from hydit.errors import InputError
from hydit.families.common.dit import PURE_NOISE
from hydit.families.common.drop_in import BlockTransformer, reply
from hydit.families.qwen_image_1.dit import PATCH, PATCH_VALUES, Architecture, EncodedPrompt, QwenImage1Checkpoint
from hydit.request.settings import Settings


class Transformer(BlockTransformer):
    checkpoint_class = QwenImage1Checkpoint
    stock_class = QwenImageTransformer2DModel
    pipelines = (
        "QwenImagePipeline",
        "QwenImageImg2ImgPipeline",
        "QwenImageInpaintPipeline",
        "QwenImageEditPlusPipeline",
    )
    _pipeline: Callable[[], Any] = staticmethod(lambda: None)

    @classmethod
    def in_place_of(cls, pipe: Any, stock: Any, settings: Settings) -> Self:
        """The pipeline's scheduler tells all timesteps of a run, whose modulations are then worked out together."""
        transformer = super().in_place_of(pipe, stock, settings)
        transformer._pipeline = weakref.ref(pipe)
        return transformer

    @staticmethod
    def config_of(arch: Architecture) -> dict[str, Any]:
        return {
            **QwenImage1Checkpoint.fixed_config,
            "in_channels": PATCH_VALUES,
            "num_layers": arch.depth,
            "num_attention_heads": arch.heads,
            "joint_attention_dim": arch.text_dim,
            "zero_cond_t": arch.zero_cond_t,
        }

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        img_shapes: Sequence[Sequence[tuple[int, int, int]]],
        encoder_hidden_states_mask: Tensor | None = None,
        guidance: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        """It returns the new picture's tokens alone."""
        if any(frames != 1 for frames, _, _ in img_shapes[0]):
            raise InputError("img_shapes has several frames, and hydit draws pictures; give one")
        text = encoder_hidden_states
        mask = text.new_ones(text.shape[:2]) if encoder_hidden_states_mask is None else encoder_hidden_states_mask
        grids = [shape[1:] for shape in img_shapes[0]]
        parts = hidden_states.mT.split([height * width for height, width in grids], dim=2)
        unpacked = (
            torch.pixel_shuffle(part.unflatten(2, grid), PATCH) for part, grid in zip(parts, grids, strict=True)
        )
        latents, *references = unpacked

        def states() -> list[EncodedPrompt]:
            samples = zip(text, mask.bool(), *references, strict=True)
            return [EncodedPrompt(own[seen], others, self.config.zero_cond_t) for own, seen, *others in samples]

        pipe = self._pipeline()
        coming = pipe.scheduler.timesteps.to(timestep.dtype) / PURE_NOISE if pipe else timestep
        velocity = self.velocity(latents, timestep, [text, mask, *references], states, None, coming)
        return reply(torch.pixel_unshuffle(velocity, PATCH).flatten(2).mT, return_dict)


class StockPipelines(QwenImagePipeline):
    """In diffusers an edit takes another pipeline, which needs torchvision."""

    @cached_property
    def _editor(self) -> Any:
        from transformers import Qwen2VLImageProcessor, Qwen2VLProcessor, Qwen2VLVideoProcessor

        processor = Qwen2VLProcessor(Qwen2VLImageProcessor(), self.tokenizer, Qwen2VLVideoProcessor())
        editor = QwenImageEditPlusPipeline(**self.components, processor=processor)
        editor.set_progress_bar_config(disable=True)
        return editor

    def __call__(self, **arguments: Any) -> Any:
        return self._editor(**arguments) if "image" in arguments else super().__call__(**arguments)
