"""Keeping a DiT and its text encoders where the plan of memory for each job wants them."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from hydit.backends.loaded_dit import LoadedDiT
from hydit.backends.memory_plan import MARGIN, Held, MemoryPlan, MemoryPlanner, Workload
from hydit.components import memory
from hydit.components.encoder_weights import DEVICE, HOST, EncoderWeights, encoder_moves
from hydit.host.devices import describe
from hydit.host.private_torch import empty_pinned_cache
from hydit.host.system import trim_heap
from hydit.messages import warn
from hydit.request.settings import Settings
from hydit.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

DRIFT = MARGIN - 0.1e9
"""A job keeps its plan, and so its graphs, until others have taken or freed this much of the GPU."""


def held_by(loaded: LoadedDiT | None, encoders: Sequence[EncoderWeights]) -> Held:
    on_device, on_host = loaded.held() if loaded else Held()
    return Held(
        on_device + sum(encoder.bytes_at(DEVICE) for encoder in encoders),
        on_host + sum(encoder.bytes_at(HOST) for encoder in encoders),
    )


def place_weights(plan: MemoryPlan, loaded: LoadedDiT | None, encoders: Sequence[EncoderWeights]) -> None:
    """Whatever leaves the GPU does so before anything comes."""
    outward, inward = encoder_moves(encoders, plan.encoder_on_device, plan.encoder_on_host)
    for move in outward:
        move()
    has_moved = loaded is not None and loaded.place(plan.placement)
    if outward or inward or has_moved:
        torch.cuda.empty_cache()
    for move in inward:
        move()


def load_for_calibration(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, settings: Settings
) -> LoadedDiT:
    """With --low-vram every block is streamed, so that 16 bits fit where 8 do."""
    planner = MemoryPlanner(checkpoint, dtype, device, replace(settings, mode="torch"))
    workload = Workload.of_size(checkpoint.family.defaults.sizes[0], planner.dit.typical_batch)
    workload = workload._replace(has_phases=False)
    placement = planner.all_streamed if settings.low_vram else planner.plan(workload, workload, Held()).placement
    return LoadedDiT(checkpoint, device, dtype, placement)


class Residency:
    def __init__(self, planner: MemoryPlanner, loaded: LoadedDiT, encoders: Sequence[EncoderWeights] = ()) -> None:
        """`encoders` may grow."""
        self.planner = planner
        self.plan = MemoryPlan()
        self._loaded = loaded
        self._encoders = encoders
        self._job: Hashable = None
        self._share = 0.0
        """PyTorch's share of the GPU when the plan was made, and what others in this process have allocated since."""
        self._allocated = 0
        self._said = ""

    @property
    def is_short(self) -> bool:
        """Whether any weights have had to leave the GPU, or were told to."""
        return self._loaded.placement.prompt_on_host or not all(encoder.is_on_device for encoder in self._encoders)

    def plan_for(self, whole: Workload, tiled: Workload) -> MemoryPlan:
        """Return the plan that a job would get now. Nothing moves."""
        return self._plan_by(self.planner, whole, tiled)

    @contextmanager
    def job(self, whole: Workload, tiled: Workload, adapters: Hashable = None) -> Iterator[MemoryPlan]:
        """Make room for a job, which runs within. A change of `adapters` takes room of its own."""
        device = self.planner.device
        share = memory.pytorchs_share(device, self.planner.settings.max_vram)
        self._share += memory.allocated_bytes(device) - self._allocated
        job = (
            whole._replace(unloaded=0),
            tiled._replace(unloaded=0),
            adapters,
            len(self._encoders),
            self.planner.has_run,
        )
        try:
            if job != self._job or abs(share - self._share) > DRIFT:
                self._job = None
                self._follow(whole, tiled)
                self._job = job
                self._share = share
            yield self.plan
            self.planner.has_run = True
        except torch.OutOfMemoryError:
            self._job = None
            raise
        finally:
            self._allocated = memory.allocated_bytes(device)

    def trim(self) -> None:
        """Call it between a job's phases. They run on several streams, and PyTorch keeps spare memory for each."""
        if self.planner.settings.low_vram or not self._is_roomy():
            torch.cuda.empty_cache()
        if self.is_short and self.planner.device.type == "cuda":
            empty_pinned_cache()
            trim_heap()

    def release(self, needed: float) -> float:
        """Move blocks to the host, until the next job. Returns how many bytes of the GPU that has freed."""
        before = self._loaded.held().on_device
        blocks = self.planner.blocks
        streamed = min(self._loaded.placement.streamed + math.ceil(needed / min(blocks)), len(blocks))
        self._loaded.place(self.planner.all_streamed._replace(streamed=streamed))
        self._job = None
        return before - self._loaded.held().on_device

    def _plan_by(self, planner: MemoryPlanner, *workloads: Workload) -> MemoryPlan:
        whole, tiled = (workload._replace(runner_bytes=self._loaded.runner_bytes) for workload in workloads)
        return planner.plan(whole, tiled, held_by(self._loaded, self._encoders))

    def _is_roomy(self) -> bool:
        return memory.has_free(self.plan.work + MARGIN, self.planner.device, self.planner.settings.max_vram)

    def _follow(self, whole: Workload, tiled: Workload) -> None:
        self.plan = self.plan_for(whole, tiled)
        if self.is_short or not self._is_roomy():
            self._loaded.drop_graphs()  # The plan has counted their memory as free.
            torch.cuda.empty_cache()
            self.plan = self.plan_for(whole, tiled)
        place_weights(self.plan, self._loaded, self._encoders)
        self._loaded.run_in(self.plan.pieces, self.plan.graphs, self.plan.kept_runners)
        self._report(whole, tiled)

    def _report(self, whole: Workload, tiled: Workload) -> None:
        plan = self.plan
        planner = self.planner
        room = planner.room(held_by(self._loaded, self._encoders))
        if plan.spare < 0:
            warn(
                "This job may take {needed:.1f} GB of the GPU, and {room:.1f} are free, so it may fail or be very "
                "slow.",
                needed=(room - plan.spare) / 1e9,
                room=room / 1e9,
            )
        clauses = self._clauses(whole != tiled)
        if not clauses or planner.device.type != "cuda" or clauses == self._said:
            self._said = clauses
            return
        self._said = clauses
        advice = ""
        if plan.placement.streamed and planner.in_int8:
            is_spared = not self._plan_by(planner.in_int8, whole, tiled).placement.streamed
            advice = " With --precision int8 no block would be streamed." if is_spared else ""
        log.info("%s has %.1f GB for this job: %s.%s", describe(planner.device), room / 1e9, clauses, advice)

    def _clauses(self, has_tiles: bool) -> str:
        plan = self.plan
        streamed = plan.placement.streamed
        clauses = {
            f"{streamed} of {len(self.planner.blocks)} blocks are streamed": streamed,
            "blocks leave the GPU for the VAE": plan.placement.visiting,
            "the text encoder is streamed": not all(encoder.is_on_device for encoder in self._encoders),
            f"the batch runs in parts of {plan.pieces.batch}": plan.pieces.batch,
            "the layers run in chunks": plan.pieces.chunk,
            "the VAE runs in tiles": plan.tiled and has_tiles,
        }
        return "; ".join(clause for clause, holds in clauses.items() if holds)
