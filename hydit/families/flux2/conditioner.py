"""A prompt as FLUX.2 klein takes it: three layers of Qwen3, padding and all, and the latents of pictures to edit."""

import torch
from PIL import Image

from hydit.components.chat import render_chat
from hydit.components.vae import FullVae
from hydit.errors import InputError
from hydit.families.common.encoder import QwenConditioner, cut_tokens
from hydit.families.flux2 import HIDDEN_LAYERS, TEXT_LENGTH
from hydit.families.joint_attention import EncodedPrompt
from hydit.pictures.colour import flattened
from hydit.pictures.fitting import fitted
from hydit.pipeline.loaded_model import ModelConfig
from hydit.request.request import Job
from hydit.request.sizes import Size


class Conditioner(QwenConditioner):
    graph_lengths = (TEXT_LENGTH,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.require_chat_template()
        model = self.empty_model("Qwen3Model")
        if len(model.layers) <= HIDDEN_LAYERS[-1]:
            raise InputError(
                "{folder} has {count} layers, and the model needs more than {needed}; give its own",
                folder=self.folder,
                count=len(model.layers),
                needed=HIDDEN_LAYERS[-1],
            )
        del model.layers[HIDDEN_LAYERS[-1] :]
        model.norm = torch.nn.Identity()
        self.place_language_model(model, HIDDEN_LAYERS)

    def encode(self, prompt: str) -> EncodedPrompt:
        ids = cut_tokens(self.ids(render_chat(self.tokenizer, enable_thinking=False), prompt), TEXT_LENGTH, prompt)
        return EncodedPrompt(self.hidden_states(ids, padded_to=TEXT_LENGTH).flatten(1))

    def encode_all(self, prompts: tuple[str, ...], job: Job, vae: FullVae) -> list[EncodedPrompt]:
        references = []
        for index, (picture, size) in enumerate(zip(job.edit, job.edited_sizes(self.config.defaults), strict=True)):
            opaque = flattened(picture)
            is_masked = index == 0 and job.is_masked_edit
            references.append(
                vae.encode(fitted(opaque, size, job.fit) if is_masked else self._cropped(opaque, size))[0]
            )
        return [self.encode(prompt)._replace(references=references) for prompt in prompts]

    def _cropped(self, picture: Image.Image, size: Size) -> Image.Image:
        """Return the middle of the picture, once it is no larger than the usual area."""
        height, width = self.config.defaults.within_usual_area(picture.height, picture.width)
        top = (height - size[0]) // 2
        left = (width - size[1]) // 2
        shrunk = picture.resize((width, height), Image.Resampling.LANCZOS)
        return shrunk.crop((left, top, left + size[1], top + size[0]))
