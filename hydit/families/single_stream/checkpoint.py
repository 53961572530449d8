"""Checkpoints under the names of diffusers, of ComfyUI and of LoRAs, and their way onto the device, in INT8 too."""

import copy
import math
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from hydit.components.precision import DTYPES
from hydit.errors import InputError
from hydit.families.single_stream.dit import HEAD_SIZE, StreamArchitecture, StreamDiT
from hydit.families.single_stream.stages import MATRICES, QKV
from hydit.host.devices import upload
from hydit.messages import Message
from hydit.stages.eight_bit import GROUP, INT8, ROTATION, convert_weight, hadamard
from hydit.stages.layers import Weights
from hydit.stages.stage import Shapes
from hydit.weights.checkpoint import Checkpoint, require_shapes
from hydit.weights.layout import under
from hydit.weights.lora_targets import DIT, LayerTable, Target, bias_of
from hydit.weights.quantized import Dequantized, LazyWeights
from hydit.weights.scales import Scales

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


_UNUSED = "norm_final.weight"  # Some of ComfyUI's files of Z-Image have it, and neither ComfyUI nor diffusers reads it.


def _is_norm(name: str, tensor: Tensor) -> bool:
    """Norms are kept in float32, where 1 can be added to them."""
    return "norm" in name and tensor.ndim == 1


