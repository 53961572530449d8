"""`--infer-mode trt`: choose a shape's profile, have its engines built, and rank the attention variants by timing."""

import logging
import math
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import torch

from hydit.backends.attention import ANY_KERNEL, HOPPER_KERNEL, INT8_KERNEL, attend_with, usable_kernels
from hydit.backends.base import Backend, Variant, can_run_triton, fused_code, missing_toolchain
from hydit.backends.checks import check_kernels
from hydit.backends.contest import Work, blocks_on_noise, contest
from hydit.backends.tensorrt import choices
from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.choices import NEEDS, DiTProfiles, StepProfile, contenders, variant_of
from hydit.backends.tensorrt.engine import IN_ENGINE, Engine, EngineLoader, EngineRunner, choose_decoder, wants_engine
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles, Use, record_use
from hydit.backends.tensorrt.signature import EngineCall, decoder_signature, engine_calls, shared_calls
from hydit.backends.tensorrt.store import graph_code, trim_fixed_plans
from hydit.components.graphs import side_stream
from hydit.components.vae import Decoder, VaeDecoder
from hydit.errors import InputError
from hydit.host.devices import device_guard
from hydit.host.installation import triton_command
from hydit.messages import Message
from hydit.request.settings import Settings
from hydit.request.sizes import Size
from hydit.stages.stage import DiT, StepShape

log = logging.getLogger(__name__)


