"""From `--infer-mode` to a backend. A mode that cannot run is an error, never a quiet substitute."""

import logging
from pathlib import Path

import torch

from hydit.backends.protocol import Backend, EagerBackend
from hydit.backends.tensorrt.library import installed_flavors
from hydit.errors import InputError
from hydit.request import Size, token_count
from hydit.settings import Settings

log = logging.getLogger(__name__)


def require_runnable(mode: str, device: torch.device) -> None:
    """Cheap enough to call before any weights are fetched."""
    if mode in ("trt", "fa") and device.type != "cuda":
        cause = "the device is the CPU" if torch.cuda.is_available() else "PyTorch sees none (`hydit doctor` says why)"
        raise InputError(f"--infer-mode {mode} needs an NVIDIA GPU, and {cause}. --infer-mode torch runs on the CPU")
    if mode == "trt" and not installed_flavors():
        raise InputError("--infer-mode trt needs TensorRT, which is not installed. Run: sh trt/install.sh")


def choose_backend(settings: Settings, device: torch.device, usual_size: Size) -> Backend:
    mode = settings.mode
    require_runnable(mode, device)
    if mode == "auto":
        if device.type != "cuda":
            mode, reason = "torch", "the device is the CPU"
        elif installed_flavors():
            mode, reason = "trt", "TensorRT is installed"
        else:
            mode, reason = "fa", "TensorRT is not installed"
        log.info("Backend: %s, because %s.", mode, reason)
    if mode == "trt":
        from hydit.backends.tensorrt.backend import TensorRTBackend

        return TensorRTBackend(Path(settings.engine_dir), device, token_count(usual_size), settings.attention)
    if mode == "fa":
        from hydit.backends.fused import FusedBackend

        return FusedBackend()
    return EagerBackend()
