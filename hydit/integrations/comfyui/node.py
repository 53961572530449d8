"""The node: MODEL in, MODEL out.

Its result is a ModelPatcher whose model is hydit's. ComfyUI's own loading and unloading drive that, through callbacks.
"""

import copy
import math
import os
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_management
import comfy.utils
import folder_paths
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import Tensor

from hydit.backends.choose import require_runnable
from hydit.catalog import FAMILIES, family_named
from hydit.catalog.family import Family
from hydit.components.precision import resolve_precision
from hydit.errors import InputError
from hydit.host.activity import watching
from hydit.host.files import HOME_VARIABLE, default_engine_dir
from hydit.integrations.comfyui.stand_in import require_plain_patcher
from hydit.request.settings import MODES, PRECISIONS, Settings
from hydit.weights.quantized import LazyWeights

KEY = "hydit"
PREFIX = "diffusion_model."
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def accelerated_patcher(source: Any, family: Family, settings: Settings) -> Any:
    """Return a clone of `source`, with its patches, that ComfyUI takes for another model. `source` is unchanged."""
    model_class = family.part("comfyui").DiffusionModel
    if isinstance(source.model.diffusion_model, model_class):
        raise InputError("this model has already passed through a hydit node; keep one of the two")
    own_model = _own_model(source, model_class)
    if hasattr(source, "is_dynamic") and source.is_dynamic():
        # A dynamic patcher frees weights page by page, and would report ours as freed while they stay.
        patcher = source.clone(disable_dynamic=True, model_override=(own_model, ({}, {}, {}, set())))
    else:
        patcher = source.clone()
    patcher.__class__ = _with_partial_unloading(patcher.__class__)
    patcher.model = own_model
    patcher.cached_patcher_init = None  # It would load the stock model again, in the place of a copy of this one.
    patcher.backup_buffers = {}
    patcher.pinned = set()
    patcher.parent = None
    patcher.backup = {}
    patcher.object_patches_backup = {}
    patcher.hook_backup = {}
    patcher.add_callback_with_key(CallbacksMP.ON_LOAD, KEY, partial(_on_load, source, family, settings))
    patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, _on_detach)
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, KEY, partial(_before_sampling, source))
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, _with_progress)
    return patcher


@cache
def _with_partial_unloading(patcher_class: Any) -> Any:
    """ComfyUI has no callback for this. Without it, the DiT would be converted anew each time the VAE needs room."""

    class StreamingPatcher(patcher_class):
        def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *_: Any, **__: Any) -> float:
            hosted = self.model.diffusion_model.hosted
            if not (hosted and hosted.residency) or hosted.is_stepping:  # A patch may run its VAE between blocks.
                return 0
            freed = hosted.residency.release(memory_to_free)
            _report_size(self)
            return freed

    return StreamingPatcher


def _report_size(patcher: Any) -> None:
    """ComfyUI counts in the stock model's bytes, and makes room for the share that it takes to be off the GPU."""
    loaded = patcher.model.diffusion_model.hosted.loaded
    on_device, on_host = loaded.held() if loaded else (1, 0)
    patcher.model.model_loaded_weight_memory = int(patcher.model_size() * on_device / (on_device + on_host))


def _own_model(source: Any, model_class: type) -> Any:
    """Return a shallow copy of ComfyUI's BaseModel, as it is when no branch has loaded or patched it."""
    model = copy.copy(source.model)
    model._modules = dict(model._modules)
    for name, original in source.object_patches_backup.items():
        if "." not in name:
            setattr(model, name, original)
    model.diffusion_model = model_class(model.diffusion_model)
    model.device = source.offload_device
    model.model_loaded_weight_memory = 0
    model.model_lowvram = False
    model.lowvram_patch_counter = 0
    model.current_weight_patches_uuid = None
    return model


def _before_sampling(source: Any, executor: Any, patcher: Any, *arguments: Any, **options: Any) -> Any:
    """The stock model leaves the GPU first, so that the weights are there once."""
    require_plain_patcher(patcher)
    loaded = comfy.model_management.current_loaded_models
    others = [entry for entry in loaded if entry.model is None or entry.model.model is not source.model]
    if len(others) < len(loaded):
        comfy.model_management.free_memory(math.inf, source.load_device, keep_loaded=others)
    return executor(patcher, *arguments, **options)


