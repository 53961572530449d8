"""hydit's DiT in the place of diffusers' `Flux3Transformer2DModel`, and the stock pipeline for benchmarks."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import diffusers
import torch
from torch import Tensor

from hydit.errors import InputError
from hydit.families.common.drop_in import BlockTransformer, reply, require_positions
from hydit.families.flux3 import HIDDEN_LAYERS, SHIFT
from hydit.families.flux3.dit import CHANNELS, MIN_TOKENS, Architecture, Flux3Checkpoint, Flux3DiT
from hydit.families.joint_attention import EncodedPrompt


class Transformer(BlockTransformer):
    checkpoint_class = Flux3Checkpoint
    stock_class = diffusers.Flux3Transformer2DModel
    pipelines = ("Flux3ModularPipeline",)

    @staticmethod
    def config_of(arch: Architecture) -> dict[str, Any]:
        return {
            **Flux3Checkpoint.fixed_config,
            "in_channels": CHANNELS,
            "num_layers": arch.early_depth,
            "num_single_layers": arch.depth,
            "num_attention_heads": arch.heads,
            "joint_attention_dim": len(HIDDEN_LAYERS) * arch.text_dim,
            "mlp_ratio": arch.mlp_dim / arch.dim,
            "flow_map": arch.flow_map,
        }

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        img_ids: Tensor,
        txt_ids: Tensor,
        image_cond_hidden_states: Tensor | None = None,
        image_cond_ids: Tensor | None = None,
        target_timestep: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        if (target_timestep is not None) != self.config.flow_map:
            raise InputError("the distilled FLUX 3 Klein takes a target_timestep, and the base model takes none")
        if image_cond_hidden_states is not None and image_cond_ids is not None:
            hidden_states = torch.cat([hidden_states, image_cond_hidden_states], dim=1)
            img_ids = torch.cat([img_ids, image_cond_ids])
        img_ids = img_ids.cpu()
        _, counts = img_ids[:, 3].unique_consecutive(return_counts=True)
        grids = [(int(2 * row) + 1, int(2 * column) + 1) for _, row, column, _ in img_ids[counts.cumsum(0) - 1]]
        require_positions(Flux3DiT.positions(grids, len(txt_ids)), (img_ids, txt_ids))
        if min(len(txt_ids), *counts.tolist()) < MIN_TOKENS:
            raise InputError(f"the prompt or a picture has fewer than {MIN_TOKENS} tokens; give a larger one")
        parts = hidden_states.mT.split(counts.tolist(), dim=2)
        latents, *references = (part.unflatten(2, grid) for part, grid in zip(parts, grids, strict=True))

        def states() -> list[EncodedPrompt]:
            return [EncodedPrompt(text, own) for text, *own in zip(encoder_hidden_states, *references, strict=True)]

        given = [encoder_hidden_states, *references]
        return reply(self.velocity(latents, timestep, given, states, None, target_timestep).flatten(2).mT, return_dict)

    @staticmethod
    def blocks_to_compile(stock: Any) -> list[torch.nn.Module]:
        early = (block for stack in stock.mode_blocks.values() for block in stack)
        return [*early, *stock.txt_mode_blocks, *stock.single_transformer_blocks]


class StockPipeline:
    """diffusers' modular pipeline, with as much of a plain one's interface as benchmarks use."""

    def __init__(self, modular: Any) -> None:
        self.modular = modular

    def __getattr__(self, name: str) -> Any:
        return getattr(self.modular, name)

    @classmethod
    def from_pretrained(cls, root: Path, **options: Any) -> Self:
        """The pipeline only asks its processor for the tokenizer and the template, and a real one needs torchvision."""
        from transformers import AutoTokenizer, Qwen3VLForConditionalGeneration

        transformer = diffusers.Flux3Transformer2DModel.from_pretrained(root / "transformer", **options)
        blocks = diffusers.Flux3DistilledAutoBlocks() if transformer.config.flow_map else diffusers.Flux3AutoBlocks()
        del blocks.sub_blocks["prompt_upsampler"]
        tokenizer = AutoTokenizer.from_pretrained(root / "tokenizer")
        modular = blocks.init_pipeline()
        modular.update_components(
            transformer=transformer,
            text_encoder=Qwen3VLForConditionalGeneration.from_pretrained(root / "text_encoder", **options),
            vae=diffusers.AutoencoderKLFlux2.from_pretrained(root / "vae", **options),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT),
        )
        modular.tokenizer = SimpleNamespace(tokenizer=tokenizer, apply_chat_template=tokenizer.apply_chat_template)
        return cls(modular)

    def __call__(self, callback_on_step_end: Callable[..., object], **arguments: Any) -> Any:
        scheduler = self.modular.scheduler
        take_step = scheduler.step

        def step(prediction: Tensor, timestep: Tensor, *others: Any, **options: Any) -> Any:
            result = take_step(prediction, timestep, *others, **options)
            callback_on_step_end(self, scheduler.step_index - 1, timestep, {})
            return result

        with patch.object(scheduler, "step", step):
            return SimpleNamespace(images=self.modular(**arguments, output="images"))
