"""A prompt as Krea 2 takes it: twelve layers of Qwen3-VL's language model, after a system prompt."""

import torch
from torch import Tensor

from hydit.catalog.configs import require_settings
from hydit.components.chat import PLACEHOLDER
from hydit.errors import InputError
from hydit.families.common.encoder import QwenConditioner, cut_tokens
from hydit.families.krea2 import INDEX
from hydit.families.krea2.dit import PATCH
from hydit.families.single_stream import MAX_TEXT_TOKENS
from hydit.host.records import read_json
from hydit.messages import Message
from hydit.pipeline.loaded_model import ModelConfig

USUAL_LAYERS = tuple(range(2, 36, 3))
# The model was trained with exactly these words.
BEFORE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
AFTER = "<|im_end|>\n<|im_start|>assistant\n"
DROPPED = 34
"""The tokens of BEFORE in Qwen's tokenizer. Like diffusers, hydit drops so many whatever the tokenizer."""


class Conditioner(QwenConditioner):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        path = config.files.root / INDEX
        index = read_json(path)
        require_settings(path, index, {"patch_size": PATCH}, Message("use diffusers"))
        self._model = self.empty_model("Qwen3VLModel").language_model
        self._layers = index.get("text_encoder_select_layers") or USUAL_LAYERS
        needed = config.checkpoint.arch.text_layers
        if len(self._layers) != needed or not set(self._layers) <= set(range(len(self._model.layers))):
            raise InputError(
                "{path} must select {needed} of the encoder's layers before its last; give the model's own",
                path=path,
                needed=needed,
            )
        del self._model.layers[max(self._layers) :]
        self._model.norm = torch.nn.Identity()
        self.place_language_model(self._model, self._layers)

    def encode(self, prompt: str) -> Tensor:
        ids = self.ids(BEFORE + PLACEHOLDER, prompt)
        after = self.ids(AFTER)
        kept = cut_tokens(ids[DROPPED:], MAX_TEXT_TOKENS - len(after), prompt)
        return self.hidden_states((*ids[:DROPPED], *kept, *after))[DROPPED:]
