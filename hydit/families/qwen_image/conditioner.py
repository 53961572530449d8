"""A prompt as Qwen-Image 2.1 takes it: the last layer of Qwen3-VL before its norm, with any pictures to edit."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from hydit.backends.attention import without_plans
from hydit.components.chat import PLACEHOLDER
from hydit.components.vae import FullVae
from hydit.errors import InputError
from hydit.families.common.dit import require_text_length
from hydit.families.common.encoder import QwenConditioner
from hydit.families.qwen_image import MAX_TEXT_TOKENS
from hydit.families.qwen_image.dit import TOKENS_PER_SLOT, EncodedPrompt
from hydit.pictures.colour import flattened
from hydit.pipeline.loaded_model import ModelConfig
from hydit.request.request import Job
from hydit.weights.pretrained import reading

# The model was trained with exactly these words. The DiT does not get the system's turn.
SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
USER = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
# The model's card asks for a transparent picture in these words.
TRANSPARENT = (
    "This is an RGBA image with transparency. {} The image has alpha channel and the background is transparent."
)
SLOT = "<|image_pad|>"


class Conditioner(QwenConditioner):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._model = self.empty_model("Qwen3VLModel")
        self._model.language_model.norm = torch.nn.Identity()
        self.place_language_model(self._model.language_model)

    def encode(self, prompt: str) -> EncodedPrompt:
        return self._encode(prompt, [], {})

    def encode_all(self, prompts: tuple[str, ...], job: Job, vae: FullVae) -> list[EncodedPrompt]:
        """Each picture to edit is brought to the area of the model's usual size."""
        if job.background == "transparent":
            prompts = (*prompts[:-1], TRANSPARENT.format(prompts[-1]))
        if not job.edit:
            return super().encode_all(prompts, job, vae)
        pictures = []
        for picture in job.edit:
            size = self.config.defaults.with_usual_area(picture.height, picture.width)
            pictures.append(picture.convert("RGBA").resize(size[::-1], Image.Resampling.LANCZOS))
        latents = [vae.encode(picture)[0] for picture in pictures]
        seen = self._processor(list(map(flattened, pictures)), return_tensors="pt").to(self.config.device)
        for grid, own in zip(seen["image_grid_thw"].tolist(), latents, strict=True):
            if grid[1:] != list(own.shape[1:]):
                raise InputError(
                    "the processor in {vocabulary} resizes the pictures to edit; give the model's own",
                    vocabulary=self.vocabulary,
                )
        self.add_vision(self._model.visual)
        return [self._encode(prompt, latents, seen) for prompt in prompts]

    @cached_property
    def _processor(self) -> Any:
        """`Qwen3VLProcessor` would need torchvision, for video."""
        from transformers import Qwen2VLImageProcessorPil

        with reading(self.vocabulary):
            return Qwen2VLImageProcessorPil.from_pretrained(self.vocabulary, local_files_only=True)

    def _encode(self, prompt: str, latents: Sequence[torch.Tensor], seen: Any) -> EncodedPrompt:
        require_text_length([self.ids(PLACEHOLDER, prompt)], MAX_TEXT_TOKENS)
        slots = [SLOT * (own[0].numel() // TOKENS_PER_SLOT) for own in latents]
        pictures = [f"<image{number}><|vision_start|>{own}<|vision_end|>" for number, own in enumerate(slots, 1)]
        ids = self.ids(SYSTEM + USER.format(" ".join(pictures) + PLACEHOLDER), prompt or " ")
        is_slot = torch.tensor(ids, device=self.config.device) == self.tokenizer.convert_tokens_to_ids(SLOT)
        if latents:
            input_ids = torch.tensor([ids], device=self.config.device)
            with torch.no_grad(), without_plans():
                outputs = self._model(input_ids, use_cache=False, mm_token_type_ids=is_slot[None].long(), **seen)
            states = self.checked(outputs.last_hidden_state[0])
        else:
            states = self.hidden_states(ids)[:, 0]
        dropped = len(self.ids(SYSTEM))
        return EncodedPrompt(states[dropped:], is_slot[dropped:], latents)
