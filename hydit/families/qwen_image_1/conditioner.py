"""A prompt as Qwen-Image 1 takes it: the last layer of Qwen2.5-VL, which also sees any pictures to edit."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hydit.backends.attention import without_plans
from hydit.components.chat import PLACEHOLDER
from hydit.components.vae import FullVae
from hydit.errors import require_at_most
from hydit.families.common.encoder import QwenConditioner, cut_tokens
from hydit.families.qwen_image_1 import FAMILY
from hydit.families.qwen_image_1.dit import EDIT_TEXT_LENGTHS, TEXT_LENGTHS, EncodedPrompt
from hydit.messages import Message
from hydit.pictures.colour import flattened
from hydit.pictures.fitting import fitted
from hydit.pipeline.loaded_model import ModelConfig
from hydit.request.request import Job
from hydit.request.sizes import with_area

# The models were trained with exactly these words. The DiT does not get the first tokens, up to the user's own.
DRAWING = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)
EDITING = (
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain "
    "how the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consistency with the original input where appropriate."
)
DROPPED = {DRAWING: 34, EDITING: 64}
TEMPLATE = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
SLOT = "<|image_pad|>"
SEEN_AREA = 384**2
SEEN_STEP = 32
PATCHES_PER_SLOT = 4


class Conditioner(QwenConditioner):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._system = EDITING if FAMILY.is_editor(config.files) else DRAWING
        self._model = self.empty_model("Qwen2_5_VLModel")
        self._model.config.image_token_id = self.tokenizer.convert_tokens_to_ids(SLOT)
        self.place_language_model(self._model.language_model)

    def encode(self, prompt: str) -> EncodedPrompt:
        dropped = DROPPED[self._system]
        ids = self.ids(TEMPLATE.format(self._system, PLACEHOLDER), prompt)
        kept = (*ids[:dropped], *cut_tokens(ids[dropped:], TEXT_LENGTHS[-1], prompt))
        return EncodedPrompt(self.hidden_states(kept)[dropped:, 0])

    def encode_all(self, prompts: tuple[str, ...], job: Job, vae: FullVae) -> list[EncodedPrompt]:
        """The encoder sees each picture small, and the DiT sees its latents."""
        if not job.edit:
            return super().encode_all(prompts, job, vae)
        from transformers import Qwen2VLImageProcessorPil

        pictures = list(map(flattened, job.edit))
        sizes = (with_area(SEEN_AREA, picture.height, picture.width, SEEN_STEP) for picture in pictures)
        small = [one.resize(size[::-1], Image.Resampling.LANCZOS) for one, size in zip(pictures, sizes, strict=True)]
        seen = Qwen2VLImageProcessorPil()(small, return_tensors="pt").to(self.config.device)
        self.add_vision(self._model.visual)
        states = [self._with_pictures(prompt, seen) for prompt in prompts]

        references = []
        for index, (picture, size) in enumerate(zip(pictures, job.edited_sizes(self.config.defaults), strict=True)):
            fit = job.fit if index == 0 and job.is_masked_edit else "resize"
            references.append(vae.encode(fitted(picture, size, fit))[0])
        return [EncodedPrompt(own, references, self.config.checkpoint.arch.zero_cond_t) for own in states]

    @torch.no_grad()
    def _with_pictures(self, prompt: str, seen: Any) -> Tensor:
        """As diffusers does, this gives no `mm_token_type_ids`, so that the pictures' tokens are counted like text."""
        grids: Sequence[Sequence[int]] = seen["image_grid_thw"].tolist()
        slots = (SLOT * (math.prod(grid) // PATCHES_PER_SLOT) for grid in grids)
        pictures = "".join(
            f"Picture {number}: <|vision_start|>{own}<|vision_end|>" for number, own in enumerate(slots, 1)
        )
        ids = self.ids(TEMPLATE.format(EDITING, pictures + PLACEHOLDER), prompt)
        dropped = DROPPED[EDITING]
        require_at_most(
            Message("the token count of the prompt with its pictures"),
            len(ids) - dropped,
            EDIT_TEXT_LENGTHS[-1],
            Message("shorten it, or give fewer pictures, of which each takes about 200"),
        )
        with without_plans():
            outputs = self._model(torch.tensor([ids], device=self.config.device), use_cache=False, **seen)
        return self.checked(outputs.last_hidden_state[0, dropped:])
