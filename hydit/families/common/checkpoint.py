"""Checkpoints under any of a family's namings, and their way onto the device, in INT8 too."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from hydit.catalog.layout import under
from hydit.errors import InputError
from hydit.families.common.dit import HEAD_DIM, BlockDiT, matrix_names
from hydit.host.devices import upload
from hydit.stages.block import QkvLinear, qkv_dims
from hydit.stages.layers import Weights, rope_halves
from hydit.stages.quantization import GROUP_SIZE, INT8, quantize_weight
from hydit.stages.stage import Shapes
from hydit.weights.checkpoint import Checkpoint, require_shapes
from hydit.weights.naming import DIT, GATE_UP, LayerTable, Naming, OwnNames
from hydit.weights.quantized import Dequantized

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


@dataclass(frozen=True)
class BlockCheckpoint(Checkpoint):
    dit_class: ClassVar[type[BlockDiT]]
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

    def kept_on_host(self, card_bytes: float, dtype: torch.dtype) -> tuple[str, ...]:
        """The prompt's blocks stay there. So do as many of the others as the card lacks room for."""
        weights = self.meta_dit(dtype).weights
        on_host = matrix_names(self.arch.prompt_blocks)
        needed = self.headroom + sum(tensor.nbytes for name, tensor in weights.items() if name not in on_host)
        for name, block in self.arch.stepped_blocks.items():
            if needed > card_bytes:
                matrices = matrix_names({name: block})
                needed -= sum(weights[matrix].nbytes for matrix in matrices)
                on_host += matrices
        return tuple(on_host)

    def read(self, name: str, device: torch.device) -> Tensor:
        """Parts are joined on the device, which spares the host a copy."""
        if isinstance(self.weights, OwnNames):
            return self.weights.joined(name, partial(upload, device=device))
        return super().read(name, device)

    def dit(self, weights: Weights) -> BlockDiT:
        return self.dit_class(self.arch, weights)

    def meta_dit(self, dtype: torch.dtype) -> BlockDiT:
        weights = {name: torch.empty(shape, device="meta") for name, shape in self.arch.shapes().items()}
        weights = {name: tensor if _is_norm(name, tensor) else tensor.to(dtype) for name, tensor in weights.items()}
        for name in self._quantized_matrices():
            outputs, inputs = weights[name].shape
            if inputs % GROUP_SIZE:
                raise InputError(
                    "int8 needs widths that are multiples of {group}, not {dim}; use bf16", group=GROUP_SIZE, dim=inputs
                )
            weights[name.replace(".weight", ".channel_scale")] = weights[name].new_empty(outputs)
            weights[name] = weights[name].to(INT8.dtype)
        return self.dit(weights)

    def device_tensors(
        self, names: Collection[str], tensor_of: Callable[[str], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """In INT8 each matrix is quantised by itself, so the 16-bit DiT is never there, and a LoRA costs its layers."""
        quantized = self._quantized_matrices()
        qk_dims = self._qk_dims()
        for name in names:
            tensor = tensor_of(name)
            if name in qk_dims:
                tensor = rope_halves(tensor, qk_dims[name], HEAD_DIM)
            if _is_norm(name, tensor) and any(part in name for part in self.zero_centred):
                tensor = tensor.float() + 1
            if name in quantized:
                tensor, channel_scale = quantize_weight(tensor)
                yield name.replace(".weight", ".channel_scale"), channel_scale
            yield name, tensor

    def layer_table(self, encoders: Mapping[str, Shapes]) -> LayerTable:
        table = LayerTable(f"{self.title}'s DiT", _tidy_lora)
        table.add(DIT, self.arch.shapes(), _LORA_PREFIXES, self.namings)
        return table

    def _quantized_matrices(self) -> list[str]:
        return matrix_names(self.arch.stepped_blocks) if self.quantization == INT8.name else []

    def _qk_dims(self) -> dict[str, int]:
        """Return the tensors that make queries or keys, each with the number of its leading channels that do."""
        shapes = self.arch.shapes()
        dims: dict[str, int] = {}
        for name, block in (self.arch.stepped_blocks | self.arch.prompt_blocks).items():
            for layer in block.linears:
                if isinstance(layer, QkvLinear):
                    q_dim, kv_dim, _ = qkv_dims(shapes[f"{name}.{layer.name}.weight"])
                    dims |= {f"{name}.{layer.name}.{part}": q_dim + kv_dim for part in ("weight", "bias")}
                    dims |= {f"{name}.{norm.rms_weight}": HEAD_DIM for norm in (layer.q_norm, layer.k_norm)}
        return dims
