"""From `--infer-mode` to a backend. A mode that cannot run is an error, never a quiet substitute."""

import logging
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from hydit.backends.base import Backend
from hydit.backends.graphs import side_stream, time_ms
from hydit.backends.measurements import remembered
from hydit.backends.probes import random_arguments
from hydit.backends.tensorrt.library import HOW_TO_INSTALL, installed_flavors
from hydit.devices import describe
from hydit.errors import EngineError, InputError
from hydit.model.dit import DiT
from hydit.model.stages import BLOCK
from hydit.request import Size, token_count
from hydit.settings import Settings

log = logging.getLogger(__name__)


def _obstacle(mode: str, device: torch.device) -> str | None:
    if mode in ("trt", "fa") and device.type != "cuda":
        cause = "the device is the CPU" if torch.cuda.is_available() else "PyTorch sees none (`hydit doctor` says why)"
        return f"needs an NVIDIA GPU, and {cause}. --infer-mode torch runs on the CPU"
    if mode == "trt" and not installed_flavors():
        return f"needs TensorRT, which is not installed. {HOW_TO_INSTALL}"
    if mode == "fa" and not find_spec("triton"):
        return "needs Triton, which is not installed. PyTorch's CUDA builds for Linux bring it"
    return None


def require_runnable(mode: str, device: torch.device) -> None:
    """Cheap enough to call before any weights are fetched."""
    if obstacle := _obstacle(mode, device):
        raise InputError(f"--infer-mode {mode} {obstacle}")


def runnable_modes(device: torch.device) -> list[str]:
    return [mode for mode in ("trt", "fa", "torch") if not _obstacle(mode, device)]


def _create(mode: str, settings: Settings, device: torch.device, usual_size: Size) -> Backend:
    if mode == "trt":
        from hydit.backends.tensorrt.backend import TensorRTBackend

        return TensorRTBackend(settings, device, usual_size)
    if mode == "fa":
        from hydit.backends.fused.backend import FusedBackend

        return FusedBackend()
    return Backend()


def choose_backend(settings: Settings, dit: DiT, usual_size: Size) -> Backend:
    device = dit.device
    require_runnable(settings.mode, device)
    if settings.mode != "auto":
        return _create(settings.mode, settings, device, usual_size)
    modes = runnable_modes(device)[:-1] or ["torch"]
    backends = {mode: _create(mode, settings, device, usual_size) for mode in modes}
    if len(modes) == 1:
        log.info("Backend: %s, the fastest that runs on %s with what is installed.", modes[0], describe(device))
        return backends[modes[0]]

    shape = (2, token_count(usual_size))
    types = sorted({str(tensor.dtype) for tensor in dit.weights.values()})
    key = [describe(device), *(backend.library for backend in backends.values()), dit.arch, *types, shape]
    times = remembered(Path(settings.engine_dir), key, partial(_time_blocks, backends, dit, shape))
    mode = min(times, key=times.__getitem__)
    log.info("Backend: %s. A block takes %s.", mode, " and ".join(f"{ms:.2f} ms on {m}" for m, ms in times.items()))
    return backends[mode]


def _time_blocks(backends: dict[str, Backend], dit: DiT, shape: tuple[int, int]) -> dict[str, float]:
    log.info("Timing %s, once for this GPU ...", " against ".join(backends))
    times = {}
    with torch.cuda.device(dit.device), side_stream():
        weights, inputs = random_arguments(BLOCK, dit.arch, dit.blocks[dit.arch.depth // 2], *shape, dit.device)
        for mode, backend in backends.items():
            try:
                times[mode] = time_ms(partial(backend.runner(dit, *shape), BLOCK, weights, *inputs))
            except (EngineError, InputError) as error:
                if not times and mode == list(backends)[-1]:
                    raise
                log.warning("%s is ruled out: %s", mode, error)
    return times
