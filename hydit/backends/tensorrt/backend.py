"""`--infer-mode trt`: choose a shape's profile, have its engines built, and rank the attention variants by timing."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from hydit.backends.base import Backend, Variant
from hydit.backends.probes import random_arguments
from hydit.backends.sdpa import time_kernels
from hydit.backends.tensorrt.build import Builder, buildable_attention
from hydit.backends.tensorrt.decoder import decoder_signature
from hydit.backends.tensorrt.decoding import choose_decoder, wants_engine
from hydit.backends.tensorrt.engine import Engine
from hydit.backends.tensorrt.housekeeping import trim_fixed_plans
from hydit.backends.tensorrt.loader import EngineLoader
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles, Ranges, Shape, Use, record_use
from hydit.backends.tensorrt.recipes import graph_digest
from hydit.backends.tensorrt.runner import IN_ENGINE, EngineRunner
from hydit.backends.tensorrt.signature import shared_signatures, signatures, stage_signatures
from hydit.backends.tensorrt.sizing import choose_ranges
from hydit.components.graphs import side_stream, time_ms
from hydit.components.low_vram import needs_low_vram
from hydit.components.vae_decoder import Decoder, VaeDecoder
from hydit.errors import EngineError, InputError, is_out_of_memory
from hydit.host.devices import device_guard
from hydit.model.dit import DiT
from hydit.request.settings import Settings
from hydit.request.sizes import Size

log = logging.getLogger(__name__)

USUAL_STEPS = 50  # For a caller that does not say.


class TensorRTBackend(Backend):
    name = "trt"
    graphs = True

    def __init__(self, settings: Settings, device: torch.device, usual_size: Size) -> None:
        super().__init__()
        self.settings = settings
        self.device = device
        self._usual_size = usual_size
        self._builder = Builder(Path(settings.engine_dir), device, needs_low_vram(settings, device))
        self._loader = EngineLoader(self._builder, device)
        self._profiles = Profiles.read(self._builder.store.folder)
        self.library = self._builder.library.title
        self._prefetched: dict[Shape, Ranges] = {}
        self._decoder: tuple[VaeDecoder, Size, Decoder] | None = None

    def record_use(self, batch: int, size: Size) -> None:
        record_use(self._builder.store.folder, Use(batch, *size))

    def prefetch(self, dit: DiT, batch: int, tokens: int, steps: int) -> None:
        shape = (batch, tokens)
        profiles = self._profiles.settle(self._usual_size, dit.dtype == torch.float32)
        if not profiles.covers(shape):
            remedy = "fp32 is for debugging; use fp16" if self._profiles.covers(shape) else "see `hydit build --help`"
            raise InputError(f"batch {batch} x {tokens} tokens is outside the engines' range, {profiles}: {remedy}")
        ranges, reason = choose_ranges(self._builder, self.settings, profiles, dit, shape, steps)
        if reason:
            log.info("Batch %d x %d tokens runs on the slower, dynamic profile: %s.", batch, tokens, reason)
        self._builder.start((signature, ranges) for signature in signatures(dit, self.settings.attention))
        self._prefetched[shape] = ranges

    def prefetch_decoder(self, vae: VaeDecoder, size: Size) -> None:
        if not self._has_decoder(vae, size) and self._decodes_in_engine(size):
            self._builder.start([(decoder_signature(vae, size), ONE_SHAPE)])

    def runner(self, dit: DiT, batch: int, tokens: int) -> EngineRunner:
        runner = next(self.variants(dit, batch, tokens)).load()
        assert isinstance(runner, EngineRunner)
        return runner

    def variants(self, dit: DiT, batch: int, tokens: int) -> Iterator[Variant]:
        shape = (batch, tokens)
        if shape not in self._prefetched:
            self.prefetch(dit, batch, tokens, USUAL_STEPS)
        ranges = self._prefetched.pop(shape)
        # The small engines are ready first, and compile here while workers finish the others.
        held = self._loader.bind(dit.arch, shared_signatures(dit), ranges, shape).engines
        times = self._attention_times(dit, ranges, shape, held)
        self._trim(ranges)

        def load(attention: str) -> EngineRunner:
            try:
                wanted = signatures(dit, "engine" if attention == IN_ENGINE else "split")
                runner = self._loader.bind(dit.arch, wanted, ranges, shape)
            finally:
                held.clear()
            runner.attention = attention
            profile = "fixed" if ranges.is_static else "dynamic"
            measured = "".join(f"; {name} {ms:.2f} ms a block" for name, ms in times.items())
            self.notes[shape] = f"{profile} profile, {_describe(attention)}{measured}"
            return runner

        for attention in sorted(times, key=times.__getitem__) or [IN_ENGINE]:
            yield Variant(self, f"trt with {_describe(attention)}", graph_digest(), partial(load, attention))

    def decoder(self, vae: VaeDecoder, size: Size) -> Decoder:
        if not self._has_decoder(vae, size):
            self._decoder = None
            decoder: Decoder = vae
            if self._decodes_in_engine(size):
                with device_guard(self.device), side_stream():
                    decoder = choose_decoder(self._loader, self.settings.vae, vae, size)
            self._decoder = (vae, size, decoder)
            torch.cuda.empty_cache()
        assert self._decoder is not None
        return self._decoder[2]

    def _has_decoder(self, vae: VaeDecoder, size: Size) -> bool:
        return self._decoder is not None and self._decoder[:2] == (vae, size)

    def _decodes_in_engine(self, size: Size) -> bool:
        return wants_engine(self.settings.vae, self._profiles.settle(self._usual_size, float32=False), size)

    def _trim(self, in_use: Ranges) -> None:
        listed = self._profiles.settle(self._usual_size, float32=False).fixed
        kept = [in_use, *(Ranges.exactly(use.shape) for use in listed)]
        trim_fixed_plans(self._builder.store, {str(ranges) for ranges in kept})

    def _attention_times(self, dit: DiT, ranges: Ranges, shape: Shape, held: list[Engine]) -> dict[str, float]:
        """Milliseconds for a whole block in each variant. Empty if the engine's own attention is the only one."""
        attention = buildable_attention(self._builder, dit, ranges, self.settings.attention)
        if attention == "engine":
            return {}
        stage, weights = dit.typical_call()
        holder = stage_signatures(stage, dit.arch, weights, attention)[0]
        choices = ["split", "engine"] if attention == "auto" else [attention]

        def measure() -> dict[str, float]:
            times: dict[str, float] = {}
            for choice in choices:
                try:
                    times |= self._time_block(dit, ranges, shape, choice, held)
                except (EngineError, InputError) as error:
                    if is_out_of_memory(error) or (choice == choices[-1] and not times):
                        raise
                    log.warning("--trt-attention %s is ruled out: %s", choice, error)
            return times

        return self._loader.timings(holder, ranges, f"self-attention at {shape[0]}x{shape[1]}", measure, len(choices))

    def _time_block(self, dit: DiT, ranges: Ranges, shape: Shape, choice: str, held: list[Engine]) -> dict[str, float]:
        """The engines join `held`, so that the faster variant need not load them again."""
        stage, like = dit.typical_call()
        runner = self._loader.bind(dit.arch, stage_signatures(stage, dit.arch, like, choice), ranges, shape)
        held += runner.engines
        weights, inputs = random_arguments(stage, dit.arch, like, *shape, self.device)
        if choice == "split":
            kernels = time_kernels(*stage.queries_keys_values(runner, weights, inputs))
            if not kernels:
                raise InputError("PyTorch has no fused attention for this model here; use --trt-attention engine")
            runner.attention = min(kernels, key=kernels.__getitem__)
        return {runner.attention: time_ms(partial(runner, stage, weights, *inputs))}


def _describe(attention: str) -> str:
    where = "in the engine" if attention == IN_ENGINE else f"by {attention}, between engines"
    return f"self-attention {where}"
