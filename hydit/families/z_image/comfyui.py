"""What stands in the place of ComfyUI's `NextDiT` for Z-Image, with the patches that it calls between blocks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hydit.families.common.hosted import BlockStandIn
from hydit.families.single_stream import JoinedText
from hydit.families.z_image.dit import NOISE_REFINER, padded
from hydit.stages.layers import Weights
from hydit.stages.stage import Outputs, Runner, Stage

MAIN_BLOCKS = "double_block"


class _PatchedRunner:
    """It runs one step's blocks, in their order, and hands each one's tokens to the patches as ComfyUI does."""

    def __init__(
        self,
        hosted: Any,
        options: dict[str, Any],
        text_len: int,
        run: Runner,
        latents: Tensor,
        timestep: Tensor,
        conditioning: JoinedText,
    ) -> None:
        dit = hosted.loaded.dit
        self._run = run
        self._options = options
        self._arch = dit.arch
        self._dtype = latents.dtype
        self._text = conditioning.text[:, :text_len]
        self._image_len = conditioning.cos.shape[1] - conditioning.text.shape[1]
        cos, sin = (table[:, : self._image_len, None] for table in (conditioning.cos, conditioning.sin))
        self._shared = {
            "pe": torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2)),
            "vec": dit.time_embedding(timestep).to(self._dtype),
            "x": latents,
            "transformer_options": options,
        }
        self._calls = 0
        self._first_input = latents

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
        is_refiner = self._calls < self._arch.refiner_depth
        index = self._calls if is_refiner else self._calls - self._arch.refiner_depth
        self._calls += 1
        if index == 0:
            self._first_input = inputs[0][:, : self._image_len].to(self._dtype)
        (x,) = self._run(stage, weights, *inputs)
        image = x[:, : self._image_len]
        text = self._text.clone() if is_refiner else x[:, self._image_len :][:, : self._text.shape[1]]
        if not is_refiner:
            self._options.update(total_blocks=self._arch.depth, block_type="double", block_index=index)
        place = {"block_index": index, **({"block_type": NOISE_REFINER} if is_refiner else {})}
        for patch in self._options["patches"].get(NOISE_REFINER if is_refiner else MAIN_BLOCKS, ()):
            given = {"img": image.to(self._dtype), "txt": text.to(self._dtype)}
            with torch.inference_mode():  # ComfyUI made the patch's own tensors in that mode.
                result = given | patch({**given, "img_input": self._first_input, **self._shared, **place})
            image.copy_(result["img"])
            text.copy_(result["txt"])
        return (x,)


class DiffusionModel(BlockStandIn):
    patch_kinds = (NOISE_REFINER, MAIN_BLOCKS)
    refused_options = ("rope_options",)

    def forward(self, x: Tensor, timesteps: Tensor, context: Tensor, **others: Any) -> Tensor:
        options = others.get("transformer_options", {})
        is_patched = any(map(options.get("patches", {}).get, self.patch_kinds))
        wrap_runner = partial(_PatchedRunner, self.hosted, options, padded(context.shape[1])) if is_patched else None
        return self.velocity(x, timesteps, context, others, wrap_runner)
