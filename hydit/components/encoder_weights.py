"""A text encoder's weights, each layer of which lies on the device, on the host, or only in its file."""

import math
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hydit.components.memory import CPU, allocate_like, slab_bytes
from hydit.host.devices import can_pin, synchronize, upload
from hydit.host.stamps import Stamp, require_not_rewritten
from hydit.stages.layers import Weights
from hydit.weights.lora import Updates, merged
from hydit.weights.quantized import Dequantized

DEVICE = "device"
HOST = "host"
FILE = "file"
_LAYER = re.compile(r"(.*?\.[0-9]+\.)?")


class EncoderWeights:
    """A weight that is not on the device visits it for each call of its module. All begin in the file."""

    def __init__(
        self, model: Any, stored: Weights, files: Sequence[Stamp], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`stored` has a tensor for each of the model's parameters, mapped from `files`."""
        self._model = model
        self._stored = stored
        self._files = files
        self._device = device
        self._dtype = dtype
        self._updates: Updates = {}
        self._absent = torch.empty(0, device=device, dtype=dtype)  # Models ask their weights for the device and type.
        self.layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        """Meta tensors of each layer's weights."""
        for name, weight in model.named_parameters():
            self.layers[_LAYER.findall(name)[0]][name] = weight.to("meta", dtype)
        self.places = dict.fromkeys(self.layers, FILE)
        self._held: dict[str, Tensor] = {}
        self.moves = 0
        """How often a layer has moved. A CUDA graph of the model holds only as long as this does."""
        for prefix, module in model.named_modules():
            self._hook(module, f"{prefix}." if prefix else "")

    @property
    def is_on_device(self) -> bool:
        return set(self.places.values()) <= {DEVICE}

    @property
    def is_on_gpu(self) -> bool:
        return self.is_on_device and self._device.type == "cuda"

    def bytes_at(self, place: str) -> int:
        return sum(slab_bytes(self.layers[layer].values()) for layer, own in self.places.items() if own == place)

    @torch.no_grad()
    def move(self, layer: str, place: str) -> None:
        templates = self.layers[layer]
        synchronize(self._device)
        self.moves += 1
        with torch.inference_mode(False):
            moved = {}
            if place != FILE:
                is_pinned = place == HOST and can_pin(self._device)
                moved = allocate_like(templates, self._device if place == DEVICE else CPU, is_pinned)
            for name, tensor in moved.items():
                tensor.copy_(self._held[name] if name in self._held else self._read(name))
            self._held = {name: tensor for name, tensor in self._held.items() if name not in templates} | moved
            self.places[layer] = place
            for name in templates:
                self._set(name, moved[name] if place == DEVICE else self._absent)

    @torch.no_grad()
    def change(self, updates: Updates) -> bool:
        """Make the weights those of the file with these updates. Returns whether any may differ from before."""
        names = {*self._updates, *updates}
        self._updates = {name: updates.get(name, ()) for name in names}  # So that a failure is mended by the next call.
        for name in names & self._held.keys():
            self._held[name].copy_(self._read(name))
        self._updates = updates
        return bool(names)

    def _read(self, name: str) -> Tensor:
        require_not_rewritten(self._files)
        move = partial(upload, device=self._device)
        stored = self._stored
        tensor = (stored.widened(name, move) if isinstance(stored, Dequantized) else move(stored[name])).to(self._dtype)
        require_not_rewritten(self._files)
        return merged(tensor, self._updates[name]).to(self._dtype) if self._updates.get(name) else tensor

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self._model.get_submodule(owner), attribute, torch.nn.Parameter(tensor, requires_grad=False))

    def _hook(self, module: torch.nn.Module, prefix: str) -> None:
        """accelerate's hooks do the same, but empty PyTorch's cache after every tensor."""
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(self._device))
        names = [prefix + name for name, _ in module.named_parameters(recurse=False)]
        if names:
            layer = _LAYER.findall(names[0])[0]
            module.register_forward_pre_hook(_Hook(self._bring, layer, names))
            module.register_forward_hook(_Hook(self._drop, layer, names), always_call=True)
            self._drop(layer, names)

    def _bring(self, layer: str, names: Sequence[str]) -> None:
        for name in names if self.places[layer] != DEVICE else ():
            held = self._held.get(name)
            self._set(name, self._read(name) if held is None else held.to(self._device, non_blocking=True))

    def _drop(self, layer: str, names: Sequence[str]) -> None:
        for name in names if self.places[layer] != DEVICE else ():
            self._set(name, self._absent)


class _Hook:
    """It holds its method weakly. In a circle with the model, the weights would wait for the garbage collector."""

    def __init__(self, method: Callable[..., None], *arguments: Any) -> None:
        self._method = weakref.WeakMethod(method)
        self._arguments = arguments

    def __call__(self, *_: object) -> None:
        if method := self._method():
            method(*self._arguments)


def encoder_moves(
    encoders: Iterable[EncoderWeights], on_device: float, on_host: float
) -> tuple[list[Callable[[], None]], list[Callable[[], None]]]:
    """Return the moves that fill so many bytes of each place: those that free memory, and those that take it."""
    room = {DEVICE: on_device, HOST: on_host, FILE: math.inf}
    outward: list[Callable[[], None]] = []
    inward: list[Callable[[], None]] = []
    for encoder in encoders:
        for layer, templates in encoder.layers.items():
            size = slab_bytes(templates.values())
            place = next(place for place in room if size <= room[place])
            room[place] -= size
            if place != encoder.places[layer]:
                (inward if place == DEVICE else outward).append(partial(encoder.move, layer, place))
    return outward, inward
