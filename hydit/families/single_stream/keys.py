"""Between hydit's names of tensors and those of diffusers, of ComfyUI and of LoRAs."""

import copy
import math
import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hydit.stages.layers import Weights
from hydit.stages.stage import Shapes
from hydit.weights.lora_targets import DIT, LayerTable, Target, bias_of
from hydit.weights.quantized import LazyWeights

DIFFUSERS_BLOCK = {
    "^layers.": "^transformer_blocks.",
    ".attention.qkv.": (".attn.to_q.", ".attn.to_k.", ".attn.to_v."),
    ".attention.out.": ".attn.to_out.0.",
    ".attention.q_norm.": ".attn.norm_q.",
    ".attention.k_norm.": ".attn.norm_k.",
}
"""The rules for most of diffusers' blocks."""
_LORA_PREFIXES = ("", "transformer_", "diffusion_model_", "lora_unet_", "lora_transformer_", "lycoris_")
_GATE_UP = ("gate_up", ("gate_layer", "proj"))
"""ComfyUI joins these two of Qwen-Image's layers."""


class Naming(NamedTuple):
    rules: Mapping[str, str | Sequence[str]]
    """For each part of one of hydit's names, what stands in its place, in order. A ^ is the start of the name.

    Where there are several, hydit's tensor is those joined.
    """

    def theirs(self, name: str) -> list[str]:
        names = [f"^{name}"]
        for ours, parts in self._rules():
            names = [one.replace(ours, part) for one in names for part in (parts if ours in one else parts[:1])]
        return [one.removeprefix("^") for one in names]

    def ours(self, name: str) -> str:
        name = f"^{name}"
        for ours, parts in reversed(self._rules()):
            for part in parts:
                name = name.replace(part, ours)
        return name.removeprefix("^")

    def rows(self, name: str, shape: Sequence[int]) -> dict[str, range]:
        """Return the rows of hydit's tensor that each of theirs is. Only queries, keys and values are joined."""
        names = self.theirs(name)
        if len(names) == 1:
            return {names[0]: range(shape[0])}
        values_start = (shape[0] + shape[1]) // 2
        return dict(
            zip(names, (range(shape[1]), range(shape[1], values_start), range(values_start, shape[0])), strict=True)
        )

    def state(self, weights: Weights) -> dict[str, Tensor]:
        """Return hydit's tensors under these names."""
        return {
            part: tensor[rows.start : rows.stop]
            for name, tensor in weights.items()
            for part, rows in self.rows(name, tensor.shape).items()
        }

    def _rules(self) -> list[tuple[str, Sequence[str]]]:
        return [(ours, (parts,) if isinstance(parts, str) else parts) for ours, parts in self.rules.items()]


class _Part(NamedTuple):
    """A stored tensor, or one of its equal shares."""

    name: str
    share: int = 0
    shares: int = 1


class OwnNames(LazyWeights):
    """A state dict under hydit's names. Tensors are joined when they are read, one at a time."""

    def __init__(self, stored: Weights, stored_shapes: Shapes, naming: Naming) -> None:
        self.stored = stored
        """The tensors under the file's names."""
        fused, halves = _GATE_UP
        found = {name: _Part(name) for name in stored_shapes if fused not in name}
        for name in stored_shapes.keys() - found.keys():
            found |= {name.replace(fused, half): _Part(name, index, 2) for index, half in enumerate(halves)}
        self.parts: dict[str, list[_Part]] = {}
        self.names = self.parts
        self.shapes: Shapes = {}
        for name in sorted(found):
            own = naming.ours(name)
            parts = [found[part] for part in naming.theirs(own) if part in found] or [found[name]]
            rows = sum(math.prod(stored_shapes[part.name][:1]) // part.shares for part in parts)
            self.parts[own] = parts
            self.shapes[own] = (rows, *stored_shapes[parts[0].name][1:])

    def unflatten(self, expected: Shapes) -> None:
        """Give the `expected` shape to each tensor that is stored as a vector, as ComfyUI and GGUF do with some."""
        for name, shape in expected.items():
            if self.shapes.get(name) == (math.prod(shape),):
                self.shapes[name] = shape

    def changed(self, changes: Weights) -> "OwnNames":
        """Return those of the tensors that these changes, under the file's names, have a part in."""
        result = copy.copy(self)
        result.stored = ChainMap(changes, self.stored)  # type: ignore[arg-type]
        result.names = [name for name, parts in self.parts.items() if any(part.name in changes for part in parts)]
        return result

    def __getitem__(self, name: str) -> Tensor:
        return self.joined(name, lambda part: part)

    def joined(self, name: str, move: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a tensor whose parts have each been moved."""
        parts = [move(self.stored[part.name].chunk(part.shares)[part.share]) for part in self.parts[name]]
        joined = torch.cat([part.to(parts[0].device) for part in parts]) if len(parts) > 1 else parts[0]
        return joined.view(self.shapes[name])


def _tidy_lora(state: Weights) -> Weights:
    """Undo the quirks of some trainers: dots for underscores, a layer under two names, and two layers as one."""
    state = {re.sub(r"\.lora\.(down|up)\.", r".lora_\1.", key): tensor for key, tensor in state.items()}
    layers = {key: re.split(r"\.(lora_|alpha)", key)[0].replace(".", "_") for key in state}
    named = set(layers.values())
    fused, halves = _GATE_UP
    tidied: dict[str, Tensor] = {}
    for key, tensor in state.items():
        attention, _, last = layers[key].rpartition("_")
        twin = {"qkv": "to_q", "out": "to_out_0"}.get(last)
        if layers[key].endswith(fused):
            is_up = re.search(r"\.lora_(B|up)\.", key)
            tidied |= {
                key.replace(fused, half): tensor.chunk(2)[index] if is_up else tensor
                for index, half in enumerate(halves)
            }
        elif f"{attention}_{twin}" not in named:
            tidied[key] = tensor
    return tidied


def layer_table(title: str, shapes: Shapes, namings: Sequence[Naming]) -> LayerTable:
    table = LayerTable(f"{title}'s DiT", _tidy_lora)
    for name, shape in shapes.items():
        for naming in namings:
            for theirs, rows in naming.rows(name, shape).items():
                if theirs.endswith(".weight"):
                    target = Target(DIT, name, rows, shape[1:], has_bias=bias_of(name) in shapes)
                    table.add_target(theirs.removesuffix(".weight"), _LORA_PREFIXES, target)
    return table
