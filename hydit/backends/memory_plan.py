"""The plan of memory for one job: which weights lie on the host, and in which pieces the job is drawn.

It goes by estimates and by what is free, and not by catching errors. When a card is full, Windows' driver gives host
memory instead, and the run only becomes very slow. docs/memory.md has the rules.
"""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import torch

from hydit.backends.base import can_run_triton
from hydit.components import memory
from hydit.components.memory import HostMemory, slab_bytes
from hydit.components.precision import eight_bit_precisions
from hydit.components.streaming import BUFFERS, spread
from hydit.errors import InputError
from hydit.host.devices import can_pin, describe
from hydit.messages import Message
from hydit.request.settings import EIGHT_BIT_PRECISIONS, WHOLE, Pieces, Settings
from hydit.request.sizes import MIN_SIDE, Size, token_count
from hydit.stages.stage import StepShape
from hydit.weights.checkpoint import Checkpoint

MARGIN = 0.35e9
"""Of the GPU, for the errors of the estimates, and for a desktop whose needs vary."""
LIBRARIES = 0.5e9
"""Of the GPU, for the kernels that a model's first job loads."""
HOST_RESERVE = 2e9
"""Of the host, for the rest of this process."""
SPARE_SHARE = 0.16
"""Of the host's memory, what a plan takes beyond the weights that the GPU could never hold."""
PINNED_SHARE = 1 / 3  # Windows pins at most a half.
CHUNK = 2048  # Tokens.
SHORT_STEP = 2500
"""Tokens of a batch. Python can keep ahead of a longer step, so no block gives way to the memory of its graph."""
EAGER_FACTOR = 2  # PyTorch's own operations keep more activations than the fused kernels.
GRAPH_FACTOR = 1.4  # A graph's pool gives nothing back, so its pieces are less often used again.
CONVERSION_COPIES = 4  # Of a matrix, in float32, while a LoRA is merged into it and it is quantised.


class Workload(NamedTuple):
    """All about a job that decides its memory."""

    steps: tuple[StepShape, ...]
    """One for each batch and size that it runs, without text."""
    images: int = 1
    prefix: int = 0
    """See `DiT.prompt_memory`."""
    vae: float = 0
    """The most bytes that the VAE takes at any time."""
    unloaded: float = 0
    """The bytes of networks that have yet to be loaded for it."""
    has_cached_steps: bool = False
    wants_graphs: bool = True
    has_phases: bool = True
    """Whether hydit knows when sampling begins and ends, as it does not in another framework's loop."""
    runner_bytes: Callable[[Collection[StepShape], bool], float] = lambda shapes, keeps_others: 0
    """See `Backend.runner_bytes`."""

    def kept_runners(self, graphs: bool) -> int:
        """Return `Denoiser.kept_runners`. In another framework's loop, lengths of text may alternate at each step."""
        return len(self.steps) if self.has_phases and not graphs else 0

    @classmethod
    def of_size(cls, size: Size, batch: int, vae: float = 0) -> "Workload":
        return cls((StepShape(batch, token_count(size)),), vae=vae)


class Placement(NamedTuple):
    """Where a DiT's large weights lie."""

    streamed: int = 0
    """How many of its blocks are copied from the host at each step."""
    prompt_on_host: bool = False
    pinned: float = 0
    """The most bytes on the host that are pinned."""
    visiting: int = 0
    """How many more are on the GPU only while it samples, and so leave room for the checks, the encoder and the VAE."""

    def host_blocks(self, total: int) -> list[int]:
        """Return the streamed ones, and then the visiting ones."""
        streamed = spread(self.streamed, total)
        others = [index for index in range(total) if index not in streamed]
        return streamed + [others[index] for index in spread(self.visiting, len(others))]


class _Work(NamedTuple):
    """The bytes that a job takes on the GPU beside the weights."""

    sampling: float
    peak: float


class MemoryPlan(NamedTuple):
    placement: Placement = Placement()
    pieces: Pieces = WHOLE
    tiled: bool = False
    graphs: bool = True
    work: float = 0
    """The most bytes that the job takes on the GPU beside the weights."""
    spare: float = math.inf
    """The bytes of the GPU that are left. It is negative if even this plan does not fit."""
    on_host: float = 0
    """The bytes of the DiT that lie there."""
    encoder_on_device: float = math.inf
    encoder_on_host: float = 0
    """These two are the most bytes of the text encoders in each place. The rest stays in their files."""
    kept_runners: int = 0


class Held(NamedTuple):
    """The bytes of the DiT and the text encoders that are now in each place, which a plan may use otherwise."""

    on_device: float = 0
    on_host: float = 0


