"""Which profile a shape runs on, and which attention variants its engines are built for."""

import os

import torch

from hydit.backends.attention import suits_hopper
from hydit.backends.base import can_run_triton
from hydit.backends.checks import LARGE_PICTURE
from hydit.backends.findings import stored_timings, timing_name
from hydit.backends.hopper import HEAD_SIZE, kernel_digest
from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.profiles import ONE_SHAPE, EngineShapes, Ranges, Shape
from hydit.backends.tensorrt.signature import PORTABLE_ATTENTIONS, Signature, shared_signatures, signatures
from hydit.errors import InputError
from hydit.host.devices import describe
from hydit.messages import Message
from hydit.request.settings import Settings
from hydit.stages.stage import DiT


def choose_ranges(
    builder: Builder, settings: Settings, shapes: EngineShapes, dit: DiT, shape: Shape
) -> tuple[Ranges, str | None]:
    """Return the shape's profile, and the reason if it is the dynamic one."""
    fixed = Ranges.exactly(shape)
    dynamic = shapes.dynamic
    if settings.profiles == "fixed" or shape in shapes.fixed:
        return fixed, None
    if settings.profiles == "dynamic":
        return dynamic, "--trt-profiles is dynamic"
    if not builder.library.is_rtx:
        return dynamic, "plain TensorRT builds slowly, so only the sizes of `hydit build --fixed-size` are fixed"
    folder = builder.store.folder
    if folder.exists() and not os.access(folder, os.W_OK):
        wanted = signatures(dit, *contenders(builder, settings.attention, dit, fixed, shape))
        if not all(builder.is_built(signature, fixed) for signature in wanted):
            return dynamic, f"{folder} is read-only"
    return fixed, None


def candidates(setting: str, dit: DiT, device: torch.device | None) -> tuple[str, ...]:
    """Return the variants that this value of --trt-attention stands for on this device."""
    has_kernel = suits_hopper(dit, device)
    stage, _ = dit.typical_call()
    if setting == "hopper" and not (has_kernel if device else stage.projections):
        raise InputError(
            "--trt-attention hopper needs compute capability 9.0, a head size of {head_size} and no fp32; use auto",
            head_size=HEAD_SIZE,
        )
    if setting == "engine" and stage.hides_keys:
        raise InputError("--trt-attention engine would build for each length of this model's prompts; use auto")
    if setting == "fused" and not (stage.products and dit.dtype != torch.float32 and (can_run_triton() or not device)):
        raise InputError("--trt-attention fused needs Triton, a C compiler, no fp32, and not HunyuanDiT; use auto")
    if setting != "auto":
        return (setting,)
    if stage.hides_keys:
        return _candidates_with_products(dit, device)
    return ("engine", "hopper") if has_kernel else PORTABLE_ATTENTIONS


def _candidates_with_products(dit: DiT, device: torch.device | None) -> tuple[str, ...]:
    """Triton's kernels between the products beat TensorRT's own by so much that the two are not timed.

    A host with no GPU builds for another, which may lack Triton.
    """
    if dit.dtype == torch.float32 or (device and not can_run_triton()):
        return ("split",)
    return ("fused",) if device else ("fused", "split")


def timing_key(builder: Builder, signature: Signature, *case: object) -> list[object]:
    """Return all that a timing of this engine against its rivals depends on, beside the shape that `case` gives."""
    assert builder.device is not None
    rivals = f"PyTorch {torch.__version__}, kernel {kernel_digest()}"
    return [builder.spec(signature, ONE_SHAPE).name, describe(builder.device), rivals, *case]


def attention_timing_key(builder: Builder, setting: str, dit: DiT, ranges: Ranges, shape: Shape) -> list[object]:
    """One timing stands for all large shapes, and another for the small ones, where launching counts for more."""
    stage, weights = dit.typical_call()
    case = (setting, "fixed" if ranges.is_static else "dynamic", "large" if shape[1] >= LARGE_PICTURE else "small")
    return timing_key(builder, Signature.of(stage, dit.sizes, weights), *case)


def contenders(builder: Builder, setting: str, dit: DiT, ranges: Ranges, shape: Shape) -> tuple[str, ...]:
    """Return the variants to build for a shape: the winner of a timing that stands for it, or else every candidate."""
    every = candidates(setting, dit, builder.device)
    if builder.device is None or every == ("fused",):
        return every
    name = timing_name(attention_timing_key(builder, setting, dit, ranges, shape))
    times = stored_timings(builder.store.folder).get(name)
    return (variant_of(min(times, key=times.__getitem__)),) if times else every


def variant_of(attention: str) -> str:
    """A timing names a split variant after the kernel that it runs."""
    return attention if attention in ("engine", "hopper", "fused") else "split"


def buildable(builder: Builder, dit: DiT, ranges: Ranges, attentions: tuple[str, ...]) -> tuple[str, ...]:
    """Build these variants' engines. One that TensorRT rejects is dropped, unless it would leave none."""
    builder.start((signature, ranges) for signature in signatures(dit, *attentions))
    builder.ensure((signature, ranges) for signature in shared_signatures(dit))
    built = []
    if len(attentions) > 1:
        for attention in attentions:
            wanted = [(signature, ranges) for signature in signatures(dit, attention)]
            if builder.ensure_optional(wanted, Message("--trt-attention {attention} is dropped", attention=attention)):
                built.append(attention)
    if built:
        return tuple(built)
    builder.ensure((signature, ranges) for signature in signatures(dit, *attentions))
    return attentions
