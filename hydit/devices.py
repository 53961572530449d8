"""From the user's words to a PyTorch device and type."""

import logging
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from hydit.errors import HyditError, InputError
from hydit.presets import PRESETS
from hydit.settings import EIGHT_BIT_PRECISIONS, Settings

log = logging.getLogger(__name__)

SMALL_CARD = 14e9  # Bytes. A plain run takes 11 GB, which a 12 GB card that also drives a screen may not have.
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
OLDEST_CAPABILITY = {"bf16": (8, 0), "int8": (8, 0), "fp8": (8, 9)}

_turns: dict[int, AbstractContextManager[bool]] = {}


def resolve_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"--device {name} is not a device; give cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"--device {name} is not supported; give cpu, cuda or cuda:N")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"--device {name}: PyTorch sees {count} GPUs. Use --device cpu, or run `hydit doctor`")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def best_eight_bit(device: torch.device) -> str | None:
    """The CPU only imitates 8 bits, which is slower than not."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return next((name for name in EIGHT_BIT_PRECISIONS if capability >= OLDEST_CAPABILITY[name]), None)


def require_precision(precision: str, gpu: str, capability: tuple[int, int]) -> None:
    if capability < (needed := OLDEST_CAPABILITY.get(precision, (0, 0))):
        other = "int8" if precision == "fp8" and capability >= OLDEST_CAPABILITY["int8"] else "fp16"
        raise InputError(
            f"{gpu} has compute capability {capability[0]}.{capability[1]}, and {precision} needs "
            f"{needed[0]}.{needed[1]}; use --precision {other}"
        )


def resolve_precision(settings: Settings, device: torch.device) -> str:
    wanted = settings.precision or (PRESETS[settings.preset].eight_bit and best_eight_bit(device))
    if device.type != "cuda":
        return wanted or "fp32"
    require_precision(wanted or "fp16", describe(device), torch.cuda.get_device_capability(device))
    return wanted or "fp16"


def needs_low_vram(settings: Settings, device: torch.device) -> bool:
    if settings.low_vram is not None or device.type != "cuda":
        return bool(settings.low_vram)
    return torch.cuda.get_device_properties(device).total_memory < SMALL_CARD


def resolve_low_vram(settings: Settings, device: torch.device) -> bool:
    """Like `needs_low_vram`, and says so when the card decides."""
    low_vram = needs_low_vram(settings, device)
    if low_vram and settings.low_vram is None:
        memory = torch.cuda.get_device_properties(device).total_memory
        log.info("%s has %.0f GB, so --low-vram is on. --no-low-vram turns it off.", describe(device), memory / 2**30)
    return low_vram


def working_dtype(precision: str, device: torch.device) -> torch.dtype:
    """In 8-bit precision, the type of all that is not converted."""
    return DTYPES.get(precision, torch.float16 if device.type == "cuda" else torch.float32)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


@contextmanager
def device_guard(device: torch.device) -> Iterator[None]:
    """Make `device` the current one, where Triton, TensorRT and CUDA graphs launch whatever their tensors say.

    Threads take turns on a GPU, because one's wait for the device would abort another's capture of a graph.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), _turns.setdefault(torch.cuda.current_device(), threading.RLock()):
        yield


@contextmanager
def enough_memory(device: torch.device, purpose: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)  # Frees the failed run's tensors, so that the next one fits.
        torch.cuda.empty_cache()
        raise HyditError(
            f"{describe(device)} ran out of memory for {purpose}. One 1024x1024 picture in fp16 takes about 11 GB; "
            "ask for fewer or smaller pictures, use --low-vram, or stop other programs that use the GPU"
        ) from None
