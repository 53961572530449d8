"""The CUDA graphs of text encoders, and an encoder of a fixed length."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hydit.components.encoder_weights import EncoderWeights
from hydit.components.graphs import Graph, Replay, can_capture, capture
from hydit.host.stamps import Stamp, require_not_rewritten
from hydit.weights.pretrained import load_pretrained, reading

EAGER_PROMPTS = 2  # A prompt and its negative. A command that has no more would record a graph for nothing.


def load_mapped(model_class: Any, folder: Path, **options: Any) -> Any:
    """In the type of its file, whatever its config says, so that its weights are mapped and not copied."""
    with reading(folder):
        config = model_class.config_class.from_pretrained(folder, local_files_only=True)
    config.dtype = None
    return load_pretrained(model_class, folder, config=config, dtype="auto", **options)


class EncoderGraphs:
    """An encoder's forward pass. Python takes longer to launch its kernels than a GPU to run them, so graphs do it."""

    def __init__(self, weights: EncoderWeights) -> None:
        self._weights = weights
        self._moves = weights.moves
        self._graphs: dict[torch.Size, Replay] = {}

    def record(self, forward: Replay, examples: Iterable[Sequence[Tensor]]) -> None:
        """Record a graph for each of these inputs, unless there are graphs, or can be none. They share their memory."""
        if self._current() or not (self._weights.is_on_gpu and can_capture()):
            return
        # Buffers made in inference mode could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad():
            for inputs in examples:
                pool = next((graph.pool for graph in self._graphs.values() if isinstance(graph, Graph)), None)
                self._graphs[inputs[0].shape] = capture(forward, inputs, "a text encoder", pool)

    def run(self, forward: Replay, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._current().get(inputs[0].shape, forward)(*inputs)

    def _current(self) -> dict[torch.Size, Replay]:
        if self._moves != self._weights.moves:
            self._graphs = {}
            self._moves = self._weights.moves
        return self._graphs


class TextEncoder:
    """One of transformers' encoders. Its embedding table stays on the host, since a prompt reads few of its rows."""

    def __init__(self, model: Any, files: Sequence[Stamp], device: torch.device, dtype: torch.dtype) -> None:
        """The model's parameters are mapped from `files`."""
        self.model = model
        self._table = model.get_input_embeddings()
        self._files = files
        self._device = device
        self._dtype = dtype
        model.set_input_embeddings(None)
        self._prompts = 0
        self.weights = EncoderWeights(model, dict(model.named_parameters()), files, device, dtype)
        self._graphs = EncoderGraphs(self.weights)

    def __call__(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._table(ids).to(self._device, self._dtype)
        require_not_rewritten(self._files)
        mask = mask.to(self._device)
        self._prompts += 1
        with torch.cuda.device(self._device if rows.is_cuda else -1):
            if self._prompts > EAGER_PROMPTS:
                self._graphs.record(self._forward, [(rows, mask)])
            return self._graphs.run(self._forward, rows, mask)[0], mask

    def warm_up(self, length: int) -> None:
        rows = torch.zeros(1, length, self._table.embedding_dim, device=self._device, dtype=self._dtype)
        with torch.cuda.device(self._device), torch.no_grad():
            self._forward(rows, torch.ones(1, length, device=self._device, dtype=torch.bool))

    def _forward(self, rows: Tensor, mask: Tensor) -> tuple[Tensor]:
        """transformers takes a 4D mask as it is. A 2D one it reads on the host, to choose a kernel by its values."""
        length = mask.shape[1]
        bias = rows.new_zeros(1, 1, length, length)
        bias.masked_fill_(~mask, torch.finfo(rows.dtype).min)
        return (self.model(inputs_embeds=rows, attention_mask=bias).last_hidden_state.to(rows.dtype),)
