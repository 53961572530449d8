"""`--infer-mode trt`: build what is lacking, load it, check it against PyTorch, and choose among equals by timing."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from hydit.backends.attention import time_kernels
from hydit.backends.base import Backend
from hydit.backends.graphs import side_stream, time_ms, time_once_ms
from hydit.backends.probes import random_arguments, random_latents, require_correct, require_decodes
from hydit.backends.tensorrt import decoder
from hydit.backends.tensorrt.build import Builder, signatures, stage_signatures
from hydit.backends.tensorrt.engine import Context, Engine
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles, Ranges, Shape, Use, record_use
from hydit.backends.tensorrt.runner import IN_ENGINE, EngineRunner
from hydit.backends.tensorrt.signature import Signature
from hydit.errors import EngineError, InputError
from hydit.model.dit import DiT
from hydit.model.stages import BEFORE_ATTENTION, BLOCK
from hydit.request import Size
from hydit.settings import Settings
from hydit.vae import Decoder, Vae

log = logging.getLogger(__name__)


class TensorRTBackend(Backend):
    name = "trt"
    graphs = True

    def __init__(self, settings: Settings, device: torch.device, usual_size: Size) -> None:
        super().__init__()
        self.settings, self.device, self._usual_size = settings, device, usual_size
        self._builder = Builder(Path(settings.engine_dir), device)
        self._store = self._builder.store
        self._profiles = Profiles.read(self._store.folder)
        self.library = self._builder.library.title
        self._engines: dict[str, Engine] = {}
        self._checked: set[tuple[str, tuple[int, ...]]] = set()
        self._decoder: tuple[Vae, Size, Decoder] | None = None

    def record_use(self, batch: int, size: Size) -> None:
        record_use(self._store.folder, Use(batch, *size))

    def runner(self, dit: DiT, batch: int, tokens: int) -> EngineRunner:
        shape, attention = (batch, tokens), self.settings.attention
        profiles = self._profiles.settle(self._usual_size, dit.dtype == torch.float32)
        if not profiles.covers(shape):
            remedy = "fp32 is for debugging; use fp16" if self._profiles.covers(shape) else "see `hydit build --help`"
            raise InputError(f"batch {batch} x {tokens} tokens is outside the engines' range, {profiles}: {remedy}")
        ranges, wanted = Ranges.for_dit(profiles), signatures(dit, attention)
        self._builder.ensure((signature, ranges) for signature in wanted)

        choice, times = IN_ENGINE, {}
        if attention != "engine":
            holder = next(signature for signature in wanted if signature.stage in (BLOCK, BEFORE_ATTENTION))
            times = self._timings(
                holder, ranges, "self-attention", shape, partial(self._time_attention, dit, ranges, shape)
            )
            choice = min(times, key=times.__getitem__)
        runner = self._bind(dit, signatures(dit, "engine" if choice == IN_ENGINE else "split"), ranges, shape)
        runner.attention = choice
        where = "in the engine" if choice == IN_ENGINE else f"by {choice}, between engines"
        measured = "".join(f"; {way} {ms:.2f} ms a block" for way, ms in times.items())
        self.notes[shape] = (
            f"{'fixed' if shape in ranges.fixed else 'dynamic'} profile, self-attention {where}{measured}"
        )
        return runner

    def decoder(self, vae: Vae, size: Size) -> Decoder:
        if self._decoder is None or self._decoder[:2] != (vae, size):
            with torch.cuda.device(self.device), side_stream():
                self._decoder = vae, size, self._new_decoder(vae, size)
            torch.cuda.empty_cache()
        return self._decoder[2]

    def _new_decoder(self, vae: Vae, size: Size) -> Decoder:
        wish = self.settings.vae
        if wish == "engine" and size[0] * size[1] > decoder.MAX_AREA:
            raise InputError(f"the VAE's engine reaches the area of 1280x1280, not {size[0]}x{size[1]}; drop --trt-vae")
        often = size in decoder.decoder_sizes(self._profiles.settle(self._usual_size, float32=False))
        if wish == "torch" or (wish == "auto" and not often):
            return vae
        signature, ranges = decoder.decoder_signature(vae, size), ONE_SHAPE
        try:
            self._builder.ensure([(signature, ranges)])
            engine = self._load(signature, ranges)
            candidate = decoder.EngineDecoder(engine, vae)
            if (engine.name, size) not in self._checked:
                require_decodes(candidate, vae, size, f"the engine {engine.name}", "Use --trt-vae torch")
                engine.save_kernels()
                self._checked.add((engine.name, size))
        except EngineError as error:
            if wish == "engine":
                raise
            log.warning("PyTorch will decode the pictures, because %s", error)
            return vae
        ways: dict[str, Decoder] = {IN_ENGINE: candidate, "torch": vae}

        def measure() -> dict[str, float]:
            return {name: time_once_ms(partial(way, random_latents(vae, size))) for name, way in ways.items()}

        if wish == "engine":
            return candidate
        times = self._timings(signature, ranges, "decoding", size, measure)
        return ways[min(times, key=times.__getitem__)]

    def _timings(
        self, holder: Signature, ranges: Ranges, what: str, shape: Shape, measure: Callable[[], dict[str, float]]
    ) -> dict[str, float]:
        """Milliseconds for each way, as measured at first use and kept in the manifest of `holder`."""
        name = self._builder.recipe(holder, ranges).name
        key = f"{what} at {shape[0]}x{shape[1]} on {torch.cuda.get_device_name(self.device)}"
        if not (record := self._store.manifest(name).choices.get(key)):
            times = {way: round(ms, 4) for way, ms in measure().items()}
            record = self._store.record_choice(name, key, {"choice": min(times, key=times.__getitem__), "ms": times})
        return record["ms"]

    def _load(self, signature: Signature, ranges: Ranges) -> Engine:
        if (name := self._builder.recipe(signature, ranges).name) not in self._engines:
            self._engines[name] = Engine(self._builder.library, self._store, name, signature)
        return self._engines[name]

    def _bind(self, dit: DiT, wanted: list[Signature], ranges: Ranges, shape: Shape) -> EngineRunner:
        engines = {signature: self._load(signature, ranges) for signature in wanted}
        contexts = {s: Context(engine, ranges.index(shape), ranges.sizes(shape)) for s, engine in engines.items()}
        runner = EngineRunner(dit.arch, contexts)
        for signature, engine in engines.items():
            if (engine.name, shape) not in self._checked:
                remedy = (
                    f"Run `hydit engines remove {engine.name}` to have it rebuilt. If that does not help, use another "
                    "TensorRT version, or --infer-mode fa"
                )
                subject = f"the engine {engine.name}"
                require_correct(runner, signature.stage, dit.arch, signature.outline(), shape, subject, remedy)
                engine.save_kernels()
                self._checked.add((engine.name, shape))
                torch.cuda.empty_cache()
        return runner

    def _time_attention(self, dit: DiT, ranges: Ranges, shape: Shape) -> dict[str, float]:
        """Milliseconds for a whole block, each way. No other engine is loaded for it, since each takes GPU memory."""
        block = dit.blocks[dit.arch.depth // 2]
        runner = self._bind(dit, stage_signatures(BLOCK, dit.arch, block, self.settings.attention), ranges, shape)
        weights, inputs = random_arguments(BLOCK, dit.arch, block, *shape, self.device)
        kernels = time_kernels(*runner(BEFORE_ATTENTION, weights, *inputs[:4]))
        ways = sorted(kernels, key=kernels.__getitem__)[:1] + [IN_ENGINE] * (self.settings.attention == "auto")
        if not ways:
            raise InputError("PyTorch has no fused attention for this model on this GPU; use --trt-attention engine")
        times = {}
        for way in ways:
            runner.attention = way
            times[way] = time_ms(partial(runner, BLOCK, weights, *inputs))
        return times
