"""Which rows of which weight a LoRA means by a layer's name."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from hydit.model.architecture import Architecture, Shapes
from hydit.weights.keys import FINAL_MODULATION, diffusers_names

DIT = "dit"
BERT = "bert"
T5 = "t5"
_PREFIXES = {
    DIT: ("", "lora_unet_", "unet_", "transformer_", "diffusion_model_", "lycoris_"),
    BERT: ("", "lora_te_", "lora_te1_", "text_encoder_", "lycoris_"),
    # Tencent's trainer wraps mT5 in a module that calls it `model`.
    T5: ("", "lora_te2_", "lora_te2_model_", "text_encoder_2_", "lycoris_"),
}


class Target(NamedTuple):
    model: str
    weight: str
    rows: range
    """A fused layer of upstream's is several of diffusers'."""
    columns: tuple[int, ...]
    shift: int = 0
    """How far the rows are rolled from the LoRA's order to the weight's."""
    has_bias: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.columns


class LayerTable:
    """Every name by which a LoRA may call a layer of this model."""

    def __init__(self, arch: Architecture, encoders: Mapping[str, Shapes]) -> None:
        self._upstream: dict[str, Target] = {}
        self._diffusers: dict[str, Target] = {}
        for model, shapes in {DIT: arch.shapes(), **encoders}.items():
            aliases = diffusers_names(shapes) if model == DIT else {}
            for name, (rows, *columns) in shapes.items():
                if name.endswith(".weight"):
                    whole = Target(model, name, range(rows), tuple(columns), has_bias=bias_of(name) in shapes)
                    self._upstream |= _spellings(name, whole)
                    for alias, part in _parts_of(whole, aliases.get(name, ())):
                        self._diffusers |= _spellings(alias, part)

    def targets_for(self, layers: Collection[str]) -> Mapping[str, Target]:
        """The two namings swap norm2 and norm3, so a file's other layers tell which it means."""
        is_diffusers = any(layer in self._diffusers and layer not in self._upstream for layer in layers)
        if is_diffusers:
            return ChainMap(self._diffusers, self._upstream)
        return self._upstream


def bias_of(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


def _spellings(name: str, target: Target) -> dict[str, Target]:
    layer = name.removesuffix(".weight").replace(".", "_")
    return {prefix + layer: target for prefix in _PREFIXES[target.model]}


def _parts_of(whole: Target, aliases: Sequence[str]) -> Iterator[tuple[str, Target]]:
    """Diffusers' layers that make up one of upstream's."""
    rows = len(whole.rows)
    shift = rows // 2 if whole.weight.startswith(FINAL_MODULATION) else 0
    for index, alias in enumerate(aliases):
        size = rows // len(aliases)
        yield alias, whole._replace(rows=range(index * size, (index + 1) * size), shift=shift)
