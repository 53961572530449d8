"""Weights that are stored in few bits: ComfyUI's formats, and GGUF. Each can be widened when it is read."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hydit.catalog.layout import read_header
from hydit.errors import InputError, first_line, is_out_of_memory
from hydit.messages import Message
from hydit.stages.layers import Weights
from hydit.stages.quantization import INT8, from_convrot, group_size, hadamard_transform
from hydit.stages.stage import Shapes
from hydit.weights.kitchen import LAYOUTS, BlockScaled

_SCALES = (".scale_weight", ".weight_scale", ".weight_scale_inv")
"""All three multiply the weight of their layer."""
_FOR_FP8_KERNELS = ("scaled_fp8", ".scale_input", ".input_scale")
"""These say how to round activations, which hydit does in its own way."""
COMFY_FORMAT = ".comfy_quant"
"""After a layer's name, it holds the JSON that gives the layer's format."""
_GGUF = ".gguf"
"""After a tensor's name, it holds that tensor's type in GGUF and then its shape."""
_HINT = re.compile(r"(^|\.)comfy_")
"""Such a tensor holds JSON for ComfyUI, such as a layer's format or the attention kernel that suits it."""
_OTHER_QUANTIZERS = {
    "bitsandbytes__nf4": "bitsandbytes NF4",
    "bitsandbytes__fp4": "bitsandbytes FP4",
    ".SCB": "bitsandbytes LLM.int8",
    ".wscales": "SVDQuant (Nunchaku)",
    ".qzeros": "GPTQ / AWQ",
    ".weight._data": "optimum-quanto",
    "_weight_qdata": "torchao",
    ".weight_packed": "compressed-tensors",
    ".svd_up": "SDNQ",
    ".biases": "MLX",
}
"""By the end of a name that only their files have."""
_FP8 = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_SAMPLED_VALUES = 4096
_CONVROT_GROUPS = (4, 16, 64, 256, 1024, 4096)


def read_gguf(path: Path) -> dict[str, Tensor]:
    """Return the bytes of each tensor, mapped from the file, beside what `Dequantized` needs to read them."""
    from gguf import GGUFReader

    reader = GGUFReader(path)
    state = {}
    for tensor in reader.tensors:
        original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")  # ComfyUI's converter reshapes some.
        shape = original.contents() if original else tensor.shape[::-1].tolist()
        with warnings.catch_warnings(action="ignore"):  # The mapping is read-only, and nothing writes to it.
            state[tensor.name] = torch.from_numpy(tensor.data.reshape(-1).view("uint8"))
        state[tensor.name + _GGUF] = torch.tensor([int(tensor.tensor_type), *shape])
    return state


def formats_in_header(path: Path) -> dict[str, Tensor]:
    """Return the layers' formats that a safetensors file has in its header, as the tensors that others have."""
    header = read_header(path)
    layers = json.loads(header.metadata.get("_quantization_metadata", "{}")).get("layers", {})
    first = f".{next(iter(layers), '')}.weight"
    prefixes = (name.removesuffix(first[1:]) for name in header.tensor_names if f".{name}".endswith(first))
    prefix = min(prefixes, key=len, default="")  # Some headers leave out what all the tensors' names begin with.
    encoded = {prefix + layer: list(json.dumps(form).encode()) for layer, form in layers.items()}
    return {layer + COMFY_FORMAT: torch.tensor(text, dtype=torch.uint8) for layer, text in encoded.items()}


def _unread(source: object, name: str, kind: str) -> InputError:
    fault = Message("{source} is quantised to {kind} ({name})", source=source, kind=kind, name=name)
    remedy = Message("give a file in 16 bits, in FP8, in GGUF, or in ComfyUI's INT8, NVFP4, MXFP8 or W4A8")
    return InputError("{fault}, which hydit does not read; {remedy}", fault=fault, remedy=remedy)


