"""From a prompt to the hidden states of BERT and mT5."""

import logging
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from hydit.errors import InputError, NonFiniteError
from hydit.model.architecture import Architecture
from hydit.model.conditioning import Text
from hydit.weights.locate import ModelFiles
from hydit.weights.pretrained import load_pretrained, reading

log = logging.getLogger(__name__)

CACHED_PROMPTS = 32  # 1.2 MB each with the released encoders.
PAD, T5_END = 0, 1

Tokenize = Callable[[str], list[int]]


def bert_tokenizer(folder: Path) -> Tokenize:
    from transformers import BertTokenizer

    with reading(folder):
        tokenizer = BertTokenizer.from_pretrained(folder, local_files_only=True)
    return lambda text: tokenizer(text, verbose=False, split_special_tokens=True).input_ids


def t5_tokenizer(folder: Path) -> Tokenize:
    """SentencePiece itself where possible: transformers 5 drops the byte pieces that spell rare characters."""
    with reading(folder):
        if (folder / "spiece.model").is_file():
            from sentencepiece import SentencePieceProcessor

            pieces = SentencePieceProcessor(model_proto=(folder / "spiece.model").read_bytes())
            return lambda text: [*pieces.encode(text), T5_END]

        from transformers import T5Tokenizer

        tokenizer = T5Tokenizer.from_pretrained(folder, local_files_only=True)
        return lambda text: tokenizer(text, verbose=False, split_special_tokens=True).input_ids


def fit(ids: list[int], length: int) -> tuple[Tensor, Tensor]:
    """Ids and mask, [1, length]. A cut keeps the closing token."""
    kept = ids[:-1][: length - 1] + ids[-1:]
    return torch.tensor([kept + [PAD] * (length - len(kept))]), torch.arange(length)[None] < len(kept)


class TextEncoders:
    def __init__(self, files: ModelFiles, arch: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import BertModel, T5EncoderModel

        root, layout = files.root, files.layout
        self.arch, self.device = arch, device
        self._bert_ids = bert_tokenizer(root / layout.bert_tokenizer)
        self._t5_ids = t5_tokenizer(root / layout.t5_tokenizer)
        self._bert = load_pretrained(BertModel, root / layout.bert, dtype=dtype, add_pooling_layer=False)
        self._t5 = load_pretrained(T5EncoderModel, root / layout.t5, dtype=dtype)
        widths = self._bert.config.hidden_size, self._t5.config.d_model
        if widths != (arch.bert_width, arch.t5_width):
            raise InputError(
                f"the encoders in {root} are {widths[0]} and {widths[1]} wide, and {files.dit} needs "
                f"{arch.bert_width} and {arch.t5_width}; give the --model-root that this DiT belongs to"
            )
        # mT5's table is 1 GB, of which a prompt reads 256 rows, so it stays on the host.
        self._t5_table = self._t5.get_input_embeddings()
        self._t5.set_input_embeddings(None)
        # One allocation, freed at once, for PyTorch to cut the weights from. Piecemeal, it rounds away 0.3 GB.
        torch.empty(self._bert.num_parameters() + self._t5.num_parameters(), dtype=dtype, device=device)
        self._bert.to(device)
        self._t5.to(device, dtype)  # All of it, as upstream does. transformers would keep 1 GB in float32.
        self._cached = lru_cache(CACHED_PROMPTS)(self._encode)

    def __call__(self, *prompts: str) -> Text:
        """One row for each prompt. Each is encoded alone, so that its states do not depend on the others."""
        for prompt in prompts:
            self._warn_if_cut(prompt)
        return Text(*map(torch.cat, zip(*map(self._cached, prompts), strict=True)))

    def _warn_if_cut(self, prompt: str) -> None:
        encoders = ("BERT", self._bert_ids, self.arch.bert_length), ("mT5", self._t5_ids, self.arch.t5_length)
        for name, tokenize, limit in encoders:
            if (count := len(tokenize(prompt))) > limit:
                log.warning("%s reads only %d of the %d tokens of %r...", name, limit, count, prompt[:30])

    @torch.no_grad()
    def _encode(self, prompt: str) -> Text:
        bert_ids, bert_mask = (t.to(self.device) for t in fit(self._bert_ids(prompt), self.arch.bert_length))
        t5_ids, t5_mask = fit(self._t5_ids(prompt), self.arch.t5_length)
        t5_rows, t5_mask = self._t5_table(t5_ids).to(self.device), t5_mask.to(self.device)
        bert = self._bert(bert_ids, attention_mask=bert_mask).last_hidden_state
        t5 = self._t5(inputs_embeds=t5_rows, attention_mask=t5_mask).last_hidden_state
        if not (bert.isfinite().all() and t5.isfinite().all()):
            raise NonFiniteError("a text encoder gave a NaN or an infinity; try --precision bf16")
        return Text(bert, bert_mask, t5, t5_mask)
