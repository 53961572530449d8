"""From a prompt to the hidden states of BERT and mT5."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hydit.adapters.lora import Update, merged
from hydit.backends.graphs import Graph
from hydit.errors import InputError, NonFiniteError
from hydit.model.architecture import Architecture, Shapes
from hydit.model.conditioning import Text
from hydit.packing import allocate_like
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


def encoder_shapes(files: ModelFiles) -> list[Shapes]:
    """The linear layers of BERT and of mT5, from their configs alone."""
    from transformers import BertModel, T5EncoderModel

    shapes = []
    for kind, folder in ((BertModel, files.root / files.layout.bert), (T5EncoderModel, files.root / files.layout.t5)):
        with reading(folder), torch.device("meta"):
            encoder = kind(kind.config_class.from_pretrained(folder, local_files_only=True)).encoder
        layers = (pair for pair in encoder.named_modules(prefix="encoder") if isinstance(pair[1], torch.nn.Linear))
        shapes.append({f"{name}.weight": tuple(layer.weight.shape) for name, layer in layers})
    return shapes


def _mapped(kind: Any, folder: Path, **options: Any) -> Any:
    """In the type of its file, whatever its config says, so that its weights are mapped and not copied."""
    with reading(folder):
        config = kind.config_class.from_pretrained(folder, local_files_only=True)
    config.dtype = None
    return load_pretrained(kind, folder, config=config, dtype="auto", **options)


def _stream(module: torch.nn.Module, device: torch.device) -> None:
    """Copy the module's own parameters to the device for each of its calls, and drop them after it."""
    hosted = dict(module.named_parameters(recurse=False))

    def send(target: torch.device | str, *_: object) -> None:
        for name, tensor in hosted.items():
            setattr(module, name, torch.nn.Parameter(tensor.to(target, non_blocking=True), requires_grad=False))

    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.to(device))
    if hosted:  # accelerate's hooks do the same, but empty PyTorch's cache after every tensor.
        module.register_forward_pre_hook(partial(send, device))
        module.register_forward_hook(partial(send, "meta"), always_call=True)
        send("meta")


class _Encoder:
    """mT5's embedding table is 1 GB, of which a prompt reads 256 rows, so the tables stay on the host."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, streamed: bool) -> None:
        """All weights get `dtype`, as upstream's do. transformers would keep 1 GB of mT5 in float32."""
        self.model, self._table, self._device, self._dtype = model, model.get_input_embeddings(), device, dtype
        model.set_input_embeddings(None)
        self._originals: dict[str, Tensor] = {}
        self._graphed = device.type == "cuda" and not streamed
        self._graph: Graph | None = None
        self._weights = dict(model.named_parameters())
        outline = {name: weight.to("meta", dtype) for name, weight in self._weights.items()}
        home, pinned = (torch.device("cpu"), device.type == "cuda") if streamed else (device, False)
        for name, place in allocate_like(outline, home, pinned):
            self._weights[name].data = place.copy_(self._weights[name])
        if not streamed:
            self.model.to(device)  # Its buffers.
            return
        for module in self.model.modules():
            _stream(module, device)

    def __call__(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Python takes longer to launch the kernels than a GPU to run them, so a graph does it."""
        rows, mask = self._table(ids).to(self._device, self._dtype), mask.to(self._device)
        if not self._graphed:
            return self._forward(rows, mask)[0], mask
        # Buffers made in inference mode could not be refilled outside it.
        with torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            self._graph = self._graph or Graph(self._forward, (rows, mask))
            return self._graph(rows, mask)[0], mask

    def _forward(self, rows: Tensor, mask: Tensor) -> tuple[Tensor]:
        """transformers takes a 4D mask as it is. A 2D one it reads on the host, to choose a kernel by its values."""
        bias = rows.new_zeros(1, 1, mask.shape[1], mask.shape[1]).masked_fill_(~mask, torch.finfo(rows.dtype).min)
        return (self.model(inputs_embeds=rows, attention_mask=bias).last_hidden_state,)

    def change(self, updates: Mapping[str, Sequence[Update]]) -> bool:
        """Returns whether any weight may differ from before."""
        self._originals |= {name: self._weights[name].to("cpu", copy=True) for name in updates - self._originals.keys()}
        changed = bool(self._originals)
        for name, original in self._originals.items():
            self._weights[name].copy_(merged(original.to(self._weights[name].device), updates.get(name, ())))
        self._originals = {name: self._originals[name] for name in updates}
        return changed


class TextEncoders:
    def __init__(
        self, files: ModelFiles, arch: Architecture, device: torch.device, dtype: torch.dtype, streamed: bool = False
    ) -> None:
        """If `streamed`, the weights stay on the host too, and visit the device a layer at a time."""
        from transformers import BertModel, T5EncoderModel

        root, layout = files.root, files.layout
        self.arch = arch
        self._bert_ids = bert_tokenizer(root / layout.bert_tokenizer)
        self._t5_ids = t5_tokenizer(root / layout.t5_tokenizer)
        bert = _mapped(BertModel, root / layout.bert, add_pooling_layer=False)
        t5 = _mapped(T5EncoderModel, root / layout.t5)
        widths = bert.config.hidden_size, t5.config.d_model
        if widths != (arch.bert_width, arch.t5_width):
            raise InputError(
                f"the encoders in {root} are {widths[0]} and {widths[1]} wide, and {files.dit} needs "
                f"{arch.bert_width} and {arch.t5_width}; give the --model-root that this DiT belongs to"
            )
        self.bert, self.t5 = (_Encoder(model, device, dtype, streamed) for model in (bert, t5))
        self._cached = lru_cache(CACHED_PROMPTS)(self._encode)

    def change(self, bert: Mapping[str, Sequence[Update]], t5: Mapping[str, Sequence[Update]]) -> None:
        """Make the weights those that were loaded, with these updates."""
        if self.bert.change(bert) | self.t5.change(t5):
            self._cached.cache_clear()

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
        bert, bert_mask = self.bert(*fit(self._bert_ids(prompt), self.arch.bert_length))
        t5, t5_mask = self.t5(*fit(self._t5_ids(prompt), self.arch.t5_length))
        if not (bert.isfinite().all() and t5.isfinite().all()):
            raise NonFiniteError("a text encoder gave a NaN or an infinity; try --precision bf16")
        return Text(bert, bert_mask, t5, t5_mask)
