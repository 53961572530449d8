"""`--infer-mode trt`: choose a shape's profile, have its engines built, and rank the attention variants by timing."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from hydit.backends.attention import (
    ANY_KERNEL,
    HOPPER_KERNEL,
    is_hopper_fastest,
    load_hopper_attention,
    usable_kernels,
)
from hydit.backends.base import Backend, Variant, can_run_triton, fused_code, missing_toolchain
from hydit.backends.checks import random_arguments
from hydit.backends.contest import Work, contest
from hydit.backends.fused.attention_choice import ranked_attentions
from hydit.backends.hopper import kernel_digest
from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.choices import (
    attention_timing_key,
    buildable,
    candidates,
    choose_ranges,
    contenders,
    variant_of,
)
from hydit.backends.tensorrt.engine import IN_ENGINE, Engine, EngineLoader, EngineRunner, choose_decoder, wants_engine
from hydit.backends.tensorrt.profiles import ONE_SHAPE, EngineShapes, Profiles, Ranges, Shape, Use, record_use
from hydit.backends.tensorrt.signature import (
    Signature,
    decoder_signature,
    shared_signatures,
    signatures,
    stage_signatures,
)
from hydit.backends.tensorrt.store import graph_code, trim_fixed_plans
from hydit.components.graphs import side_stream
from hydit.components.vae import Decoder, VaeDecoder
from hydit.errors import InputError
from hydit.host.devices import device_guard
from hydit.messages import Message
from hydit.request.settings import Settings
from hydit.request.sizes import Size
from hydit.stages.stage import PREFIX, DiT

log = logging.getLogger(__name__)


class TensorRTBackend(Backend):
    name = "trt"
    graphs = True

    def __init__(self, settings: Settings, device: torch.device, usual_size: Size) -> None:
        super().__init__()
        self.settings = settings
        self.device = device
        self._usual_size = usual_size
        self._builder = Builder(Path(settings.engine_dir), device, bool(settings.low_vram))
        self._loader = EngineLoader(self._builder, device)
        self._profiles = Profiles.read(self._builder.store.folder)
        self.library = self._builder.library.title
        self._prefetched: dict[Shape, Ranges] = {}
        self._decoder: tuple[VaeDecoder, Size, Decoder] | None = None

    def code(self, dit: DiT) -> str:
        stage, _ = dit.typical_call()
        return graph_code(stage.function.__module__) + kernel_digest() + (fused_code(dit) if stage.products else "")

    def record_use(self, batches: list[int], size: Size) -> None:
        for batch in batches:
            record_use(self._builder.store.folder, Use(batch, *size))

    def prefetch(self, dit: DiT, batch: int, tokens: int) -> None:
        shape = (batch, tokens)
        profiles = self._profiles.settle(self._usual_size, dit.dtype == torch.float32)
        shapes = EngineShapes(profiles, dit.row_counts)
        if not shapes.covers(shape):
            is_float32s_limit = EngineShapes(self._profiles, dit.row_counts).covers(shape)
            remedy = (
                Message("fp32 is for debugging; use 16 bits")
                if is_float32s_limit
                else Message("see `hydit build --help`")
            )
            raise InputError(
                "batch {batch} x {tokens} tokens is outside the engines' range, {profiles}: {remedy}",
                batch=batch,
                tokens=tokens,
                profiles=profiles,
                remedy=remedy,
            )
        ranges, reason = choose_ranges(self._builder, self.settings, shapes, dit, shape)
        if reason:
            log.info("Batch %d x %d tokens runs on the slower, dynamic profile: %s.", batch, tokens, reason)
        if self.settings.attention == "auto" and dit.typical_call()[0].products and not can_run_triton():
            log.info(
                "Whole blocks run in engines, which is slower. %s.", missing_toolchain() or "Triton is not installed"
            )
        wanted = signatures(dit, *contenders(self._builder, self.settings.attention, dit, ranges, shape))
        self._builder.start((signature, ranges) for signature in wanted)
        self._prefetched[shape] = ranges

    def prefetch_decoder(self, vae: VaeDecoder, size: Size) -> None:
        if not self._has_decoder(vae, size) and self._decodes_in_engine(size):
            self._builder.start([(decoder_signature(vae, size), ONE_SHAPE)])

    def variants(self, dit: DiT, batch: int, tokens: int) -> Iterator[Variant]:
        shape = (batch, tokens)
        if shape not in self._prefetched:
            self.prefetch(dit, batch, tokens)
        ranges = self._prefetched.pop(shape)
        self._builder.wait_for_gpu()
        tried = self._contenders(dit, ranges, shape)
        # The small engines are ready first, and compile here while workers finish the others.
        held = self._loader.bind(dit.sizes, shared_signatures(dit), ranges, shape).engines
        attentions = buildable(self._builder, dit, ranges, tried)
        times = self._attention_times(dit, ranges, shape, attentions, held)
        self._trim(dit, ranges)

        def load(attention: str) -> EngineRunner:
            try:
                runner = self._bind(dit, signatures(dit, variant_of(attention)), ranges, shape, attention)
            finally:
                held.clear()
            profile = "fixed" if ranges.is_static else "dynamic"
            measured = "".join(f"; {name} {ms:.2f} ms a block" for name, ms in times.items() if ms)
            if runner.fused_attention:
                measured = f", self-attention by {runner.attention}"
            self.notes[shape] = f"{profile} profile, {_describe(attention)}{measured}"
            return runner

        def variant(attention: str) -> Variant:
            return Variant(self, f"trt with {_describe(attention)}", self.code(dit), partial(load, attention))

        ranked = list(times)
        if self.settings.attention == "auto":  # A variant that is not yet built is built only if the others fail.
            timed = set(map(variant_of, ranked))
            lasts = [ANY_KERNEL] if dit.typical_call()[0].hides_keys else [IN_ENGINE, ANY_KERNEL]
            ranked += [last for last in lasts if variant_of(last) not in timed | set(tried)]
        yield from map(variant, ranked)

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

    def _trim(self, dit: DiT, in_use: Ranges) -> None:
        listed = EngineShapes(self._profiles.settle(self._usual_size, float32=False), dit.row_counts).fixed
        kept = [in_use, *map(Ranges.exactly, listed)]
        trim_fixed_plans(self._builder.store, {str(ranges) for ranges in kept})

    def _contenders(self, dit: DiT, ranges: Ranges, shape: Shape) -> tuple[str, ...]:
        """PyTorch's kernel takes the place of hydit's where that is slower, or does not work."""
        attentions = contenders(self._builder, self.settings.attention, dit, ranges, shape)
        if self.settings.attention != "auto" or "hopper" not in attentions:
            return attentions
        if is_hopper_fastest(self._builder.store.folder, dit, shape):
            return attentions
        return tuple("split" if attention == "hopper" else attention for attention in attentions)

    def _bind(self, dit: DiT, wanted: list[Signature], ranges: Ranges, shape: Shape, attention: str) -> EngineRunner:
        runner = self._loader.bind(dit.sizes, wanted, ranges, shape)
        if attention == "hopper":
            runner.normed_attention = load_hopper_attention(self._builder.store.folder)
        runner.attention = attention
        if attention == "fused":
            ranked = ranked_attentions(self._builder.store.folder, dit, shape[1])
            runner.attention, runner.fused_attention = next(iter(ranked.items()))
            self._loader.check_fused(runner, dit, shape, self.code(dit))
        return runner

    def _attention_times(
        self, dit: DiT, ranges: Ranges, shape: Shape, attentions: tuple[str, ...], held: list[Engine]
    ) -> dict[str, float]:
        """Return the milliseconds for a whole block in each variant, fastest first.

        A split one goes by the name of its kernel, and has an entry for each.
        """
        stage, like = dit.typical_call()
        names = [attention for attention in attentions if attention != "split"]
        if "split" in attentions:
            kernels = usable_kernels(dit, shape[1], self.device, is_masked=stage.hides_keys)
            if any(port.name in PREFIX for port in stage.inputs):  # cuDNN would plan anew for each length of it.
                kernels = [kernel for kernel in kernels if kernel != "cuDNN"]
            names += kernels or [ANY_KERNEL]

        def block(attention: str) -> Work:
            wanted = stage_signatures(stage, dit.sizes, like, variant_of(attention))
            runner = self._bind(dit, wanted, ranges, shape, attention)
            held.extend(runner.engines)  # So that the faster variant need not load them again.
            weights, inputs = random_arguments(stage, dit.sizes, like, *shape, self.device)
            return partial(runner, stage, weights, *inputs)

        key = attention_timing_key(self._builder, self.settings.attention, dit, ranges, shape)
        entrants = {name: partial(block, name) for name in names}
        has_all = len(attentions) == len(candidates(self.settings.attention, dit, self.device))
        times = contest(self._builder.store.folder, key, entrants, has_every_entrant=has_all)
        return times or {names[0]: 0.0}  # Loading that one raises its error.


def _describe(attention: str) -> str:
    if attention == "hopper":
        return f"{HOPPER_KERNEL} between engines"
    if attention == "fused":
        return "Triton kernels between the engines' products"
    where = "in the engine" if attention == IN_ENGINE else f"by {attention}, between engines"
    return f"self-attention {where}"
