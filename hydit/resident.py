"""A checkpoint's tensors on the device. They change in place, because CUDA graphs hold their addresses."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from hydit.adapters.lora import Update, merged
from hydit.errors import InputError
from hydit.files import stamp
from hydit.model.dit import DiT, by_block
from hydit.model.eight_bit import BY_NAME
from hydit.model.layers import Weights
from hydit.model.rotary import reorder_heads
from hydit.packing import allocate_like
from hydit.quantization.convert import convert_block, convert_outline
from hydit.quantization.scales import Scales
from hydit.weights.checkpoint import read_checkpoint
from hydit.weights.fingerprint import fingerprint_of
from hydit.weights.locate import ModelFiles

Updates = Mapping[str, Sequence[Update]]


class Resident:
    """Every change starts again from the file, so none leaves a trace, and no spare copy takes memory."""

    def __init__(
        self,
        files: ModelFiles,
        device: torch.device,
        dtype: torch.dtype,
        scales: Scales | None,
        on_host: tuple[str, ...] = (),
    ) -> None:
        """Matrices whose names end in one of `on_host` stay there."""
        self._files, self._device, self._dtype, self._scales = files, device, dtype, scales
        self._stamp, self._changed = stamp(files.dit), set[str]()
        checkpoint = read_checkpoint(files.dit, files.load_key)
        self._arch, outline = checkpoint.arch, DiT.outline(checkpoint.arch, dtype)
        if scales:
            outline = convert_outline(outline, scales.sensitive, BY_NAME[scales.precision])
        rest = dict(outline.weights)
        hosted = {name: torch.empty_like(rest.pop(name), device="cpu") for name in list(rest) if name.endswith(on_host)}
        self.dit = DiT(self._arch, dict(allocate_like(rest, device)) | hosted)
        self._write(checkpoint.weights.keys(), checkpoint.weights, {}, {})
        self.fingerprint = fingerprint_of(self.dit.weights)
        """Of the checkpoint, whatever changes later."""

    @cached_property
    def _base(self) -> Weights:
        return read_checkpoint(self._files.dit, self._files.load_key).weights

    def change(self, replacements: Weights, updates: Updates) -> None:
        """Make the DiT the checkpoint with some tensors replaced, and then some updated."""
        wanted = {*replacements, *updates}
        self._changed |= wanted  # So that a failure half way is mended by the next call.
        if not self._changed:
            return
        if stamp(self._files.dit) != self._stamp:
            raise InputError(f"{self._files.dit} has changed since it was loaded; load it again")
        self._write(self._changed, self._base, replacements, updates)
        self._changed = wanted

    def _write(self, names: Collection[str], base: Weights, replacements: Weights, updates: Updates) -> None:
        for name, tensor in self._tensors(names, base, replacements, updates):
            self.dit.weights[name].copy_(tensor)

    def _tensors(
        self, names: Collection[str], base: Weights, replacements: Weights, updates: Updates
    ) -> Iterator[tuple[str, Tensor]]:
        """In 8 bits a block is converted whole, one at a time, so the 16-bit DiT is never all there."""

        def place(name: str) -> Tensor:
            tensor = replacements[name] if name in replacements else base[name]
            if name in updates:
                tensor = merged(tensor.to(self._device), updates[name])
            return reorder_heads(name, tensor.to(self._device, self._dtype), self._arch).contiguous()

        scales = self._scales
        yield from ((name, place(name)) for name in names if not (scales and name.startswith("blocks.")))
        if scales is None:
            return
        for index, members in enumerate(by_block({name: name for name in base})):
            if any(name in names for name in members.values()):
                block = {short: place(name) for short, name in members.items()}
                block = convert_block(block, index, scales.peaks, scales.sensitive, BY_NAME[scales.precision])
                yield from ((f"blocks.{index}.{short}", tensor) for short, tensor in block.items())
