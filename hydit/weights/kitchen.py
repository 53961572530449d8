"""ComfyUI's layers in block formats, such as NVFP4, MXFP8 and W4A8. comfy-kitchen, which defines them, widens them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydit.stages.layers import Weights


class _Layout(NamedTuple):
    class_name: str
    bits: int
    tensors: Mapping[str, str]
    """For each field of the layout's parameters, the tensor beside the weight that it is."""
    options: tuple[str, ...] = ()
    """The fields that the layer's format may state."""
    byte_type: torch.dtype = torch.float8_e4m3fn
    """What a scale is that is stored as plain bytes."""


_GROUPED = {
    "scale": "weight_s_rel",
    "s_channel": "weight_s_channel",
    "codebook": "weight_codebook",
    "correction": "weight_correction",
}
_OPTIONAL = ("weight_codebook", "weight_correction")
LAYOUTS = {
    "nvfp4": _Layout("TensorCoreNVFP4Layout", 4, {"scale": "weight_scale_2", "block_scale": "weight_scale"}),
    "mxfp8": _Layout("TensorCoreMXFP8Layout", 8, {"scale": "weight_scale"}, byte_type=torch.float8_e8m0fnu),
    "asym_w4a8_int8": _Layout("AsymW4A8Int8Layout", 4, _GROUPED, ("group_size", "convrot_groupsize")),
    "w6a8_int8": _Layout("AsymW4A8Int8Layout", 6, _GROUPED, ("group_size", "convrot_groupsize")),
    "convrot_w4a4": _Layout("TensorCoreConvRotW4A4Layout", 4, {"scale": "weight_scale"}, ("convrot_groupsize",)),
}
"""By the names that ComfyUI's files give them."""
_INPUT_GAINS = "pre_quant_scale"  # AWQ multiplies a layer's input by these.


class BlockScaled:
    def __init__(self, layer: str, form: Mapping[str, Any], state: Weights) -> None:
        """Raises a KeyError for a tensor that the format needs and `state` lacks."""
        self.format = form["format"]
        self._layout = LAYOUTS[self.format]
        self._options = {name: form[name] for name in self._layout.options if name in form}
        parts = ("weight", _INPUT_GAINS, *self._layout.tensors.values())
        parts = tuple(part for part in parts if f"{layer}.{part}" in state or part not in (_INPUT_GAINS, *_OPTIONAL))
        self.names = [f"{layer}.{part}" for part in parts]
        self._tensors = {part: state[name] for part, name in zip(parts, self.names, strict=True)}
        weight = self._tensors["weight"]
        self.shape = (*weight.shape[:-1], weight.shape[-1] * 8 // self._layout.bits)

    def widened(self, move: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the weight in float32. PyTorch does the work, which needs none of comfy-kitchen's own kernels."""
        import comfy_kitchen.tensor

        layout = getattr(comfy_kitchen.tensor, self._layout.class_name)
        tensors = {part: move(tensor) for part, tensor in self._tensors.items()}
        scales = {field: self._typed(tensors[part]) for field, part in self._layout.tensors.items() if part in tensors}
        parameters = layout.Params(orig_dtype=torch.float32, orig_shape=self.shape, **scales, **self._options)
        stored = tensors["weight"]
        with comfy_kitchen.use_backend("eager"):
            weight = layout.dequantize(
                stored.view(torch.float8_e4m3fn) if self.format == "mxfp8" else stored, parameters
            )
        return weight * tensors[_INPUT_GAINS] if _INPUT_GAINS in tensors else weight

    def _typed(self, scale: Tensor) -> Tensor:
        return scale.view(self._layout.byte_type) if scale.dtype == torch.uint8 else scale
