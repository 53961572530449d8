"""Turning a block's linear layers into 8-bit ones, in the form that `model.eight_bit` describes."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from hydit.model.dit import DiT
from hydit.model.eight_bit import Format
from hydit.model.layers import Weights

# The layers of a part change precision together, which keeps the number of engines small. The skip merges, the
# embedders and the final layer carry the whole signal and little of the work, so they are never converted.
PARTS = {
    "attention": ("attn1.Wqkv", "attn1.out_proj", "attn2.q_proj", "attn2.out_proj"),
    "mlp": ("mlp.fc1", "mlp.fc2"),
}
# Layers whose output is all that a converted layer reads, so that its input scale costs nothing at run time.
_FOLDS = {"attn1.Wqkv": ("norm1", "default_modulation.1"), "attn2.q_proj": ("norm3",), "mlp.fc1": ("norm2",)}
HEADROOM = 1.25  # Over the largest activation seen, for INT8. FP8 has far more by nature.


def _input_scale(weight: Tensor, peaks: Tensor, form: Format) -> Tensor:
    """For each input channel: share its range evenly between activation and weight (Xiao et al., SmoothQuant)."""

    def floored(values: Tensor) -> Tensor:
        return torch.maximum(values, values.max() * 1e-4 + 1e-12)

    peaks, magnitudes = floored(peaks), weight.abs()
    if form.dtype.is_floating_point:
        return (floored(magnitudes.amax(dim=0)) / form.weight_step / (peaks / form.input_step)).sqrt()
    # Each row gets a scale of its own later, so only its proportions count.
    scale = (floored((magnitudes / floored(magnitudes.amax(dim=1, keepdim=True))).amax(dim=0)) / peaks).sqrt()
    return scale * (form.limit * form.input_step / HEADROOM / (peaks * scale).max())


def convert_part(block: Weights, part: str, peaks: Mapping[str, Tensor], form: Format) -> dict[str, Tensor]:
    """`peaks` has, for each layer, the largest magnitude seen in each input channel."""
    converted = dict(block)
    for layer in PARTS[part]:
        dtype, weight = block[f"{layer}.weight"].dtype, block[f"{layer}.weight"].float()
        scale = _input_scale(weight, peaks[layer].to(weight.device), form).clamp(2**-12, 2**12).to(dtype)
        for name in (f"{source}.{kind}" for source in _FOLDS.get(layer, ()) for kind in ("weight", "bias")):
            converted[name] = block[name] * (scale if block[name].ndim == 1 else scale[:, None])
        if layer not in _FOLDS:
            converted[f"{layer}.input_scale"] = scale
        weight = weight / scale
        if not form.dtype.is_floating_point:
            rows = (weight.abs().amax(dim=1) / (form.limit * form.weight_step)).clamp(min=2**-14).to(dtype)
            converted[f"{layer}.output_scale"] = rows
            weight = weight / rows[:, None]
        converted[f"{layer}.weight"] = form.encode(weight, form.weight_step)
    return converted


def block_peaks(peaks: Mapping[str, Tensor], index: int) -> dict[str, Tensor]:
    return {layer: peaks[f"blocks.{index}.{layer}"] for layers in PARTS.values() for layer in layers}


def convert_block(
    block: Weights, index: int, peaks: Mapping[str, Tensor], sensitive: Collection[str], form: Format
) -> dict[str, Tensor]:
    """`sensitive` names the parts to leave as they are, such as "blocks.0.mlp"."""
    for part in PARTS:
        if f"blocks.{index}.{part}" not in sensitive:
            block = convert_part(block, part, block_peaks(peaks, index), form)
    return dict(block)


def convert_outline(outline: DiT, sensitive: Collection[str], form: Format) -> DiT:
    """The shapes and types that converting each block would give."""
    peaks = {name.removesuffix(".weight"): tensor[0].float() for name, tensor in outline.weights.items()}
    weights, kinds = dict(outline.weights), {}
    for index, block in enumerate(outline.blocks):
        kind = (len(block), *(f"blocks.{index}.{part}" in sensitive for part in PARTS))
        if kind not in kinds:  # Arithmetic on outlines is slow, and most blocks are alike.
            kinds[kind] = convert_block(block, index, peaks, sensitive, form)
        weights |= {f"blocks.{index}.{name}": tensor for name, tensor in kinds[kind].items()}
    return DiT(outline.arch, weights)
