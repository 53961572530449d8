"""What other programs call a family's tensors, and which rows of which weight a LoRA means by a layer's name."""

import copy
import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hydit.stages.layers import Weights
from hydit.stages.stage import Shapes
from hydit.weights.quantized import Dequantized, LazyWeights

DIT = "dit"
"""The key of the DiT among a family's models. The others are its text encoders."""
_INDEX = "#"


def _renamer(table: Mapping[str, str]) -> Callable[[str], str]:
    pattern = re.compile("|".join(re.escape(part).replace(re.escape(_INDEX), "[0-9]+") for part in table) or "^")

    def replacement(match: re.Match[str]) -> str:
        index = re.search("[0-9]+", match[0])
        if match[0] in table or index is None:
            return table.get(match[0], "")
        return table[match[0].replace(index[0], _INDEX, 1)].replace(_INDEX, index[0])

    return lambda name: pattern.sub(replacement, f"^{name}").removeprefix("^")


class Naming:
    def __init__(self, rules: Mapping[str, str | Sequence[str]], rolled: tuple[str, ...] = ()) -> None:
        """`rules` gives, for each part of one of hydit's names, what stands in its place. A ^ is the start of the name.

        A # is the index of a block. Where there are several, hydit's tensor is those joined. The `rolled` layers have
        their halves the other way round.
        """
        lists = {ours: [parts] if isinstance(parts, str) else parts for ours, parts in rules.items()}
        self.ours = _renamer({part: ours for ours, parts in lists.items() for part in parts})
        self._theirs = [
            _renamer({ours: parts[index % len(parts)] for ours, parts in lists.items()})
            for index in range(max(map(len, lists.values()), default=1))
        ]
        self._rolled = rolled

    def theirs(self, name: str) -> list[str]:
        return list(dict.fromkeys(rename(name) for rename in self._theirs))

    def shift(self, name: str, shape: Sequence[int]) -> int:
        """Return how far the rows of one of hydit's tensors are rolled from theirs."""
        return shape[0] // 2 if name.startswith(self._rolled) else 0

    def rows(self, name: str, shape: Sequence[int]) -> dict[str, range]:
        """Return the rows of hydit's tensor that each of theirs is. Beside keys and values, queries may have more."""
        names = self.theirs(name)
        first = shape[1] if len(names) == 3 and len(shape) == 2 else shape[0] // len(names)
        others = (shape[0] - first) // max(len(names) - 1, 1)
        ends = [first + index * others for index in range(len(names))]
        return dict(zip(names, map(range, [0, *ends], ends), strict=True))

    def state(self, weights: Weights) -> dict[str, Tensor]:
        """Return hydit's tensors under these names."""
        return {
            part: _rolled(tensor, self.shift(name, tensor.shape))[rows.start : rows.stop]
            for name, tensor in weights.items()
            for part, rows in self.rows(name, tensor.shape).items()
        }


OWN_NAMING = Naming({})
GATE_UP = ("gate_up", ("gate_layer", "proj"))
"""ComfyUI may join these two layers of a SwiGLU."""


def _rolled(tensor: Tensor, shift: int) -> Tensor:
    return tensor.roll(shift, 0) if shift else tensor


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
        self._naming = naming
        fused, halves = GATE_UP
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
        stored = self.stored
        parts = [
            stored.widened(part.name, move) if isinstance(stored, Dequantized) else move(stored[part.name])
            for part in self.parts[name]
        ]
        return self._join(name, parts, self.shapes[name])

    def is_int8(self, name: str) -> bool:
        """Return whether the file has any part of a weight in INT8."""
        return isinstance(self.stored, Dequantized) and any(self.stored.is_int8(part.name) for part in self.parts[name])

    def rotated(self, name: str, move: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor] | None:
        """Return a weight and its channels' scales, if the file has all of it in the INT8 that hydit runs."""
        stored = self.stored
        if not (isinstance(stored, Dequantized) and all(stored.has_own_rotation(one.name) for one in self.parts[name])):
            return None
        weights, scales = zip(*(stored.rotated(part.name, move) for part in self.parts[name]), strict=True)
        return self._join(name, weights, self.shapes[name]), self._join(name, scales, self.shapes[name][:1])

    def _join(self, name: str, stored: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        parts = [tensor.chunk(part.shares)[part.share] for tensor, part in zip(stored, self.parts[name], strict=True)]
        joined = torch.cat([part.to(parts[0].device) for part in parts]) if len(parts) > 1 else parts[0]
        return _rolled(joined.view(shape), self._naming.shift(name, joined.shape))


class Target(NamedTuple):
    model: str
    weight: str
    rows: range
    """One of hydit's layers may be several of a LoRA's."""
    columns: tuple[int, ...]
    shift: int = 0
    """How far the rows are rolled from the LoRA's order to the weight's."""
    has_bias: bool = False
    fused: tuple[str, ...] = ()
    """The weights, this one among them, that are each an equal share of one layer of a LoRA's."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the LoRA's layer."""
        return len(self.rows) * max(len(self.fused), 1), *self.columns

    @property
    def share(self) -> slice:
        """The rows of the LoRA's layer that it takes."""
        start = self.fused.index(self.weight) * len(self.rows) if self.fused else 0
        return slice(start, start + len(self.rows))


class LayerTable:
    """Every name by which a LoRA may call a layer of this model."""

    def __init__(self, title: str, tidy: Callable[[Weights], Weights] = dict) -> None:
        """`title` names the model in messages. `tidy` undoes the quirks of the files that its own trainers write."""
        self.title = title
        self.tidy = tidy
        self._by_naming: dict[int, dict[str, Target]] = defaultdict(dict)

    def add(self, model: str, shapes: Shapes, prefixes: Sequence[str], namings: Sequence[Naming]) -> None:
        """Add a model's layers, in each of `namings` and under each of `prefixes`."""
        for index, naming in enumerate(namings):
            layers: dict[str, Target] = {}
            for name, shape in shapes.items():
                shift = naming.shift(name, shape)
                for theirs, rows in naming.rows(name, shape).items():
                    if theirs.endswith(".weight"):
                        target = Target(model, name, rows, shape[1:], shift, has_bias=bias_of(name) in shapes)
                        layer = theirs.removesuffix(".weight").replace(".", "_")
                        layers[layer] = target
            layers |= _fused_targets(layers)
            self._by_naming[index] |= {prefix + layer: layers[layer] for prefix in prefixes for layer in layers}

    def targets_for(self, layers: Collection[str]) -> Mapping[str, Target]:
        """Two namings may use one name for different layers, so a file's other layers tell which it means."""
        first, *others = self._by_naming.values()
        return first if first.keys() >= set(layers) else ChainMap(*others, first)


def _fused_targets(layers: Mapping[str, Target]) -> dict[str, Target]:
    fused, (first, second) = GATE_UP
    stems = (layer.removesuffix(first) for layer in layers if layer.endswith(first))
    return {
        stem + fused: layers[stem + first]._replace(fused=(layers[stem + first].weight, layers[stem + second].weight))
        for stem in stems
    }


def bias_of(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"
