"""Qwen's language models as text encoders, from transformers' folders, ComfyUI's files or llama.cpp's."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hydit.backends.attention import without_plans
from hydit.catalog.configs import require_size_of
from hydit.catalog.layout import ENCODER_WEIGHTS, first_file, under
from hydit.components.chat import tokenize_in_template
from hydit.components.encoder_weights import EncoderWeights
from hydit.components.text_encoder import EncoderGraphs
from hydit.components.vae import FullVae
from hydit.errors import InputError, NonFiniteError
from hydit.families.common import ENCODER
from hydit.families.common.dit import BlockDiT
from hydit.families.common.qwen_configs import TABLE, without_llama_cpps_names
from hydit.host.links import real_path
from hydit.host.records import read_json
from hydit.host.stamps import require_not_rewritten
from hydit.messages import Message
from hydit.models.adapters import AdapterFiles
from hydit.pipeline.loaded_model import Conditioner, ModelConfig
from hydit.prompts import bare, warn_if_cut
from hydit.request.request import Job
from hydit.stages.layers import Weights
from hydit.weights.checkpoint import read_state, require_shapes
from hydit.weights.lora import Update, Updates, merged
from hydit.weights.pretrained import reading, require_plain_folder
from hydit.weights.quantized import Dequantized

PADDING = 128
"""On a GPU a prompt is padded to a multiple of this. cuBLAS takes 30 ms or more to choose kernels for a new length."""
VISION = "visual."


class _HostTable(torch.nn.Module):
    """An embedding table that stays on the host, since a prompt reads few of its rows."""

    def __init__(self, table: Tensor, device: torch.device) -> None:
        super().__init__()
        self._own = table
        self._table = table
        self._device = device

    def change(self, updates: Sequence[Update]) -> None:
        self._table = merged(self._own, updates).to(self._own.dtype) if updates else self._own

    def forward(self, ids: Tensor) -> Tensor:
        return self._table[ids.cpu()].to(self._device)


class QwenConditioner(Conditioner):
    """A family's subclass makes an `empty_model`, trims it, gives it to `place_language_model`, and has `encode`.

    Nothing warms it up, since the choice of attention kernels holds for every thread.
    """

    graph_lengths: Sequence[int] = range(5 * PADDING, 0, -PADDING)
    """The longest is first, so that the others fit in its memory."""
    cached_prompts = 8  # Each takes at most 32 MB.
    padding_position: int | None = None
    """The one position of all padding, where that does not count on."""

    def __init__(self, config: ModelConfig) -> None:
        from transformers import Qwen2Tokenizer

        self.config = config
        self.weights: list[EncoderWeights] = []
        self._updates: Updates = {}
        self._cached_states = lru_cache(self.cached_prompts)(self._run)
        files = config.files
        (self.folder,) = (files.root / name for name in files.layout.encoders)
        (self.vocabulary,) = (files.root / name for name in files.layout.tokenizers)
        with reading(self.vocabulary):
            self.tokenizer = Qwen2Tokenizer.from_pretrained(self.vocabulary, local_files_only=True)
        require_plain_folder(self.folder)
        file = first_file(self.folder, ENCODER_WEIGHTS)
        assert file is not None
        self.file = real_path(file)
        self._state = {without_llama_cpps_names(name): tensor for name, tensor in read_state(file).items()}

    @abstractmethod
    def encode(self, prompt: str) -> Any:
        """Return the prompt as the DiT's `condition` takes it."""

    def condition(self, job: Job, dit: BlockDiT, adapters: AdapterFiles, vae: FullVae) -> Any:
        shape = self.config.files.family.vae.latent_shape(job.size)
        conditioning = dit.condition(self.encode_all(tuple(map(bare, job.prompts)), job, vae), shape)
        return conditioning.select_samples(
            torch.arange(len(job.prompts), device=dit.device).repeat_interleave(job.images)
        )

    def change(self, updates: Mapping[str, Updates]) -> None:
        """A layer after the last that the DiT reads is not loaded, and its updates change nothing."""
        wanted = {name.removeprefix("language_model."): own for name, own in updates.get(ENCODER, {}).items()}
        if wanted or self._updates:
            self._cached_states.cache_clear()
            self._updates = {**self._updates, **wanted}  # So that a failure is mended by the next call.
            self._language_model.get_input_embeddings().change(wanted.get(TABLE, ()))
            for weights, own in zip(self.weights, (wanted, under(VISION, wanted)), strict=False):
                weights.change(own)
            self._updates = wanted

    def encode_all(self, prompts: tuple[str, ...], job: Job, vae: FullVae) -> list[Any]:
        return list(map(self.encode, prompts))

    def require_chat_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise InputError(
                "{vocabulary} has no chat template, in which a prompt goes; give the model's own",
                vocabulary=self.vocabulary,
            )

    def empty_model(self, class_name: str) -> Any:
        """Return a model of this class of transformers', with the folder's config and no weights."""
        import transformers
        from accelerate import init_empty_weights

        model_class = getattr(transformers, class_name)
        kind = read_json(self.folder / "config.json").get("model_type")
        if kind != model_class.config_class.model_type:
            raise InputError(
                "{folder} holds a {kind!r:.40}, and the model needs a {class_name}; give its own",
                folder=self.folder,
                kind=kind,
                class_name=class_name,
            )
        with reading(self.folder), init_empty_weights(include_buffers=False):
            return model_class(model_class.config_class.from_pretrained(self.folder, local_files_only=True)).eval()

    def stored_part(self, module: Any, marker: str) -> Weights | None:
        """Return a module's weights, which `marker` is one of, or None if the file lacks that."""
        prefix = next((name.removesuffix(marker) for name in self._state if name.endswith(marker)), None)
        if prefix is None:
            return None
        stored = Dequantized(under(prefix, self._state), self.file)
        expected = {name: tuple(weight.shape) for name, weight in module.named_parameters()}
        owners = tuple({".".join(name.split(".")[:2]) + "." for name in expected})
        present = {name: shape for name, shape in stored.shapes.items() if f"{name}.".startswith(owners)}
        require_shapes(
            present, expected, Message("{file} is not the text encoder that this model takes", file=self.file)
        )
        return stored

    def place_language_model(self, model: Any, hidden_layers: Sequence[int] = ()) -> None:
        """`hidden_layers` are those of transformers' `hidden_states` that the DiT takes, if not the last alone."""
        config = self.config
        stored = self.stored_part(model, TABLE)
        if stored is None:
            raise InputError(
                "{file} is not the text encoder that this model takes: it lacks {table}", file=self.file, table=TABLE
            )
        dim = model.config.hidden_size
        require_size_of(Message("the width of the encoder"), self.folder, dim, config.checkpoint.arch.text_dim)
        model.set_input_embeddings(_HostTable(stored[TABLE].to(config.dtype), config.device))
        self.add_weights(model, stored)
        self._language_model = model
        self._hidden_layers = hidden_layers
        self._graphs = EncoderGraphs(self.weights[0])

    def place_first_layers(self, model: Any, hidden_layers: Sequence[int]) -> None:
        """Place the language model without the layers after the last of these `hidden_states`."""
        if len(model.layers) <= hidden_layers[-1]:
            raise InputError(
                "{folder} has {count} layers, and the model needs more than {needed}; give its own",
                folder=self.folder,
                count=len(model.layers),
                needed=hidden_layers[-1],
            )
        del model.layers[hidden_layers[-1] :]
        model.norm = torch.nn.Identity()
        self.place_language_model(model, hidden_layers)

    def add_vision(self, vision: Any) -> None:
        """The encoder's part for pictures is left alone until the first edit."""
        if len(self.weights) > 1:
            return
        stored = self.stored_part(vision, "patch_embed.proj.weight")
        if stored is None:
            raise InputError(
                "{file} lacks the encoder's part for pictures, which an edit needs; give a whole one", file=self.file
            )
        self.add_weights(vision, stored)

    def add_weights(self, model: Any, stored: Weights) -> None:
        """Add those of the language model, and then any of the part for pictures."""
        config = self.config
        self.weights.append(EncoderWeights(model, stored, config.stamps.components, config.device, config.dtype))
        if len(self.weights) > 1:
            self.weights[-1].change(under(VISION, self._updates))

    def ids(self, template: str, prompt: str = "") -> list[int]:
        """Return the tokens of a template, with the user's `prompt` in the place of its PLACEHOLDER."""
        return tokenize_in_template(self.tokenizer, template, prompt)

    def record_graphs(self) -> None:
        self._graphs.record(self._forward, (self._inputs([0] * length) for length in self.graph_lengths))

    def hidden_states(self, ids: Sequence[int], padded_to: int = 0) -> Tensor:
        """Return [tokens, hidden_layers, dim]. With `padded_to`, that has the states of the padding too."""
        return self._cached_states(tuple(ids), padded_to)

    @torch.no_grad()
    def _run(self, ids: Sequence[int], padded_to: int) -> Tensor:
        """Each token sees only those of the prompt before it, so further padding changes nothing."""
        (states,) = self._graphs.run(self._forward, *self._inputs(ids, padded_to))
        return self.checked(states[: padded_to or len(ids)])

    def checked(self, states: Tensor) -> Tensor:
        require_not_rewritten(self.config.stamps.components)  # The embedding table is mapped.
        if not states.isfinite().all():
            raise NonFiniteError("the text encoder gave a NaN or an infinity")
        return states

    def _inputs(self, ids: Sequence[int], padded_to: int = 0) -> tuple[Tensor, Tensor]:
        """Return the embeddings, and which of them are padding."""
        device = self.config.device
        length = padded_to or len(ids)
        length += -length % PADDING if device.type == "cuda" else 0
        padded = [*ids] + [self.tokenizer.pad_token_id] * (length - len(ids))
        is_padding = torch.arange(length, device=device) >= len(ids)
        return self._language_model.get_input_embeddings()(torch.tensor([padded])), is_padding

    def _forward(self, embeds: Tensor, is_padding: Tensor) -> tuple[Tensor]:
        """transformers takes a 4D mask as it is. Without one it would choose another kernel within a graph."""
        length = embeds.shape[1]
        hidden = torch.finfo(embeds.dtype).min
        mask = embeds.new_full((1, 1, length, length), hidden).triu(1).masked_fill_(is_padding, hidden)
        positions = None
        if self.padding_position is not None:
            positions = torch.arange(length, device=embeds.device).masked_fill_(is_padding, self.padding_position)[None]
        with without_plans():
            outputs = self._language_model(
                position_ids=positions,
                inputs_embeds=embeds,
                attention_mask=mask,
                use_cache=False,
                output_hidden_states=bool(self._hidden_layers),
            )
        states = [outputs.hidden_states[layer] for layer in self._hidden_layers] or [outputs.last_hidden_state]
        return (torch.stack(states, dim=2)[0],)


def cut_tokens(ids: list[int], limit: int, prompt: str) -> tuple[int, ...]:
    warn_if_cut("Qwen3", prompt, len(ids), limit)
    return tuple(ids[:limit])
