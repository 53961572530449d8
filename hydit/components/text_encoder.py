"""A text encoder on the device, or streamed to it, and its CUDA graph."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hydit.components.graphs import Replay, can_capture, capture
from hydit.components.memory import allocate_like
from hydit.host.devices import can_pin
from hydit.stages.layers import Weights
from hydit.weights.pretrained import load_pretrained, reading

MOST_PINNED = 8e9  # Bytes of a streamed encoder. A copy of a larger one would not fit in most hosts.
EAGER_PROMPTS = 2  # A prompt and its negative. A command that has no more would record a graph for nothing.


def load_mapped(model_class: Any, folder: Path, **options: Any) -> Any:
    """In the type of its file, whatever its config says, so that its weights are mapped and not copied."""
    with reading(folder):
        config = model_class.config_class.from_pretrained(folder, local_files_only=True)
    config.dtype = None
    return load_pretrained(model_class, folder, config=config, dtype="auto", **options)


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


def place_encoder(model: Any, stored: Weights, device: torch.device, dtype: torch.dtype, streamed: bool) -> Weights:
    """Give a model the `stored` weights in `dtype`, reading one at a time, and return its new parameters.

    If `streamed`, they stay on the host, and visit the device a layer at a time.
    """
    templates = {name: weight.to("meta", dtype) for name, weight in model.named_parameters()}
    home = torch.device("cpu") if streamed else device
    if streamed and sum(template.nbytes for template in templates.values()) > MOST_PINNED:
        placed = ((name, stored[name].to(dtype)) for name in templates)  # They stay mapped if they have that type.
    else:
        places = allocate_like(templates, home, pinned=streamed and can_pin(device))
        placed = ((name, place.copy_(stored[name])) for name, place in places)
    for name, tensor in placed:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(tensor, requires_grad=False))
    weights = dict(model.named_parameters())
    if streamed:
        for module in model.modules():
            _stream(module, device)
    else:
        model.to(device)  # Its buffers.
    return weights


class TextEncoder:
    """One of transformers' encoders. Its embedding table stays on the host, since a prompt reads few of its rows."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, streamed: bool) -> None:
        """The last three arguments are those of `place_encoder`."""
        self.model = model
        self._table = model.get_input_embeddings()
        self._device = device
        self._dtype = dtype
        model.set_input_embeddings(None)
        self._graphed = device.type == "cuda" and not streamed and can_capture()
        self._prompts = 0
        self._graph: Replay | None = None
        self.weights = place_encoder(model, dict(model.named_parameters()), device, dtype, streamed)

    def __call__(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Python takes longer to launch the kernels than a GPU to run them, so a graph does it."""
        rows = self._table(ids).to(self._device, self._dtype)
        mask = mask.to(self._device)
        self._prompts += 1
        if not self._graphed or self._prompts <= EAGER_PROMPTS:
            return self._forward(rows, mask)[0], mask
        # Buffers made in inference mode could not be refilled outside it.
        with torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            self._graph = self._graph or capture(self._forward, (rows, mask), "a text encoder")
            return self._graph(rows, mask)[0], mask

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
