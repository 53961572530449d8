"""From `--infer-mode` to a backend. A mode that cannot run is an error, never a quiet substitute."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from hydit.backends.base import Backend, Variant, backend_failures, ruling_out
from hydit.backends.contest import Work, blocks_on_noise, contest
from hydit.backends.tensorrt.library import installed_flavors
from hydit.components.graphs import side_stream
from hydit.components.vae import Decoder, VaeDecoder
from hydit.errors import EngineError, HyditError, InputError
from hydit.host.activity import announce
from hydit.host.devices import describe, device_guard
from hydit.host.installation import tensorrt_command, triton_command
from hydit.messages import Message, warn
from hydit.request.settings import Settings
from hydit.request.sizes import Size, token_count
from hydit.stages.stage import DiT, Outputs, StepShape

log = logging.getLogger(__name__)


class AutoBackend(Backend):
    """The fastest backend, with the others behind it for when it fails.

    It bears the name of its first choice. A variant says which backend it belongs to.
    """

    graphs = True

    def __init__(self, backends: Sequence[Backend]) -> None:
        """The backends come fastest first. Eager PyTorch stands behind them all."""
        super().__init__()
        self._backends = [*backends, Backend()]
        self._first = backends[0]
        self.name = self._first.name
        self.library = self._first.library
        self.notes = self._first.notes
        self._decodes = True

    def prefetch(self, dit: DiT, shape: StepShape) -> None:
        with suppress(HyditError), backend_failures(self.name):  # `variants` meets it again, and warns.
            self._first.prefetch(dit, shape)

    def prefetch_decoder(self, vae: VaeDecoder, size: Size) -> None:
        with suppress(HyditError), backend_failures(self.name):
            self._first.prefetch_decoder(vae, size)

    def keep_free(self, size: float) -> None:
        for backend in self._backends:
            backend.keep_free(size)

    def runner_bytes(self, dit: DiT, shapes: Collection[StepShape], keeps_others: bool) -> float:
        return self._first.runner_bytes(dit, shapes, keeps_others)

    def record_use(self, batches: list[int], size: Size) -> None:
        self._first.record_use(batches, size)

    def variants(self, dit: DiT, shape: StepShape) -> Iterator[Variant]:
        for backend in self._backends:
            variants = []
            with ruling_out(backend.name):
                variants = list(backend.variants(dit, shape))
            yield from variants

    def decoder(self, vae: VaeDecoder, size: Size) -> Decoder:
        plain = fast = super().decoder(vae, size)
        if self._decodes:
            with self._or_pytorch():
                fast = self._first.decoder(vae, size)

        def decode(latents: Tensor) -> Outputs:
            if self._decodes:
                with self._or_pytorch():
                    return fast(latents)
            return plain(latents)

        return decode

    @contextmanager
    def _or_pytorch(self) -> Iterator[None]:
        try:
            with backend_failures(self.name):
                yield
        except EngineError as error:
            warn("PyTorch will decode the pictures, because {error}", error=error)
            self._decodes = False


def _obstacle(mode: str, device: torch.device) -> str | None:
    if mode in ("trt", "fa") and device.type != "cuda":
        cause = (
            Message("the device is the CPU")
            if torch.cuda.is_available()
            else Message("PyTorch sees none (`hydit doctor` says why)")
        )
        return Message("needs an NVIDIA GPU, and {cause}. --infer-mode torch runs on the CPU", cause=cause)
    if mode == "trt" and not installed_flavors():
        return Message(
            "needs TensorRT, which is not installed. Run: {tensorrt_command}", tensorrt_command=tensorrt_command()
        )
    if mode == "fa" and not find_spec("triton"):
        return Message("needs Triton, which is not installed. Run: {command}", command=triton_command())
    return None


def require_runnable(mode: str, device: torch.device) -> None:
    """Cheap enough to call before any weights are fetched."""
    obstacle = _obstacle(mode, device)
    if obstacle:
        raise InputError("--infer-mode {mode} {obstacle}", mode=mode, obstacle=obstacle)


def runnable_modes(device: torch.device) -> list[str]:
    return [mode for mode in ("trt", "fa", "torch") if not _obstacle(mode, device)]


def _create(mode: str, settings: Settings, device: torch.device, usual_size: Size) -> Backend:
    if mode == "trt":
        from hydit.backends.tensorrt.backend import TensorRTBackend

        return TensorRTBackend(settings, device, usual_size)
    if mode == "fa":
        from hydit.backends.fused.backend import FusedBackend

        return FusedBackend(Path(settings.engine_dir), settings.attention_precisions)
    return Backend()


def choose_backend(settings: Settings, dit: DiT, usual_size: Size) -> Backend:
    device = dit.device
    require_runnable(settings.mode, device)
    if settings.mode != "auto":
        with backend_failures(settings.mode):
            return _create(settings.mode, settings, device, usual_size)

    backends = {}
    for mode in runnable_modes(device)[:-1]:
        with ruling_out(mode):
            backends[mode] = _create(mode, settings, device, usual_size)
    times = {}
    ranked = list(backends)
    if len(backends) > 1:
        times = _block_times(backends, settings, dit, usual_size)
        ranked = list(times)
    if len(times) > 1:
        measured = " and ".join(f"{ms:.2f} ms on {mode}" for mode, ms in times.items())
        log.info("Backend: %s. A block takes %s.", ranked[0], measured)
    else:
        fastest = ranked[0] if ranked else "torch"
        log.info("Backend: %s, the fastest that runs on %s with what is installed.", fastest, describe(device))
    return AutoBackend([backends[mode] for mode in ranked]) if ranked else Backend()


def _block_times(backends: dict[str, Backend], settings: Settings, dit: DiT, usual_size: Size) -> dict[str, float]:
    """Return the milliseconds for each backend that runs."""
    shape = dit.step_shapes(dit.typical_batch, token_count(usual_size))[0]
    types = sorted({str(tensor.dtype) for tensor in dit.weights.values()})
    runs = [f"{backend.library} {backend.code(dit)}" for backend in backends.values()]
    key = [describe(dit.device), *runs, settings.attention, dit.sizes, *types, shape]
    entrants = {mode: partial(_blocks, backend, dit, shape) for mode, backend in backends.items()}
    with device_guard(dit.device), side_stream():
        return contest(Path(settings.engine_dir), key, entrants)


def _blocks(backend: Backend, dit: DiT, shape: StepShape) -> Work:
    announce("Timing {backend}, once for this GPU ...", backend=backend.name)
    return blocks_on_noise(backend.runner(dit, shape), dit, shape, dit.device)