def _on_load(source: Any, family: Family, settings: Settings, patcher: Any, device: torch.device, *_: Any) -> None:
    """ComfyUI loads a model again whenever its LoRAs change. The weights follow at the first step."""
    model = patcher.model.diffusion_model
    if model.hosted is None:
        model.hosted = model.hosted_class(family.checkpoint(_unpatched_state(source), "the model"), settings)
    model.change(_PatchedWeights(model.base_weights, patcher.patches, device))
    model.hosted.reserved = comfy.model_management.extra_reserved_memory()
    _report_size(patcher)


def _unpatched_state(source: Any) -> dict[str, Tensor]:
    """A quantised layer gives its stored tensors and scales, as its file has them."""
    state = source.model_state_dict(PREFIX)
    state |= {key: backup.weight for key, backup in source.backup.items() if type(backup.weight) in _PLAIN_TYPES}
    return {key.removeprefix(PREFIX): tensor.detach().to("cpu") for key, tensor in state.items()}


def _on_detach(patcher: Any, is_unloading: bool) -> None:
    """Otherwise another clone, with other LoRAs, is about to take its place."""
    if is_unloading:
        patcher.model.diffusion_model.unload()


def _with_progress(executor: Any, *arguments: Any, **options: Any) -> Any:
    def show(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        comfy.utils.ProgressBar(total).update_absolute(done)

    with watching(show):
        return executor(*arguments, **options)


class _PatchedWeights(LazyWeights):
    """Each is worked out by ComfyUI's own LoRA code when it is asked for, so only one at a time is in float32."""

    def __init__(self, base: Mapping[str, Tensor], patches: Mapping[str, Any], device: torch.device) -> None:
        self._base = base
        self._patches = {key.removeprefix(PREFIX): patch for key, patch in patches.items() if key.startswith(PREFIX)}
        self.names = self._patches
        self._device = device

    def __getitem__(self, name: str) -> Tensor:
        weight = self._base[name].to(self._device, torch.float32, copy=True)
        return comfy.lora.calculate_weight(self._patches[name], weight, PREFIX + name)


AS_LOADED = "default"
BY_PREFIX = {entry.comfyui: name for name, entry in FAMILIES.items() if entry.comfyui}
NAMES = list(BY_PREFIX.values())
TITLE = f"{', '.join(NAMES[:-1])} or {NAMES[-1]}"


def _engine_dir() -> Path:
    return default_engine_dir() if os.environ.get(HOME_VARIABLE) else Path(folder_paths.models_dir) / "hydit"


class HyditAccelerate:
    CATEGORY = "advanced/model"
    DESCRIPTION = f"Runs {TITLE} on TensorRT or Triton kernels. Changing a LoRA or a checkpoint builds nothing."
    FUNCTION = "accelerate"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        mode_tip = "trt is TensorRT, fa is hydit's Triton kernels, and auto times both once"
        precision_tip = "fp8 and int8 are faster, and change the picture a little"
        return {
            "required": {
                "model": ("MODEL",),
                "mode": (list(MODES), {"tooltip": mode_tip}),
                "precision": ([AS_LOADED, *PRECISIONS], {"tooltip": precision_tip}),
            }
        }

    def accelerate(self, model: Any, mode: str, precision: str) -> tuple[Any]:
        kind = type(model.model.model_config).__name__
        name = next((name for prefix, name in BY_PREFIX.items() if kind.startswith(prefix)), None)
        if name is None:
            raise InputError(f"this MODEL is a {kind}, and the node runs {TITLE}; connect it without the node")
        family = family_named(name)
        settings = Settings(
            mode=mode, precision=None if precision == AS_LOADED else precision, engine_dir=_engine_dir()
        )
        require_runnable(mode, model.load_device)
        resolve_precision(settings, model.load_device, family.features)
        return (accelerated_patcher(model, family, settings),)


NODE_CLASS_MAPPINGS = {"HyditAccelerate": HyditAccelerate}
NODE_DISPLAY_NAME_MAPPINGS = {"HyditAccelerate": "Accelerate DiT (hydit)"}
