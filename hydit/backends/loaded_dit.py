"""The one owner of a DiT's tensors on the device, with their LoRAs.

The tensors change in place, because CUDA graphs hold their addresses.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from hydit.backends.base import Backend
from hydit.backends.checks import WeightCheck
from hydit.backends.denoiser import Denoiser
from hydit.components.memory import allocate_like
from hydit.host.devices import can_pin
from hydit.host.stamps import require_unchanged
from hydit.stages.layers import Weights
from hydit.stages.stage import DiT
from hydit.weights.checkpoint import Checkpoint, dit_digest, read_checkpoint
from hydit.weights.digests import norm_digest
from hydit.weights.lora import Updates, merged


class LoadedDiT:
    """Every change starts again from the checkpoint, so none leaves a trace, and no spare copy takes memory."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, on_host: tuple[str, ...] = ()
    ) -> None:
        """Matrices whose names end in one of `on_host` stay there."""
        self._device = device
        self._dtype = dtype
        self._changed: set[str] = set()
        # A file is mapped again if a change needs it. Until then its pages are not held.
        self._checkpoint = replace(checkpoint, weights={}) if checkpoint.source else checkpoint
        self.dit = self._allocate(on_host)
        self._write(checkpoint, checkpoint.weights.keys(), {}, {})
        self._unchanged = (dit_digest(checkpoint), checkpoint.quantization_key)
        self.identity: tuple[object, ...] = self._unchanged
        """That of the tensors as they are now: the checkpoint, its quantisation, and what has changed them."""
        self.context: object = None
        """All else that decides what the stages meet, such as the text encoders and the adapters' strengths."""

    def denoiser(self, dit: DiT, backend: Backend, engine_dir: str | Path, graphs: bool = True) -> Denoiser:
        """Return `dit`, which shares these weights, on a backend that is checked anew whenever they change."""
        return Denoiser(dit, backend, graphs, WeightCheck(Path(engine_dir), lambda: (self.identity, self.context)))

    def change(self, replacements: Weights, updates: Updates) -> None:
        """Make the DiT the checkpoint with some tensors replaced, and then some updated."""
        wanted = {*replacements, *updates}
        self._changed |= wanted  # So that a failure half way is mended by the next call.
        if not self._changed:
            return
        if source := self._checkpoint.source:
            require_unchanged(source.stamps)
            if not self._checkpoint.weights:
                weights = read_checkpoint(source.path, self._checkpoint.load_key).weights
                self._checkpoint = replace(self._checkpoint, weights=weights)
        self._write(self._checkpoint, self._changed, replacements, updates)
        self._changed = wanted
        changes = [norm_digest(self.dit.weights[name] for name in sorted(wanted))] if wanted else []
        self.identity = (*self._unchanged, *changes)

    def _allocate(self, on_host: tuple[str, ...]) -> DiT:
        meta = self._checkpoint.meta_dit(self._dtype)
        for_device = {name: tensor for name, tensor in meta.weights.items() if not name.endswith(on_host)}
        weights = dict(allocate_like(for_device, self._device))
        for_host = {name: tensor for name, tensor in meta.weights.items() if name not in for_device}
        weights.update(allocate_like(for_host, torch.device("cpu"), pinned=can_pin(self._device)))
        return self._checkpoint.dit(weights)

    def _write(self, checkpoint: Checkpoint, names: Collection[str], replacements: Weights, updates: Updates) -> None:
        def tensor_of(name: str) -> Tensor:
            tensor = replacements[name] if name in replacements else checkpoint.read(name, self._device)
            if name in updates:
                tensor = merged(tensor.to(self._device), updates[name])
            return tensor.to(self._device, self._dtype)

        for name, tensor in checkpoint.device_tensors(names, tensor_of):
            self.dit.weights[name].copy_(tensor)