def require_known_quantization(names: Collection[str], source: object) -> None:
    for ending, kind in _OTHER_QUANTIZERS.items():
        for name in names:
            if name.endswith(ending):
                raise _unread(source, name, kind)


class LazyWeights(Mapping[str, Tensor]):
    """A state dict whose tensors are worked out when they are asked for, so that they are never all in memory."""

    names: Collection[str]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class Dequantized(LazyWeights):
    """A state dict of plain tensors."""

    def __init__(self, state: Weights, source: object) -> None:
        """This raises an InputError that names `source` if the weights are quantised in any other way."""
        self._source = source
        require_known_quantization(state, source)
        self._formats = {
            name.replace(COMFY_FORMAT, ".weight"): self._form(name, tensor)
            for name, tensor in state.items()
            if name.endswith(COMFY_FORMAT)
        }
        self._block_scaled = {
            name: self._block_scaled_layer(name, state)
            for name, form in self._formats.items()
            if form.get("format") in LAYOUTS and name in state
        }
        taken = {name for layer in self._block_scaled.values() for name in layer.names}
        self._stored: dict[str, Tensor] = {}
        self._scales: dict[str, Tensor] = {}
        self._gguf: dict[str, list[int]] = {}
        for name, tensor in state.items():
            stem = name.rpartition(".")[0]
            if name in taken or _HINT.search(name):
                continue
            if name.endswith(_SCALES):
                self._scales[f"{stem}.weight"] = tensor
            elif name.endswith(_GGUF):
                self._gguf[stem] = tensor.tolist()
            elif not name.endswith(_FOR_FP8_KERNELS):
                fp8 = _FP8.get(self._formats.get(name, {}).get("format", ""))
                self._stored[name] = tensor.view(fp8) if fp8 and tensor.dtype == torch.uint8 else tensor
        self.names = {**self._stored, **self._block_scaled}
        self._rotation_groups = {
            name: self._rotation_group(name)
            for name, tensor in self._stored.items()
            if name.endswith("weight") and not tensor.is_floating_point() and name not in self._gguf
        }
        for name, scale in self._scales.items():
            if name not in self._stored or not scale.is_floating_point() or not _fits(scale, self._stored[name]):
                raise self._unread(name, Message("scaled blocks"))
        is_scaled = bool(self._scales) or any(name.endswith(_FOR_FP8_KERNELS) for name in state)
        for name, tensor in self._stored.items():
            is_bare_fp8 = tensor.dtype in _FP8.values() and tensor.ndim > 1 and name not in self._scales
            if is_bare_fp8 and (name in self._formats or _looks_scaled(tensor, is_scaled)):
                raise InputError(
                    "{source} has {name} in scaled FP8, and lacks its scale; give a file that has it",
                    source=source,
                    name=name,
                )

    @property
    def is_quantized(self) -> bool:
        return bool(self._scales or self._gguf or self._block_scaled)

    @property
    def shapes(self) -> Shapes:
        """The shape of each tensor, which costs no reading."""
        stored = {name: tuple(tensor.shape) for name, tensor in self._stored.items()}
        stored |= {name: layer.shape for name, layer in self._block_scaled.items()}
        return stored | {name: tuple(shape) for name, (_, *shape) in self._gguf.items()}

    def is_int8(self, name: str) -> bool:
        return name in self._rotation_groups

    def has_own_rotation(self, name: str) -> bool:
        """Return whether a weight is in INT8, and rotated as hydit would rotate it."""
        return name in self._rotation_groups and self._rotation_groups[name] == group_size(self._stored[name].shape[-1])

    def __getitem__(self, name: str) -> Tensor:
        return self.widened(name, lambda tensor: tensor)

    def widened(self, name: str, move: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a tensor that has been moved. A GPU gets the stored bytes, and widens them to the same bits."""
        if name in self._gguf:
            return move(self._from_gguf(name))
        if name in self._block_scaled:
            return self._from_blocks(name, move)
        if size := self._rotation_groups.get(name):
            weight, channel_scale = self.rotated(name, move)
            return hadamard_transform(weight.float(), size).mul_(channel_scale[:, None] * INT8.weight_step)
        tensor = move(self._stored[name])
        if name not in self._scales:
            return tensor
        return tensor.to(torch.float32) * self._scales[name].to(tensor.device).float().view(
            -1, *[1] * (tensor.ndim - 1)
        )

    def rotated(self, name: str, move: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Return a weight that ComfyUI has rotated, and its channels' scales, as `quantize_weight` would."""
        weight = move(self._stored[name])
        scale = self._scales[name].to(weight.device).flatten().expand(len(weight))
        return from_convrot(weight, scale, self._rotation_groups[name])

    def _unread(self, name: str, kind: str) -> InputError:
        return _unread(self._source, name, kind)

    def _form(self, name: str, text: Tensor) -> dict[str, Any]:
        try:
            form = json.loads(text.numpy().tobytes())
            return {**form.get("params", {}), **form, "format": str(form.get("format", ""))}
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                "{source} has {name}, which is not the JSON of a layer's format ({error}); give another file",
                source=self._source,
                name=name,
                error=error,
            ) from error

    def _block_scaled_layer(self, name: str, state: Weights) -> BlockScaled:
        try:
            return BlockScaled(name.removesuffix(".weight"), self._formats[name], state)
        except KeyError as error:
            raise InputError(
                "{source} has {name} in {format}, and lacks {part}; give another file",
                source=self._source,
                name=name,
                format=self._formats[name]["format"],
                part=error.args[0],
            ) from error

    def _from_blocks(self, name: str, move: Callable[[Tensor], Tensor]) -> Tensor:
        layer = self._block_scaled[name]
        try:
            return layer.widened(move)
        except (ValueError, TypeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                "comfy-kitchen cannot read {name} of {source} as {format} ({cause}); give another file",
                name=name,
                source=self._source,
                format=layer.format,
                cause=first_line(error),
            ) from error

    def _rotation_group(self, name: str) -> int:
        """Return the group in which ComfyUI rotated an integer weight, or 0. Without its word, that is unknown."""
        tensor = self._stored[name]
        form = self._formats.get(name, {})
        if tensor.dtype != torch.int8 or form.get("format") != "int8_tensorwise" or name not in self._scales:
            raise self._unread(name, form.get("format") or str(tensor.dtype).removeprefix("torch."))
        if not form.get("convrot"):
            return 0
        size = form.get("convrot_groupsize", 256)
        if size not in _CONVROT_GROUPS or tensor.ndim != 2 or tensor.shape[1] % size:
            raise self._unread(name, f"convrot {size!r:.20}")
        return size

    def _from_gguf(self, name: str) -> Tensor:
        import gguf

        number, *shape = self._gguf[name]
        kind = gguf.GGMLQuantizationType(number)
        _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if kind.name in ("F32", "F16", "BF16"):
            dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind.name]
            return self._stored[name].view(dtype).view(shape)
        try:
            values = gguf.dequantize(self._stored[name].view(-1, block_bytes).numpy(), kind)
        except NotImplementedError as error:
            raise self._unread(name, kind.name) from error
        return torch.from_numpy(values).view(shape)


def _fits(scale: Tensor, weight: Tensor) -> bool:
    """A scale is one number, or one for each row."""
    return scale.numel() == 1 or scale.numel() == len(scale) == len(weight)


def _looks_scaled(weight: Tensor, is_in_scaled_file: bool) -> bool:
    """Scaling stretches a matrix to the end of FP8's range. A plain one's values are mostly far below 1."""
    if weight.flatten()[:_SAMPLED_VALUES].float().abs().mean() < 1:
        return False
    return is_in_scaled_file or bool(weight.half().abs().max() >= 0.9 * torch.finfo(weight.dtype).max)
