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
from hydit.backends.memory_plan import Held, MemoryPlanner, Workload
from hydit.backends.residency import Residency
from hydit.components.precision import DTYPES, resolve_precision, working_dtype
from hydit.host.devices import device_guard, synchronize
from hydit.request.settings import EIGHT_BIT_PRECISIONS, Settings, find_preset
from hydit.request.sizes import PIXELS_PER_TOKEN, TILE
from hydit.stages.layers import Weights
from hydit.stages.stage import Conditioning, DiT, Step, StepShape
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.lora import Updates

KEPT_DENOISERS = 2  # A long prompt and a short negative one may run apart, at every step.
PATCH_STEPS = 2  # A ControlNet's block, which is not fused, is taken to need so many steps' activations.


class HostedDiT:
    """The checkpoint stays on the host. Its copy on the device is made at the first call, and lasts until `unload`."""

    kept_prompts: ClassVar[int]

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint = checkpoint
        self.settings = settings
        self.loaded: LoadedDiT | None = None
        self.residency: Residency | None = None
        self.reserved: float | None = None
        """The bytes of the GPU that the framework wants kept free, if it asks for the room that its VAE needs."""
        self.is_stepping = False
        self._changes: tuple[Weights, Updates, str] = ({}, {}, "")
        self._is_current = False
        self._largest: StepShape | None = None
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
        self.residency = None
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
            settings = replace(self.settings, mode=mode)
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

    def step(
        self,
        denoiser: Denoiser,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        deep: Tensor | None = None,
    ) -> Step:
        """Call a denoiser within a plan of memory for these latents, which holds for as long as they are alike."""
        assert self.residency
        dit = denoiser.dit
        shape = dit.step_shape(latents.shape, conditioning)._replace(text=0)
        largest = self._largest if self._largest and self._largest._replace(batch=shape.batch) == shape else shape
        self._largest = max(shape, largest)  # A loop may drop its guidance for some steps.
        patches = PATCH_STEPS * dit.step_memory(self._largest).activations if denoiser.wrap_runner else 0
        workload = Workload((self._largest,), images=self._largest.batch, unloaded=patches)
        with device_guard(dit.device), self.residency.job(*self._beside_vae(workload, dit.dtype)) as plan:
            denoiser.backend.keep_free(plan.work)
            self.is_stepping = True
            try:
                return denoiser(latents, timestep, conditioning, deep)
            finally:
                self.is_stepping = False

    def _beside_vae(self, workload: Workload, dtype: torch.dtype) -> tuple[Workload, Workload]:
        """The framework's VAE runs while the DiT stays. Where it cannot fit, the framework has its own tiles."""
        pixels = workload.steps[0].image * PIXELS_PER_TOKEN**2 if self.reserved is None else 0
        vae = self.checkpoint.family.vae
        whole, tiled = (
            workload._replace(
                vae=vae.decode_values * dtype.itemsize * area,
                unloaded=workload.unloaded + (self.reserved or 0),
                has_phases=False,
            )
            for area in (pixels, min(pixels, TILE**2))
        )
        return whole, tiled

    def current(
        self, device: torch.device, dtype: torch.dtype, calibrated: Callable[[str], Checkpoint] | None = None
    ) -> DiT:
        """Return the DiT on the device, with every change. The framework's `dtype` holds unless the settings name one.

        `calibrated` returns the checkpoint in a precision for which it needs a calibration.
        """
        with device_guard(device), torch.inference_mode(False), torch.no_grad():
            if self.loaded is None:
                features = self.checkpoint.family.features
                precision = resolve_precision(self.settings, device, features, self.checkpoint.stored_precision)
                is_named = self.settings.precision or find_preset(self.settings.preset, features.presets).precision
                if is_named or precision in EIGHT_BIT_PRECISIONS:
                    dtype = working_dtype(precision, device, features)
                own = next((name for name, known in DTYPES.items() if known == dtype), str(dtype))
                features.require("precision", own, features.precisions)
                checkpoint = self.checkpoint.quantized(precision, self.settings)
                if checkpoint.needs_calibration and calibrated:
                    checkpoint = calibrated(precision)
                    torch.cuda.empty_cache()
                planner = MemoryPlanner(checkpoint, dtype, device, self.settings)
                planner.require_room()
                usual = Workload.of_size(checkpoint.family.defaults.sizes[0], planner.dit.typical_batch)
                plan = planner.plan(*self._beside_vae(usual, dtype), Held())
                self.loaded = LoadedDiT(checkpoint, device, dtype, plan.placement)
                self.residency = Residency(planner, self.loaded)
                self._is_current = False
            if not self._is_current:
                replacements, updates, self.loaded.context = self._changes
                self.loaded.change(replacements, updates)
                self._is_current = True
            return self.loaded.dit
