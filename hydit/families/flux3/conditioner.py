"""A prompt as FLUX 3 Klein takes it: eight layers of Qwen3-VL with their padding, and any pictures to edit."""

from hydit.components.chat import PLACEHOLDER
from hydit.components.vae import FullVae
from hydit.families.common.encoder import QwenConditioner, cut_tokens
from hydit.families.flux3 import HIDDEN_LAYERS, TEXT_LENGTHS, TEXT_MULTIPLE
from hydit.families.joint_attention import EncodedPrompt, reference_pictures
from hydit.pipeline.loaded_model import ModelConfig
from hydit.request.request import Job

TEMPLATE = f"<|im_start|>user\n{PLACEHOLDER}<|im_end|>\n<|im_start|>assistant\n"


class Conditioner(QwenConditioner):
    cached_prompts = 2  # Each takes up to 170 MB.
    padding_position = 1

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.place_first_layers(self.empty_model("Qwen3VLModel").language_model, HIDDEN_LAYERS)

    def encode(self, prompt: str) -> EncodedPrompt:
        ids = cut_tokens(self.ids(TEMPLATE, prompt), TEXT_LENGTHS[-1], prompt)
        return EncodedPrompt(self.hidden_states(ids, padded_to=len(ids) + -len(ids) % TEXT_MULTIPLE).flatten(1))

    def encode_all(self, prompts: tuple[str, ...], job: Job, vae: FullVae) -> list[EncodedPrompt]:
        references = [vae.encode(picture)[0] for picture in reference_pictures(job, self.config.defaults)]
        return [self.encode(prompt)._replace(references=references) for prompt in prompts]
