"""A prompt as Z-Image takes it: the last layer but one of Qwen3, on a user's turn of a chat."""

import torch
from torch import Tensor

from hydit.components.chat import render_chat
from hydit.families.common.encoder import QwenConditioner, cut_tokens
from hydit.families.single_stream import MAX_TEXT_TOKENS
from hydit.pipeline.loaded_model import ModelConfig


class Conditioner(QwenConditioner):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.require_chat_template()
        self._model = self.empty_model("Qwen3Model")
        del self._model.layers[-1]
        self._model.norm = torch.nn.Identity()
        self.place_language_model(self._model)

    def tokens(self, prompt: str) -> list[int]:
        return self.ids(render_chat(self.tokenizer, enable_thinking=True), prompt)

    def encode(self, prompt: str) -> Tensor:
        return self.hidden_states(cut_tokens(self.tokens(prompt), MAX_TEXT_TOKENS, prompt))[:, 0]
