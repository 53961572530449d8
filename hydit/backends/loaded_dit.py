"""The one owner of a DiT's tensors as they run, converted and with their LoRAs, on the device or on the host.

LoRAs change the tensors in place, because CUDA graphs hold their addresses. A block that moves keeps its `Tensor`s too,
since DiTs hold those, and the graphs go.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from hydit.backends.base import Backend
from hydit.backends.checks import WeightCheck
from hydit.backends.denoiser import Denoiser
from hydit.backends.memory_plan import Held, Placement
from hydit.components.memory import CPU, allocate_like, slab_bytes
from hydit.host.devices import synchronize
from hydit.host.stamps import require_unchanged
from hydit.request.settings import WHOLE, Pieces
from hydit.stages.layers import Weights
from hydit.stages.stage import DiT, StepShape
from hydit.weights.checkpoint import Checkpoint, dit_digest, read_checkpoint
from hydit.weights.digests import norm_digest
from hydit.weights.lora import Updates, merged

RESIDENT = Placement()

Group = tuple[str, ...]
"""The names of the weights that move together."""


class _ChangedWeights(NamedTuple):
    """A checkpoint with some tensors replaced, and then some updated."""

    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    replacements: Weights
    updates: Updates

    def tensor(self, name: str) -> Tensor:
        tensor = self.replacements[name] if name in self.replacements else self.checkpoint.read(name, self.device)
        if name in self.updates:
            read = partial(self.checkpoint.read, device=self.device)
            tensor = merged(tensor.to(self.device), self.updates[name], read)
        return tensor.to(self.device, self.dtype)

    def read_late(self, names: Sequence[str]) -> Iterator[Tensor]:
        """The file is mapped for just this long."""
        yield from map(self._replace(checkpoint=_mapped(self.checkpoint)).tensor, names)
        if source := self.checkpoint.source:
            require_unchanged(source.stamps)


def _mapped(checkpoint: Checkpoint) -> Checkpoint:
    """Return it with its tensors, which must be those that it had."""
    if checkpoint.source is None:
        return checkpoint
    require_unchanged(checkpoint.source.stamps)
    if checkpoint.weights:
        return checkpoint
    return replace(checkpoint, weights=read_checkpoint(checkpoint.source.path, checkpoint.load_key).weights)


class LoadedDiT:
    """Every change starts again from the checkpoint, so none leaves a trace, and no spare copy takes memory."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, placement: Placement = RESIDENT
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._changed: set[str] = set()
        # A file is mapped again if a change needs it. Until then its pages are not held.
        self._checkpoint = replace(checkpoint, weights={}) if checkpoint.source else checkpoint
        meta = checkpoint.meta_dit(dtype)
        self._blocks = list(map(tuple, meta.block_matrices()))
        self._prompt = tuple(meta.prompt_matrices())
        self._sizes = {
            group: slab_bytes(meta.weights[name] for name in group) for group in (*self._blocks, self._prompt)
        }
        self._on_host: dict[Group, bool] = {}
        """Whether each group that lies there is pinned."""
        self._denoisers: WeakSet[Denoiser] = WeakSet()
        self._pieces = WHOLE
        self._graphs = True
        self._kept_runners = 0
        self.placement = placement
        self.dit = checkpoint.dit(self._allocate(meta.weights))
        self._write(checkpoint, checkpoint.weights.keys(), {}, {})
        self._unchanged = (dit_digest(checkpoint), checkpoint.quantization_key)
        self.identity: tuple[object, ...] = self._unchanged
        """That of the tensors as they are now: the checkpoint, its quantisation, and what has changed them."""
        self.context: object = None
        """All else that decides what the stages meet, such as the text encoders and the adapters' strengths."""

    def denoiser(self, dit: DiT, backend: Backend, engine_dir: str | Path) -> Denoiser:
        """Return `dit`, which shares these weights, on a backend that is checked anew whenever they change."""
        denoiser = Denoiser(dit, backend, check=WeightCheck(Path(engine_dir), lambda: (self.identity, self.context)))
        self._denoisers.add(denoiser)
        self.run_in(self._pieces, self._graphs, self._kept_runners)
        return denoiser

    def run_in(self, pieces: Pieces, graphs: bool, kept_runners: int = 0) -> None:
        """Set how its denoisers run. A graph can copy only from pinned memory."""
        self._pieces = pieces
        self._graphs = graphs
        self._kept_runners = kept_runners
        is_pinned = all(self._on_host.get(block, True) for block in self._blocks)
        for denoiser in self._denoisers:
            denoiser.pieces = pieces
            denoiser.graphs = graphs and is_pinned
            denoiser.kept_runners = kept_runners

    def runner_bytes(self, shapes: Collection[StepShape], keeps_others: bool) -> float:
        """See `Backend.runner_bytes`. Only one of its denoisers runs a job."""
        return max((one.backend.runner_bytes(one.dit, shapes, keeps_others) for one in self._denoisers), default=0)

    def drop_graphs(self) -> None:
        for denoiser in self._denoisers:
            denoiser.drop_graphs()

    def held(self) -> Held:
        on_host = sum(self._sizes[group] for group in self._on_host)
        return Held(slab_bytes(self.dit.weights.values()) - on_host, on_host)

    @torch.inference_mode(False)
    def place(self, placement: Placement) -> bool:
        """Return whether anything has moved. One group leaves for each that comes, so that neither side overflows."""
        wanted = self._for_host(placement)
        outward = [group for group in wanted if group not in self._on_host]
        inward = [group for group in self._on_host if group not in wanted]
        self.placement = placement
        if not (outward or inward):
            return False
        self.drop_graphs()
        synchronize(self._device)
        torch.cuda.empty_cache()
        for leaving, coming in zip_longest(outward, inward):
            if leaving:
                self._copy_into(self._empty(leaving, self.dit.weights, on_host=True))
            if coming:
                self._copy_into(self._empty(coming, self.dit.weights, on_host=False))
        self.run_in(self._pieces, self._graphs, self._kept_runners)
        return True

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Copy the visiting blocks to the device, for the time within."""
        indexes = self.placement.host_blocks(len(self._blocks))[self.placement.streamed :]
        on_host = {name: self.dit.weights[name].data for index in indexes for name in self._blocks[index]}
        if not on_host:
            yield
            return
        torch.cuda.empty_cache()
        try:
            for index in indexes:
                self._copy_into(allocate_like({name: on_host[name] for name in self._blocks[index]}, self._device))
            yield
        finally:
            synchronize(self._device)
            for name, kept in on_host.items():
                self.dit.weights[name].data = kept
            torch.cuda.empty_cache()

    def change(self, replacements: Weights, updates: Updates) -> None:
        """Make the DiT the checkpoint with some tensors replaced, and then some updated."""
        wanted = {*replacements, *updates}
        self._changed |= wanted  # So that a failure half way is mended by the next call.
        if not self._changed:
            return
        self._checkpoint = _mapped(self._checkpoint)
        synchronize(self._device)  # A streamed block may still be on its way.
        changed = self._write(self._checkpoint, self._changed, replacements, updates)
        self._changed = wanted
        held = self.dit.weights
        tensors = (held[name].to(self._device) if name in held else changed.tensor(name) for name in sorted(wanted))
        self.identity = (*self._unchanged, *([norm_digest(tensors)] if wanted else []))

    def _for_host(self, placement: Placement) -> list[Group]:
        blocks = [self._blocks[index] for index in placement.host_blocks(len(self._blocks))]
        return [*blocks, self._prompt] if placement.prompt_on_host and self._prompt else blocks

    def _allocate(self, templates: Weights) -> Weights:
        on_host = self._for_host(self.placement)
        weights: dict[str, Tensor] = {}
        for group in self._sizes:
            weights |= self._empty(group, templates, on_host=group in on_host)
        weights |= allocate_like({name: templates[name] for name in templates if name not in weights}, self._device)
        return {name: weights[name] for name in templates}

    def _empty(self, group: Group, templates: Weights, on_host: bool) -> Weights:
        """The prompt's matrices are pinned only if every block can be too."""
        own = {name: templates[name] for name in group}
        if not on_host:
            tensors = allocate_like(own, self._device)
            self._on_host.pop(group, None)
            return tensors
        others = [other for other, is_pinned in self._on_host.items() if is_pinned]
        counted = self._for_host(self.placement) if group == self._prompt else [*others, group]
        pinned = sum(self._sizes[one] for one in counted) <= self.placement.pinned
        tensors = allocate_like(own, CPU, pinned)
        self._on_host[group] = pinned and tensors[group[0]].is_pinned()
        return tensors

    def _copy_into(self, tensors: Weights) -> None:
        """Give the DiT's weights these tensors' memory."""
        for name, tensor in tensors.items():
            self.dit.weights[name].data = tensor.copy_(self.dit.weights[name])

    def _write(
        self, checkpoint: Checkpoint, names: Collection[str], replacements: Weights, updates: Updates
    ) -> _ChangedWeights:
        changed = _ChangedWeights(checkpoint, self._device, self._dtype, replacements, updates)
        late = checkpoint.late_names
        held = [name for name in names if name not in late]
        for name, tensor in checkpoint.device_tensors(held, changed.tensor, {*replacements, *updates}, self._device):
            self.dit.weights[name].copy_(tensor)
        self.dit.use_late_weights(changed._replace(checkpoint=self._checkpoint).read_late)
        return changed
