"""Checkpoints in any naming, and their way onto the device, in 16 bits or in rotated INT8."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hydit.components.memory import upload
from hydit.components.precision import DTYPES
from hydit.errors import InputError
from hydit.families.single_stream.dit import HEAD_SIZE, StreamArchitecture, StreamDiT
from hydit.families.single_stream.keys import Naming, OwnNames, layer_table
from hydit.families.single_stream.stages import MATRICES, QKV
from hydit.messages import Message
from hydit.stages.eight_bit import INT8
from hydit.stages.layers import Weights
from hydit.stages.rotated import GROUP, ROTATION, convert_weight, hadamard
from hydit.stages.stage import Shapes
from hydit.weights.checkpoint import Checkpoint, require_shapes
from hydit.weights.layout import under
from hydit.weights.lora_targets import LayerTable
from hydit.weights.quantized import Dequantized
from hydit.weights.scales import Scales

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
