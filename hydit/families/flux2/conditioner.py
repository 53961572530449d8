"""A prompt as FLUX.2 klein takes it: three layers of Qwen3, padding and all, and the latents of pictures to edit."""

from hydit.components.chat import render_chat
from hydit.components.vae import FullVae
from hydit.families.common.encoder import QwenConditioner, cut_tokens
from hydit.families.flux2 import HIDDEN_LAYERS, TEXT_LENGTH
from hydit.families.joint_attention import EncodedPrompt, reference_pictures
from hydit.pipeline.loaded_model import ModelConfig
from hydit.request.request import Job


class Conditioner(QwenConditioner):
    graph_lengths = (TEXT_LENGTH,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.require_chat_template()
        self.place_first_layers(self.empty_model("Qwen3Model"), HIDDEN_LAYERS)

    def encode(self, prompt: str) -> EncodedPrompt:
        ids = cut_tokens(self.ids(render_chat(self.tokenizer, enable_thinking=False), prompt), TEXT_LENGTH, prompt)
        return EncodedPrompt(self.hidden_states(ids, padded_to=TEXT_LENGTH).flatten(1))

    def encode_all(self, prompts: tuple[str, ...], job: Job, vae: FullVae) -> list[EncodedPrompt]:
        references = [vae.encode(picture)[0] for picture in reference_pictures(job, self.config.defaults)]
        return [self.encode(prompt)._replace(references=references) for prompt in prompts]
