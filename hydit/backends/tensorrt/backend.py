"""`--infer-mode trt`: build what is lacking, load it, check it against PyTorch, and hand out runners."""

import logging
from pathlib import Path

import torch

from hydit.backends.attention import time_kernels
from hydit.backends.graphs import time_ms
from hydit.backends.probes import TOLERANCES, error_from_float32, random_arguments
from hydit.backends.tensorrt.build import Builder, signatures
from hydit.backends.tensorrt.engine import Context, Engine
from hydit.backends.tensorrt.export import Signature
from hydit.backends.tensorrt.library import load_library
from hydit.backends.tensorrt.profiles import Profiles, Shape
from hydit.backends.tensorrt.runner import IN_ENGINE, EngineRunner
from hydit.errors import EngineError, InputError
from hydit.model.dit import DiT
from hydit.model.stages import BEFORE_ATTENTION, BLOCK

log = logging.getLogger(__name__)


class TensorRTBackend:
    name = "trt"
    graphs = True

    def __init__(self, folder: Path, device: torch.device, usual_tokens: int, attention: str = "auto") -> None:
        self.library = load_library().title
        self.notes: dict[Shape, str] = {}
        self.folder, self.device, self.attention = folder, device, attention
        self._profiles, self._usual_tokens = Profiles.read(folder), usual_tokens
        self._engines: dict[Signature, Engine] = {}
        self._checked: set[tuple[Signature, Shape]] = set()

    def runner(self, dit: DiT, batch: int, tokens: int) -> EngineRunner:
        shape, float32 = (batch, tokens), dit.dtype == torch.float32
        profiles = self._profiles.settle(self._usual_tokens, float32)
        if not profiles.covers(shape):
            remedy = "fp32 is for debugging; use fp16" if self._profiles.covers(shape) else "see `hydit build --help`"
            raise InputError(f"batch {batch} x {tokens} tokens is outside the engines' range, {profiles}: {remedy}")
        builder = Builder(self.folder, profiles, self.device)
        wanted = signatures(dit, self.attention)
        builder.ensure(signature for signature in wanted if signature not in self._engines)

        def bind(chosen: list[Signature]) -> EngineRunner:
            contexts = {s: Context(self._load(builder, s), profiles.index(shape), shape) for s in chosen}
            runner = EngineRunner(dit.arch, contexts)
            for signature in chosen:
                self._check(runner, signature, shape)
            return runner

        # The manifest of the block's first engine records the choice.
        holder = builder.recipe(next(s for s in wanted if s.stage in (BLOCK, BEFORE_ATTENTION))).name
        key = f"{torch.cuda.get_device_name(self.device)}, {batch}x{tokens}"
        recorded = builder.store.manifest(holder).attention.get(key)
        if self.attention == "engine":
            runner, choice = bind(wanted), IN_ENGINE
        elif recorded:
            choice = recorded["choice"]
            runner = bind(signatures(dit, "engine" if choice == IN_ENGINE else "split"))
        else:
            runner = bind(wanted)
            times = self._time_attention(runner, dit, shape)
            choice = min(times, key=times.__getitem__)
            try:
                choice = builder.store.record_attention(holder, key, {"choice": choice, "block_ms": times})["choice"]
            except OSError as error:
                log.warning("The next run will measure attention again: cannot write to %s (%s).", self.folder, error)
        runner.attention = choice
        where = "in the engine" if choice == IN_ENGINE else f"by {choice}, between engines"
        self.notes[shape] = f"{'fixed' if shape in profiles.fixed else 'dynamic'} profile, self-attention {where}"
        return runner

    def _load(self, builder: Builder, signature: Signature) -> Engine:
        if signature not in self._engines:
            name = builder.recipe(signature).name
            self._engines[signature] = Engine(builder.library, builder.store, name, signature)
        return self._engines[signature]

    def _check(self, runner: EngineRunner, signature: Signature, shape: Shape) -> None:
        if (signature, shape) in self._checked:
            return
        stage, engine = signature.stage, self._engines[signature]
        like = {port.name: torch.empty(port.at(*shape), dtype=port.dtype, device="meta") for port in signature.weights}
        weights, inputs = random_arguments(stage, runner.arch, like, *shape, self.device)
        error = error_from_float32(stage, weights, inputs, runner(stage, weights, *inputs))
        if error > (tolerance := TOLERANCES[signature.dtype]):
            raise EngineError(
                f"the engine {engine.name} is refused: at batch {shape[0]}, {shape[1]} tokens it is {error:.1e} from "
                f"PyTorch, and the limit is {tolerance:.0e}. Run `hydit engines remove {engine.name}` to have it "
                "rebuilt. If that does not help, use another TensorRT version, or --infer-mode fa"
            )
        engine.save_kernels()
        self._checked.add((signature, shape))

    def _time_attention(self, runner: EngineRunner, dit: DiT, shape: Shape) -> dict[str, float]:
        """Milliseconds for a whole block, each way that `runner` has engines for."""
        weights, inputs = random_arguments(BLOCK, dit.arch, dit.blocks[0], *shape, self.device)
        kernels = time_kernels(*runner(BEFORE_ATTENTION, weights, *inputs[:4]))
        ways = sorted(kernels, key=kernels.__getitem__)[:1] + [IN_ENGINE] * (self.attention == "auto")
        if not ways:
            raise InputError("PyTorch has no fused attention for this model on this GPU; use --trt-attention engine")
        times = {}
        for runner.attention in ways:
            times[runner.attention] = round(time_ms(lambda: runner(BLOCK, weights, *inputs)), 4)
        return times