class MemoryPlanner:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, settings: Settings) -> None:
        """`checkpoint` is as it loads in its precision. Only its sizes are read."""
        self.checkpoint = checkpoint
        self.dtype = dtype
        self.device = device
        self.settings = settings
        self.dit = checkpoint.meta_dit(dtype)
        weights = self.dit.weights
        self.blocks = [slab_bytes(weights[name] for name in names) for names in self.dit.block_matrices()]
        self._prompt = slab_bytes(weights[name] for name in self.dit.prompt_matrices())
        self._total = slab_bytes(weights.values())
        self._largest = max(weights[name].numel() for names in self.dit.block_matrices() for name in names)
        is_fused = settings.mode != "torch" and dtype != torch.float32 and can_run_triton()
        self.has_run = False
        """Whether what is free already tells what the libraries take."""
        self._is_eager = not is_fused or settings.trt_attention == "split"

    @cached_property
    def in_int8(self) -> "MemoryPlanner | None":
        """That for the same model in INT8, if it is not in 8 bits and could be."""
        offered = eight_bit_precisions(self.device, self.checkpoint.family.features)
        if self.checkpoint.quantization in EIGHT_BIT_PRECISIONS or "int8" not in offered:
            return None
        return MemoryPlanner(self.checkpoint.quantized("int8"), self.dtype, self.device, self.settings)

    @property
    def all_streamed(self) -> Placement:
        return Placement(len(self.blocks), prompt_on_host=True, pinned=self._pinned(memory.host_memory()))

    def room(self, held: Held) -> float:
        """Return the bytes of the GPU for the weights and the job."""
        share = memory.pytorchs_share(self.device, self.settings.max_vram)
        return (
            share - memory.allocated_bytes(self.device) + held.on_device - MARGIN - (0 if self.has_run else LIBRARIES)
        )

    def plan(self, whole: Workload, tiled: Workload, held: Held) -> MemoryPlan:
        """Plan from the memory that is free now. The workloads are the same job's, without tiles and with them."""
        host = memory.host_memory()
        return self.plan_within(whole, tiled, self.room(held), host._replace(available=host.available + held.on_host))

    def plan_within(self, whole: Workload, tiled: Workload, room: float, host: HostMemory) -> MemoryPlan:
        """Take the first plan that fits both memories, or else the one that comes nearest."""
        if self.settings.low_vram is False:
            return MemoryPlan(pieces=self.settings.pieces, graphs=whole.wants_graphs)
        available = host.available - HOST_RESERVE
        host_limit = min(available, max(self._total - room, 0) + SPARE_SHARE * host.total)
        plans = partial(self._candidates, whole, tiled, room, self._pinned(host))
        fitting = (plan for plan in plans() if plan.spare >= 0 and plan.on_host <= max(host_limit, self._prompt))
        plan = next(fitting, None) or min(plans(), key=lambda plan: (max(-plan.spare, 0), plan.on_host))
        has_encoder = not (self.settings.low_vram or plan.placement.prompt_on_host)
        return plan._replace(
            encoder_on_device=plan.spare if has_encoder else 0,
            encoder_on_host=min(available, SPARE_SHARE * host.total) - plan.on_host,
        )

    def require_room(self) -> None:
        """Refuse a model that cannot draw even the smallest picture here."""
        fault = self._shortage()
        if fault:
            could_int8 = self.in_int8 is not None and self.in_int8._shortage() is None
            remedy = "use --precision int8" if could_int8 else Message("free more memory, or use a smaller model")
            raise InputError("{fault}; {remedy}", fault=fault, remedy=remedy)

    def _pinned(self, host: HostMemory) -> float:
        return PINNED_SHARE * host.total if can_pin(self.device) else 0

    def _shortage(self) -> Message | None:
        if self.device.type != "cuda":
            return None
        room = memory.pytorchs_share(self.device, self.settings.max_vram)
        host = memory.host_memory().total
        least = Workload.of_size((MIN_SIDE, MIN_SIDE), batch=1)._replace(wants_graphs=False)
        plan = self.plan_within(least, least, room, HostMemory(host, host))
        figures = {"model": self.checkpoint.title, "device": describe(self.device), "room": room / 1e9}
        if plan.spare < 0:
            return Message(
                "{model} needs {needed:.1f} GB of the GPU with every block streamed, and {device} has {room:.1f} "
                "for it",
                **figures,
                needed=(room - plan.spare) / 1e9,
            )
        if plan.on_host + HOST_RESERVE > host:
            return Message(
                "{model} needs {needed:.1f} GB of the host's memory beside the {room:.1f} of {device}, and the host "
                "has {host:.1f}",
                **figures,
                needed=(plan.on_host + HOST_RESERVE) / 1e9,
                host=host / 1e9,
            )
        return None

    def _candidates(self, whole: Workload, tiled: Workload, room: float, pinned: float) -> Iterator[MemoryPlan]:
        """Those that change no bit come first."""
        for is_tiled in (True,) if self.settings.low_vram else (False, True):
            workload = tiled if is_tiled else whole
            for pieces in self._pieces(workload):
                eager = self._place(workload, pieces, room, pinned, graphs=False)._replace(tiled=is_tiled)
                if workload.wants_graphs and not self.settings.low_vram and self.settings.mode != "torch":
                    plan = self._place(workload, pieces, room, pinned, graphs=True)._replace(tiled=is_tiled)
                    is_short = all(step.batch * step.seq_len <= SHORT_STEP for step in self._steps(workload, pieces))
                    is_free = plan.placement.streamed == eager.placement.streamed
                    if (is_free or is_short) and self._bytes_of(plan.placement) <= pinned:
                        yield plan
                yield eager

    def _pieces(self, workload: Workload) -> list[Pieces]:
        """A part's size divides every batch, so that all parts have one shape, and one set of engines."""
        given = self.settings.pieces
        batch = max(step.batch for step in workload.steps)
        sizes = [size for size in range(workload.images, 0, -1) if workload.images % size == 0 and size < batch]
        found = [given, *(given._replace(batch=size) for size in sizes if size < (given.batch or batch))]
        if self.dit.takes_chunks and not given.chunk and any(step.seq_len > CHUNK for step in workload.steps):
            found.append(found[-1]._replace(chunk=CHUNK))
        return found

    def _steps(self, workload: Workload, pieces: Pieces, every_length: bool = False) -> set[StepShape]:
        """Return the longest shape of each kind that runs, or those with every length of text."""
        kinds = (
            self.dit.step_shapes(min(step.batch, pieces.batch or step.batch), step.image, step.reference)
            for step in workload.steps
        )
        return {shape._replace(chunk=pieces.chunk) for kind in kinds for shape in (kind if every_length else kind[-1:])}

    def _bytes_of(self, placement: Placement) -> int:
        return sum(self.blocks[index] for index in placement.host_blocks(len(self.blocks)))

    def _place(self, workload: Workload, pieces: Pieces, room: float, pinned: float, graphs: bool) -> MemoryPlan:
        """The matrices that only a prompt reads give way first, and then as few blocks as will do.

        Graphs hold the blocks' addresses, so beside them no block can visit.
        """
        total = len(self.blocks)
        kept = workload.kept_runners(graphs)
        runners = workload.runner_bytes(self._steps(workload, pieces, every_length=not kept), not kept)
        workload = workload._replace(unloaded=workload.unloaded + runners)
        works = [self._work(workload, pieces, graphs, count * max(self.blocks)) for count in range(BUFFERS + 1)]

        def plan_of(placement: Placement) -> MemoryPlan:
            work = works[min(placement.streamed + placement.visiting, BUFFERS)].peak
            on_host = self._bytes_of(placement) + placement.prompt_on_host * self._prompt
            spare = room - work - (self._total - on_host)
            return MemoryPlan(
                placement, pieces, graphs=graphs, work=work, spare=spare, on_host=on_host, kept_runners=kept
            )

        def can_sample(streamed: int) -> bool:
            on_device = self._total - self._prompt - self._bytes_of(Placement(streamed))
            return on_device + works[min(streamed, BUFFERS)].sampling <= room

        if not self.settings.low_vram and plan_of(Placement()).spare >= 0:
            return plan_of(Placement())
        if graphs or not workload.has_phases:
            placements = [Placement(count, True, pinned) for count in range(total + 1)]
        else:
            streamed = next(filter(can_sample, range(total)), total)
            placements = [Placement(streamed, True, pinned, count) for count in range(total - streamed + 1)]
        return next((plan for plan in map(plan_of, placements) if plan.spare >= 0), plan_of(placements[-1]))

    def _work(self, workload: Workload, pieces: Pieces, graphs: bool, buffers: float) -> _Work:
        """Graphs keep their activations between jobs. All else comes and goes in turn."""
        batch = max(step.batch for step in workload.steps)
        prompt = self.dit.prompt_memory(math.ceil(batch / workload.images), batch, workload.prefix)
        steps = list(map(self.dit.step_memory, self._steps(workload, pieces)))
        activations = [step.activations * (EAGER_FACTOR if self._is_eager else 1) for step in steps]
        sampling = buffers + max(activations)
        peak = max(sampling, workload.vae, prompt.work)
        if graphs and prompt.graph_inputs is not None:
            pools = sum(buffers + GRAPH_FACTOR * own for own in activations)
            # A further kind of step runs eagerly once, beside the graphs of the first.
            further = sampling if len(steps) > 1 or workload.has_cached_steps else 0
            peak = pools + prompt.graph_inputs + max(further, workload.vae, prompt.work)
        checking = buffers + max(step.check for step in steps)
        converting = CONVERSION_COPIES * 4 * self._largest
        peak = max(max(peak, checking) + prompt.conditioning, converting)
        return _Work(sampling + prompt.conditioning + workload.unloaded, peak + workload.unloaded)
