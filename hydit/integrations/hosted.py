"""A DiT that another framework's sampling loop calls, with that framework's text encoders and VAE."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from hydit.backends.base import Backend
from hydit.backends.choose import choose_backend
from hydit.backends.denoiser import Denoiser
from hydit.backends.loaded_dit import LoadedDiT
from hydit.components.memory import needs_low_vram
from hydit.components.precision import DTYPES, resolve_precision, working_dtype
from hydit.host.devices import device_guard, synchronize
from hydit.request.settings import EIGHT_BIT_PRECISIONS, Settings, find_preset
from hydit.request.sizes import MAX_IMAGES
from hydit.stages.layers import Weights
from hydit.stages.stage import Conditioning, DiT
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.lora import Updates

KEPT_DENOISERS = 2  # A long prompt and a short negative one may run apart, at every step.
MAX_BATCH = 2 * MAX_IMAGES  # The engines' limit.


def predict_in_parts(denoiser: Denoiser, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
    """Return the prediction for a batch of any size."""
    parts = (slice(start, start + MAX_BATCH) for start in range(0, len(latents), MAX_BATCH))
    return torch.cat(
        [denoiser(latents[part], timesteps[part], conditioning.select_samples(part)).output for part in parts]
    )


class HostedDiT:
    """The checkpoint stays on the host. Its copy on the device is made at the first call, and lasts until `unload`."""

    kept_prompts: ClassVar[int]

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint = checkpoint
        self.settings = settings
        self.loaded: LoadedDiT | None = None
        self._changes: tuple[Weights, Updates, str] = ({}, {}, "")
        self._is_current = False
        self._backends: dict[str, Backend] = {}
        self._denoisers: dict[object, Denoiser] = {}
        self._prompts: list[tuple[object, list[Tensor], Any]] = []

    def change(self, replacements: Weights, updates: Updates, encoders: str = "") -> None:
        """Change the weights from the next call on. `encoders` is a digest of the LoRAs' effect on the encoders."""
        self._changes = (replacements, updates, encoders)
        self._prompts.clear()
        self._is_current = False

    def unload(self) -> None:
        if self.loaded:
            synchronize(self.loaded.dit.device)  # Its graphs may still be running.
        self.loaded = None
        self._backends.clear()
        self._denoisers.clear()
        self._prompts.clear()

    def conditioning_for(self, key: object, given: Sequence[Tensor], make: Callable[[], Any]) -> Any:
        """Frameworks pass the prompt at every step, so `make` runs only for a new `key` or other `given` tensors."""
        for known_key, known, conditioning in self._prompts:
            if known_key == key and len(known) == len(given) and all(map(torch.equal, known, given)):
                return conditioning
        del self._prompts[: 1 - self.kept_prompts]
        conditioning = make()
        self._prompts.append((key, [tensor.clone() for tensor in given], conditioning))
        return conditioning

    @property
    def backend(self) -> Backend | None:
        """This is None until the first call."""
        return self._backends.get(self.settings.mode)

    def backend_for(self, mode: str) -> Backend:
        assert self.loaded
        if mode not in self._backends:
            dit = self.loaded.dit
            family = self.checkpoint.family
            settings = replace(
                self.settings, mode=mode, low_vram=needs_low_vram(self.settings, dit.device, family.features)
            )
            with device_guard(dit.device):
                self._backends[mode] = choose_backend(settings, dit, family.defaults.sizes[0])
        return self._backends[mode]

    def denoiser_for(self, key: object, make: Callable[[], tuple[DiT, str]]) -> Denoiser:
        """For a new `key`, `make` gives a DiT that shares the loaded one's weights, and the mode that it runs in."""
        assert self.loaded
        denoiser = self._denoisers.pop(key, None)
        if denoiser is None:
            dit, mode = make()
            denoiser = self.loaded.denoiser(dit, self.backend_for(mode), self.settings.engine_dir)
        self._denoisers[key] = denoiser
        if len(self._denoisers) > KEPT_DENOISERS:
            synchronize(denoiser.dit.device)
            del self._denoisers[next(iter(self._denoisers))]
        return denoiser

    def current(
        self, device: torch.device, dtype: torch.dtype, calibrated: Callable[[str], Checkpoint] | None = None
    ) -> DiT:
        """Return the DiT on the device, with every change. The framework's `dtype` holds unless the settings name one.

        `calibrated` returns the checkpoint in a precision for which it needs a calibration.
        """
        with device_guard(device), torch.inference_mode(False), torch.no_grad():
            if self.loaded is None:
                features = self.checkpoint.family.features
                precision = resolve_precision(self.settings, device, features)
                is_named = self.settings.precision or find_preset(self.settings.preset, features.presets).precision
                if is_named or precision in EIGHT_BIT_PRECISIONS:
                    dtype = working_dtype(precision, device, features)
                own = next((name for name, known in DTYPES.items() if known == dtype), str(dtype))
                features.require("precision", own, features.precisions)
                checkpoint = self.checkpoint.quantized(precision, self.settings)
                if checkpoint.needs_calibration and calibrated:
                    checkpoint = calibrated(precision)
                    torch.cuda.empty_cache()
                self.loaded = LoadedDiT(checkpoint, device, dtype)
                self._is_current = False
            if not self._is_current:
                replacements, updates, self.loaded.context = self._changes
                self.loaded.change(replacements, updates)
                self._is_current = True
            return self.loaded.dit