class TensorRTBackend(Backend):
    name = "trt"
    graphs = True

    def __init__(self, settings: Settings, device: torch.device, usual_size: Size) -> None:
        super().__init__()
        self.settings = settings
        self.device = device
        self._usual_size = usual_size
        self._builder = Builder(Path(settings.engine_dir), device, kept_free=math.inf)
        self._loader = EngineLoader(self._builder, device)
        self._profiles = Profiles.read(self._builder.store.folder)
        self.library = self._builder.library.title
        self._prefetched: dict[StepShape, StepProfile] = {}
        self._decoder: tuple[VaeDecoder, Size, Decoder] | None = None

    def code(self, dit: DiT) -> str:
        return "".join(graph_code(stage.function.__module__) for stage, _ in dit.block_calls()) + fused_code(dit)

    def runner_bytes(self, dit: DiT, shapes: Collection[StepShape], keeps_others: bool) -> float:
        calls = engine_calls(dit, "split", calls=dit.block_calls())
        bindings = (binding for shape in shapes for binding in StepProfile.fixed(shape).bindings(calls))
        return self._loader.context_bytes({(signature, shape) for (signature, _), shape in bindings}, keeps_others)

    def keep_free(self, size: float) -> None:
        self._builder.kept_free = math.inf if self.settings.low_vram else size

    def record_use(self, batches: list[int], size: Size) -> None:
        for batch in batches:
            record_use(self._builder.store.folder, Use(batch, *size))

    def prefetch(self, dit: DiT, shape: StepShape) -> None:
        settled = self._profiles.settle(self._usual_size, dit.dtype == torch.float32)
        profiles = DiTProfiles(settled, dit)
        if not profiles.covers(shape):
            is_float32s_limit = DiTProfiles(self._profiles, dit).covers(shape)
            remedy = (
                Message("fp32 is for debugging; use 16 bits")
                if is_float32s_limit
                else Message("see `hydit build --help`")
            )
            raise InputError(
                "batch {batch} x {tokens} tokens is outside the engines' range, {profiles}: {remedy}",
                batch=shape.batch,
                tokens=shape.seq_len,
                profiles=settled,
                remedy=remedy,
            )
        profile, reason = choices.choose_profile(self._builder, self.settings, profiles, dit, shape)
        if reason:
            log.info(
                "Batch %d x %d tokens runs on the slower, dynamic profile: %s.", shape.batch, shape.seq_len, reason
            )
        if self.settings.trt_attention == "auto" and "fused" in dit.trt_attentions and not can_run_triton():
            cause = missing_toolchain() or f"Triton is not installed. Run: {triton_command()}"
            log.info("PyTorch does the work between the engines, which is slower. %s.", cause)
        attentions = contenders(self._builder, self.settings.trt_attention, dit, profile)
        self._builder.start(profile.engines(engine_calls(dit, *attentions)))
        self._prefetched[shape] = profile

    def prefetch_decoder(self, vae: VaeDecoder, size: Size) -> None:
        if not self._has_decoder(vae, size) and self._decodes_in_engine(size):
            self._builder.start([(decoder_signature(vae, size), ONE_SHAPE)])

    def variants(self, dit: DiT, shape: StepShape) -> Iterator[Variant]:
        if shape not in self._prefetched:
            self.prefetch(dit, shape)
        profile = self._prefetched.pop(shape)
        self._builder.wait_for_gpu()
        tried = contenders(self._builder, self.settings.trt_attention, dit, profile)
        # The small engines are ready first, and compile here while workers finish the others.
        held = self._loader.bind(dit.sizes, shared_calls(dit), profile).engines
        times = self._attention_times(dit, profile, tried, held)
        self._trim(dit, profile)

        def load(attention: str, precision: str) -> EngineRunner:
            try:
                runner, note = self._bind(dit, engine_calls(dit, variant_of(attention)), profile, attention, precision)
            finally:
                held.clear()
            measured = "".join(f"; {name} {ms:.2f} ms a block" for name, ms in times.items() if ms)
            self.notes[shape] = f"{'fixed' if profile.ranges.is_static else 'dynamic'} profile, {note}{measured}"
            return runner

        ranked = list(times)
        if self.settings.trt_attention == "auto":  # A variant that is not yet built is built only if the others fail.
            known = {*map(variant_of, ranked), *tried, *NEEDS}
            ranked += [ANY_KERNEL if last == "split" else last for last in dit.trt_attentions if last not in known]
        for attention in ranked:
            title = f"trt with {_describe(attention)}"
            if attention == "fused" and self._prefers_int8(dit, shape):
                with_int8 = partial(load, attention, "int8")
                yield Variant(self, f"{title}, and {INT8_KERNEL}", self.code(dit), with_int8, has_int8_attention=True)
            if "bf16" in self.settings.attention_precisions:
                yield Variant(self, title, self.code(dit), partial(load, attention, "bf16"))

    def decoder(self, vae: VaeDecoder, size: Size) -> Decoder:
        if not self._has_decoder(vae, size):
            self._decoder = None
            decoder = super().decoder(vae, size)
            if self._decodes_in_engine(size):
                with device_guard(self.device), side_stream():
                    decoder = choose_decoder(self._loader, self.settings.vae, vae, size)
            self._decoder = (vae, size, decoder)
            torch.cuda.empty_cache()
        assert self._decoder is not None
        return self._decoder[2]

    def _prefers_int8(self, dit: DiT, shape: StepShape) -> bool:
        ranked = dit.fused_attentions(self._builder.store.folder, shape, self.settings.attention_precisions)
        return next(iter(ranked)) == INT8_KERNEL

    def _has_decoder(self, vae: VaeDecoder, size: Size) -> bool:
        return self._decoder is not None and self._decoder[:2] == (vae, size)

    def _decodes_in_engine(self, size: Size) -> bool:
        return wants_engine(self.settings.vae, self._profiles.settle(self._usual_size, float32=False), size)

    def _trim(self, dit: DiT, in_use: StepProfile) -> None:
        listed = DiTProfiles(self._profiles.settle(self._usual_size, float32=False), dit).fixed
        calls = shared_calls(dit)
        kept = {str(ranges) for profile in (in_use, *listed) for _, ranges in profile.engines(calls)}
        trim_fixed_plans(self._builder.store, kept)

    def _bind(
        self, dit: DiT, calls: list[EngineCall], profile: StepProfile, attention: str, precision: str = "bf16"
    ) -> tuple[EngineRunner, str]:
        """Return a variant's runner, and its description."""
        runner = self._loader.bind(dit.sizes, calls, profile)
        runner.variant = variant_of(attention)
        if attention not in NEEDS:
            runner.attention = partial(attend_with, attention)
            return runner, _describe(attention)
        kernels = dit.fused_attentions(self._builder.store.folder, profile.shape, [precision])
        kernel, runner.attention = next(iter(kernels.items()))
        key = [*(engine.name for engine in runner.engines), self.code(dit), kernel, torch.__version__]
        check_kernels(
            self._loader.verdicts, runner, dit, dit.block_calls(), profile.shape, key, "--trt-attention split"
        )
        return runner, _describe(attention) + (f", self-attention by {kernel}" if attention == "fused" else "")

    def _attention_times(
        self, dit: DiT, profile: StepProfile, attentions: tuple[str, ...], held: list[Engine]
    ) -> dict[str, float]:
        """Return the milliseconds for a block of each kind in each variant, fastest first.

        A split one goes by the name of its kernel, and has an entry for each.
        """
        names = [attention for attention in attentions if attention != "split"]
        if "split" in attentions:
            kernels = usable_kernels(dit, profile.shape.seq_len, self.device, dit.masks_text)
            if dit.has_prefix:  # cuDNN would plan anew for each length of it.
                kernels = [kernel for kernel in kernels if kernel != "cuDNN"]
            names += kernels or [ANY_KERNEL]

        def blocks(attention: str) -> Work:
            calls = engine_calls(dit, variant_of(attention), calls=dit.block_calls())
            runner, _ = self._bind(dit, calls, profile, attention)
            held.extend(runner.engines)  # So that the faster variant need not load them again.
            return blocks_on_noise(runner, dit, profile.shape, self.device)

        key = choices.attention_timing_key(self._builder, self.settings.trt_attention, dit, profile)
        entrants = {name: partial(blocks, name) for name in names}
        times = contest(self._builder.store.folder, key, entrants)
        return times or {names[0]: 0.0}  # Loading that one raises its error.


def _describe(attention: str) -> str:
    if attention == "hopper":
        return f"{HOPPER_KERNEL} between engines"
    if attention == "fused":
        return "Triton kernels between the engines' matmuls"
    where = "in the engine" if attention == IN_ENGINE else f"by {attention}, between engines"
    return f"self-attention {where}"
