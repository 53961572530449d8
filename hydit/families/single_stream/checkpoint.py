"""Checkpoints under any of a family's namings, and their way onto the device, in INT8 too."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from hydit.components.precision import DTYPES
from hydit.errors import InputError
from hydit.families.single_stream.dit import HEAD_SIZE, StreamDiT
from hydit.families.single_stream.stages import MATRICES, QKV
from hydit.host.devices import upload
from hydit.stages.eight_bit import GROUP, INT8, ROTATION, convert_weight, hadamard
from hydit.stages.layers import Weights
from hydit.stages.stage import Shapes
from hydit.weights.checkpoint import Checkpoint, require_shapes
from hydit.weights.layout import under
from hydit.weights.naming import DIT, GATE_UP, LayerTable, Naming, OwnNames
from hydit.weights.quantized import Dequantized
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


def _tidy_lora(state: Weights) -> Weights:
    """Undo the quirks of some trainers: dots for underscores, a layer under two names, and two layers as one."""
    state = {re.sub(r"\.lora\.(down|up)\.", r".lora_\1.", key): tensor for key, tensor in state.items()}
    layers = {key: re.split(r"\.(lora_|alpha)", key)[0].replace(".", "_") for key in state}
    named = set(layers.values())
    fused, halves = GATE_UP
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
    dit_class: ClassVar[type[StreamDiT]]
    namings: ClassVar[tuple[Naming, ...]]
    """The first is diffusers'."""
    marker: ClassVar[str]
    """A tensor that tells a file's naming, and what stands before its names."""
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
        arch = cls.architecture_of(weights.shapes, source)
        weights.unflatten(arch.shapes())
        require_shapes(weights.shapes, arch.shapes(), cls.not_whole(source))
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
        table = LayerTable(f"{self.title}'s DiT", _tidy_lora)
        table.add(DIT, self.arch.shapes(), _LORA_PREFIXES, self.namings)
        return table

    def _matrices(self, blocks: Collection[str]) -> dict[str, str]:
        """Return the names of these blocks' large matrices, each with its block."""
        shapes = self.arch.shapes()
        names = {f"{block}.{layer}.weight": block for block in blocks for layer in MATRICES}
        return {name: block for name, block in names.items() if name in shapes}