def _as_halves(name: str, tensor: Tensor) -> Tensor:
    """Checkpoints rotate adjacent channels of a head, and the stages rotate its first half against its second."""
    if not name.endswith((f"{QKV}.weight", "q_norm.weight", "k_norm.weight")):
        return tensor
    turned = sum(tensor.shape) // tensor.ndim  # That leaves out the rows of the values, which are not rotated.
    reordered = tensor[:turned].unflatten(0, (-1, HEAD_SIZE // 2, 2)).transpose(1, 2).flatten(0, 2)
    return torch.cat([reordered, tensor[turned:]])


@dataclass(frozen=True)
class StreamCheckpoint(Checkpoint):
    architecture: ClassVar[type[StreamArchitecture]]
    dit_class: ClassVar[type[StreamDiT]]
    namings: ClassVar[tuple[Naming, ...]]
    """The first is diffusers'."""
    marker: ClassVar[str]
    """A tensor that tells a file's naming, and what stands before its names."""
    fixed_config: ClassVar[Mapping[str, Any]]
    """The settings of diffusers' config that no tensor shows."""
    zero_centred: ClassVar[tuple[str, ...]] = ()
    """Parts of the names of the norms whose weights are stored less 1."""
    headroom: ClassVar[float] = 3.8e9
    """The bytes of a GPU that --low-vram leaves for all but the DiT's weights."""

    @classmethod
    def from_state(cls, state: Weights, source: str) -> Self:
        """Accept any naming, and insist on exactly the tensors that the architecture has."""
        naming = cls.namings[0]
        prefix = ""
        for candidate in cls.namings:
            (marker,) = candidate.theirs(cls.marker)
            for name in state:
                if f".{name}".endswith(f".{marker}"):
                    naming = candidate
                    prefix = name.removesuffix(marker)
        stored = Dequantized(
            {name: tensor for name, tensor in under(prefix, state).items() if _UNUSED not in name}, source
        )
        weights = OwnNames(stored, stored.shapes, naming)
        try:
            arch = cls.architecture.from_shapes(weights.shapes)
        except (KeyError, ValueError) as error:
            raise InputError(
                "{source} is not a whole {family} ({error}); give a whole DiT",
                source=source,
                family=cls.family.name,
                error=error,
            ) from error
        weights.unflatten(arch.shapes())
        require_shapes(
            weights.shapes,
            arch.shapes(),
            Message("{source} is not a whole {family}", source=source, family=cls.family.name),
        )
        return cls(arch, weights)

    @property
    def title(self) -> str:
        return self.family.name

    def kept_on_host(self, card_bytes: float, precision: str) -> tuple[str, ...]:
        """The prompt's blocks stay there. So do as many of the others as the card lacks room for."""
        weights = self.meta_dit(DTYPES.get(precision, torch.bfloat16), precision).weights
        on_host = self._matrices(self.arch.prompt_blocks)
        excess = (
            sum(tensor.nbytes for name, tensor in weights.items() if name not in on_host) + self.headroom - card_bytes
        )
        blocks = self.arch.stepped_blocks
        if excess > 0:
            block_bytes = sum(weights[name].nbytes for name in self._matrices(blocks[:1]))
            on_host |= self._matrices(blocks[: math.ceil(excess / block_bytes)])
        return tuple(on_host)

    def read(self, name: str, device: torch.device) -> Tensor:
        """Parts are joined on the device, which spares the host a copy."""
        if isinstance(self.weights, OwnNames):
            return self.weights.joined(name, partial(upload, device=device))
        return super().read(name, device)

    def dit(self, weights: Weights) -> StreamDiT:
        return self.dit_class(self.arch, weights)

    def meta_dit(self, dtype: torch.dtype, precision: str | None = None, sensitive: Collection[str] = ()) -> StreamDiT:
        weights = {name: torch.empty(shape, device="meta") for name, shape in self.arch.shapes().items()}
        weights = {name: tensor if _is_norm(name, tensor) else tensor.to(dtype) for name, tensor in weights.items()}
        if precision != INT8.name:
            return self.dit(weights)
        if self.arch.hidden_width % GROUP:
            raise InputError(
                "int8 needs widths that are multiples of {group}, not {hidden_width}; use bf16",
                group=GROUP,
                hidden_width=self.arch.hidden_width,
            )
        for name, block in self._matrices(self.arch.stepped_blocks).items():
            weight = weights[name]
            weights[name] = weight.to(INT8.dtype)
            weights[name.replace(".weight", ".output_scale")] = weight.new_empty(len(weight))
            weights[f"{block}.{ROTATION}"] = weight.new_empty(GROUP, GROUP)
        return self.dit(weights)

    def device_tensors(
        self, names: Collection[str], tensor_of: Callable[[str], Tensor], scales: Scales | None
    ) -> Iterator[tuple[str, Tensor]]:
        """In INT8 each matrix is converted by itself, so the 16-bit DiT is never there, and a LoRA costs its layers."""
        converted = self._matrices(self.arch.stepped_blocks) if scales else {}
        rotation = None
        for name in names:
            tensor = _as_halves(name, tensor_of(name))
            if _is_norm(name, tensor) and any(part in name for part in self.zero_centred):
                tensor = tensor.float() + 1
            if name in converted:
                rotation = hadamard().to(tensor.device) if rotation is None else rotation
                tensor, scale = convert_weight(tensor, rotation)
                yield name.replace(".weight", ".output_scale"), scale
                yield f"{converted[name]}.{ROTATION}", rotation
            yield name, tensor

    def layer_table(self, encoders: Mapping[str, Shapes]) -> LayerTable:
        return layer_table(self.title, self.arch.shapes(), self.namings)

    def require_config(self, config: Mapping[str, Any], source: object) -> None:
        for name, fixed in self.fixed_config.items():
            value = config.get(name, fixed)
            if (list(value) if isinstance(value, tuple) else value) != fixed:
                raise InputError(
                    "{source} sets {name} to {value!r:.40}, and hydit runs only {fixed}; use diffusers",
                    source=source,
                    name=name,
                    value=value,
                    fixed=fixed,
                )

    def _matrices(self, blocks: Collection[str]) -> dict[str, str]:
        """Return the names of these blocks' large matrices, each with its block."""
        shapes = self.arch.shapes()
        names = {f"{block}.{layer}.weight": block for block in blocks for layer in MATRICES}
        return {name: block for name, block in names.items() if name in shapes}
