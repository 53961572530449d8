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
from hydit.stages.quantization import GROUP_SIZES, INT8, quantize_weight
from hydit.stages.stage import Shapes
from hydit.weights.checkpoint import Checkpoint, require_shapes
from hydit.weights.naming import DIT, LayerTable, Naming, OwnNames
from hydit.weights.quantized import Dequantized

_LORA_PREFIXES = ("", "transformer_", "diffusion_model_", "lora_unet_", "lora_transformer_", "lycoris_")
_TWINS = {"qkv": "to_q", "out": "to_out_0"}
_ENCODER_PREFIX = re.compile(
    r"^(lora_te[0-9]?|te[0-9]?|text_encoders?)[._](.*?[._])??(?=(layers|embed_tokens|visual|norm)[._])"
)
"""ComfyUI puts its own name for the encoder there, and trainers those of transformers' wrappers."""
_ENCODER_NAMING = Naming(dict.fromkeys(("^model.language_model.", "^language_model.", "^model."), "^"))


def _tidy_lora(state: Weights) -> Weights:
    """Undo the quirks of some trainers: dots for underscores, a layer under two names, and the encoder's prefix."""
    state = {
        re.sub(r"\.lora\.(down|up)\.", r".lora_\1.", _ENCODER_PREFIX.sub("text_encoder.", key)): tensor
        for key, tensor in state.items()
    }
    layers = {key: re.split(r"\.(lora_|alpha)", key)[0].replace(".", "_") for key in state}
    named = set(layers.values())

    def has_twin(layer: str) -> bool:
        attention, _, last = layer.rpartition("_")
        return f"{attention}_{_TWINS.get(last)}" in named

    return {key: tensor for key, tensor in state.items() if not has_twin(layers[key])}


def _is_norm(name: str, tensor: Tensor) -> bool:
    """Norms are kept in float32, where 1 can be added to them."""
    return "norm" in name and tensor.ndim == 1 and not name.endswith(".linear.bias")


@dataclass(frozen=True)
class BlockCheckpoint(Checkpoint):
    int8_blocks: tuple[str, ...] = ()
    """The blocks that its file has in INT8."""

    dit_class: ClassVar[type[BlockDiT]]
    namings: ClassVar[tuple[Naming, ...]]
    """The first is diffusers'."""
    marker: ClassVar[str]
    """A tensor that tells a file's naming, and what stands before its names."""
    zero_centred: ClassVar[tuple[str, ...]] = ()
    """Parts of the names of the norms whose weights are stored less 1."""
    unread: ClassVar[tuple[str, ...]] = ()
    """How the names begin of the tensors that some files have, and that neither ComfyUI nor diffusers reads."""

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
        read = {name: tensor for name, tensor in under(prefix, state).items() if not name.startswith(cls.unread)}
        stored = Dequantized(read, source)
        weights = OwnNames(stored, stored.shapes, naming)
        arch = cls.architecture_of(weights.shapes, source)
        weights.unflatten(arch.shapes())
        require_shapes(weights.shapes, arch.shapes(), cls.not_whole(source))
        matrices = {name: matrix_names({name: block}) for name, block in arch.stepped_blocks.items()}
        int8_blocks = tuple(name for name, own in matrices.items() if any(map(weights.is_int8, own)))
        return cls(arch, weights, int8_blocks=int8_blocks)

    @property
    def title(self) -> str:
        return self.family.name

    @property
    def stored_precision(self) -> str | None:
        return INT8.name if self.int8_blocks else None

    def read(self, name: str, device: torch.device) -> Tensor:
        """Parts are joined on the device, which spares the host a copy."""
        if isinstance(self.weights, OwnNames):
            return self.weights.joined(name, partial(upload, device=device))
        return super().read(name, device)

    def dit(self, weights: Weights) -> BlockDiT:
        return self.dit_class(self.arch, weights)

    def meta_dit(self, dtype: torch.dtype) -> BlockDiT:
        late = self.late_names
        weights = {
            name: torch.empty(shape, device="meta") for name, shape in self.arch.shapes().items() if name not in late
        }
        weights = {name: tensor if _is_norm(name, tensor) else tensor.to(dtype) for name, tensor in weights.items()}
        for name in self._quantized_matrices():
            outputs, inputs = weights[name].shape
            if inputs % (group := min(GROUP_SIZES)):
                raise InputError(
                    "int8 needs widths that are multiples of {group}, not {dim}; use bf16", group=group, dim=inputs
                )
            weights[name.replace(".weight", ".channel_scale")] = torch.empty(outputs, device="meta")
            weights[name] = weights[name].to(INT8.dtype)
        return self.dit(weights)

    def device_tensors(
        self, names: Collection[str], tensor_of: Callable[[str], Tensor], changed: Collection[str], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """In INT8 each matrix is quantised by itself, so the 16-bit DiT is never there, and a LoRA costs its layers."""
        quantized = self._quantized_matrices()
        qk_dims = self._qk_dims()
        move = partial(upload, device=device)
        for name in names:
            stored = None
            if name in quantized and name not in changed and isinstance(self.weights, OwnNames):
                stored = self.weights.rotated(name, move)
            tensors = (stored or quantize_weight(tensor_of(name))) if name in quantized else (tensor_of(name),)
            for own, tensor in zip((name, name.replace(".weight", ".channel_scale")), tensors, strict=False):
                if name in qk_dims:
                    tensor = rope_halves(tensor, qk_dims[name], HEAD_DIM)
                if _is_norm(own, tensor) and any(part in own for part in self.zero_centred):
                    tensor = tensor.float() + 1
                yield own, tensor

    def layer_table(self, encoders: Mapping[str, Shapes]) -> LayerTable:
        table = LayerTable(self.title, _tidy_lora)
        table.add(DIT, self.arch.shapes(), _LORA_PREFIXES, self.namings)
        for model, shapes in encoders.items():
            table.add(model, shapes, ["text_encoder_"], [_ENCODER_NAMING])
        return table

    def _quantized_matrices(self) -> list[str]:
        """A block that an INT8 file has kept wide stays so."""
        if self.quantization != INT8.name:
            return []
        blocks = self.arch.stepped_blocks
        return matrix_names({name: blocks[name] for name in self.int8_blocks or blocks})

    def _qk_dims(self) -> dict[str, int]:
        """Return the tensors that make queries or keys, each with the number of its leading channels that do."""
        shapes = self.arch.shapes()
        dims: dict[str, int] = {}
        for name, block in (self.arch.stepped_blocks | self.arch.prompt_blocks).items():
            for layer in block.linears:
                if isinstance(layer, QkvLinear):
                    outputs, inputs = shapes[f"{name}.{layer.name}.weight"]
                    q_dim, kv_dim, _ = qkv_dims((len(range(outputs)[layer.outputs(outputs, inputs)]), inputs))
                    dims |= {f"{name}.{layer.name}.{part}": q_dim + kv_dim for part in ("weight", "bias")}
                    dims |= {f"{name}.{norm.rms_weight}": HEAD_DIM for norm in (layer.q_norm, layer.k_norm)}
        return dims
