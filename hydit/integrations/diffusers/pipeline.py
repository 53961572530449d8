"""Accelerating a diffusers pipeline in place, and undoing that."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor

from hydit.backends.base import Backend, backend_failures
from hydit.backends.choose import require_runnable
from hydit.catalog import family_of_class
from hydit.catalog.family import Family
from hydit.components.precision import DTYPES, resolve_precision, working_dtype
from hydit.components.vae import SCALE, VaeDecoder
from hydit.errors import InputError, NonFiniteError
from hydit.host.devices import device_guard, resolve_device
from hydit.host.private_torch import uncompiled, write_counts
from hydit.integrations.diffusers.loras import PipelineLoras, find_lora
from hydit.integrations.diffusers.peft_adapters import PeftAdapters
from hydit.integrations.diffusers.placed import PlacedModule
from hydit.integrations.diffusers.transformer import HostedTransformer, with_keywords
from hydit.integrations.hosted import HostedDiT
from hydit.models.locate import locate_dit
from hydit.request.settings import Settings
from hydit.weights.checkpoint import read_checkpoint
from hydit.weights.naming import DIT

_SETTINGS = ("precision", "preset", "scales", "engine_dir", "attention", "vae", "profiles", "max_vram")


def hosted_settings(mode: str, options: dict[str, Any]) -> Settings:
    others = options.keys() - set(_SETTINGS)
    if others:
        raise InputError(f"a drop-in transformer takes {', '.join(_SETTINGS)}; for {min(others)}, use hydit.Pipeline")
    return Settings(mode=mode, **options)


class AcceleratedDecode:
    """Its pixels are rounded to 8 bits, as a saved picture's are."""

    def __init__(self, vae: Any, hosted: HostedDiT) -> None:
        self._vae = vae
        self._hosted = hosted
        self._decoder: tuple[object, VaeDecoder] | None = None

    @with_keywords()
    def __call__(self, z: Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        backend = None if torch.compiler.is_compiling() else self._suitable_backend(z)
        if backend is None:
            return type(self._vae).decode(self._vae, z, return_dict, generator)
        with device_guard(z.device), backend_failures(backend.name):
            decode = backend.decoder(self._plain_decoder(), (z.shape[2] * SCALE, z.shape[3] * SCALE))
            outputs = [decode(single) for single in z.contiguous().split(1)]
        if not all(total.isfinite() for _, total in outputs):
            raise NonFiniteError("the VAE gave a NaN or an infinity; use the fp16-fix VAE, or run it in float32")
        levels = torch.stack([rgb for rgb, _ in outputs]).permute(0, 3, 1, 2)
        sample = (levels.float() / 127.5 - 1).to(z.dtype)
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    def _suitable_backend(self, z: Tensor) -> Backend | None:
        """Return None where the user has asked diffusers for something that only its own decoder does."""
        backend = self._hosted.backend
        is_offloaded = hasattr(self._vae, "_hf_hook")
        if backend is None or backend.name == "torch" or self._vae.use_tiling or is_offloaded or z.requires_grad:
            return None
        return backend

    def _plain_decoder(self) -> VaeDecoder:
        """Backends keep what they derive from one, so the VAE gets a new one when its tensors have moved or changed."""
        parameters = list(self._vae.parameters())
        state = [parameter.data_ptr() for parameter in parameters], write_counts(parameters)
        if self._decoder is None or self._decoder[0] != state:
            self._decoder = (state, VaeDecoder.of(self._vae, self._hosted.checkpoint.family.vae))
        return self._decoder[1]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class AcceleratedPipeline:
    """What a pipeline gains. The LoRA methods are those of diffusers' other pipelines."""

    _loras: PipelineLoras

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(uncompiled(value), PlacedModule):  # torch.compile has nothing to add.
            value = uncompiled(value)
        transformer = getattr(self, "transformer", None)
        if name == "_guidance_scale" and isinstance(transformer, HostedTransformer):  # Each call begins by setting it.
            transformer.expect_guidance(value)
        if name in ("_joint_attention_kwargs", "_attention_kwargs"):  # Each call sets one of these too.
            self._loras.set_scale((value or {}).get("scale", 1.0))
        if "_loras" in vars(self):
            self._follow_component(name, value)
        super().__setattr__(name, value)

    def _follow_component(self, name: str, value: Any) -> None:
        """The LoRAs go with the pipeline, whichever of its models is replaced."""
        if name == "transformer":
            if not isinstance(value, HostedTransformer):
                raise InputError(
                    "an accelerated pipeline cannot take a stock transformer; call hydit.unaccelerate(pipe) first"
                )
            self._loras.move_to(value.hosted)
        elif name in self._loras.keys:
            self._loras.replace_encoder(self._loras.keys[name], uncompiled(value))

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: str | Path | Mapping[str, Tensor],
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
        subfolder: str | None = None,
        **hub_options: Any,
    ) -> None:
        source = pretrained_model_name_or_path_or_dict
        found = source if isinstance(source, Mapping) else find_lora(source, weight_name, subfolder, **hub_options)
        unused = (f"default_{index}" for index in range(len(self._loras.loaded) + 1))
        self._loras.load(adapter_name or next(name for name in unused if name not in self._loras.loaded), found)

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: float | Sequence[float] | None = None
    ) -> None:
        names = _listed(adapter_names)
        weights = _listed(adapter_weights)
        if not isinstance(adapter_weights, list | tuple):
            weights *= len(names)
        if len(weights) != len(names):
            raise InputError(f"there are {len(names)} adapters and {len(weights)} weights; give one for each")
        strengths = [1.0 if weight is None else weight for weight in weights]
        self._loras.activate(dict(zip(names, strengths, strict=True)))

    def get_active_adapters(self) -> list[str]:
        return list(self._loras.active)

    def get_list_adapters(self) -> dict[str, list[str]]:
        components = {DIT: "transformer"} | {model: name for name, model in self._loras.keys.items()}
        listed: dict[str, list[str]] = {}
        for name, updates in self._loras.loaded.items():
            for model in dict.fromkeys(update.target.model for update in updates):
                listed.setdefault(components[model], []).append(name)
        return listed

    def fuse_lora(
        self,
        components: Sequence[str] | None = None,
        lora_scale: float = 1.0,
        safe_fusing: bool = False,
        adapter_names: Sequence[str] | None = None,
    ) -> None:
        """A LoRA is fused into every component that it changes."""
        self._loras.fuse(_listed(adapter_names or self.get_active_adapters()), lora_scale)

    def unfuse_lora(self, components: Sequence[str] | None = None) -> None:
        self._loras.unfuse()

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        self._loras.delete(_listed(adapter_names))

    def unload_lora_weights(self) -> None:
        self._loras.delete(list(self._loras.loaded))

    def enable_lora(self) -> None:
        self._loras.enable(True)

    def disable_lora(self) -> None:
        self._loras.enable(False)

    def enable_sequential_cpu_offload(self, *_: Any, **__: Any) -> None:
        raise InputError("an accelerated pipeline has no enable_sequential_cpu_offload; use enable_model_cpu_offload")

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise InputError("an accelerated pipeline has no save_pretrained; call it after hydit.unaccelerate(pipe)")


@cache
def _accelerated_class(stock_class: type) -> type:
    return type(stock_class.__name__, (AcceleratedPipeline, stock_class), {"stock_class": stock_class})


@with_keywords()
def accelerate(pipe: Any, mode: str = "auto", **settings: Any) -> Any:
    """Run a diffusers pipeline's transformer, ControlNet and VAE decoder on hydit.

    Args:
        pipe: A pipeline of a family that hydit has. It is changed in place.
        mode: The backend, which is "trt", "fa" or "torch". "auto" takes the fastest that runs here.
        **settings: Any of `precision`, `preset`, `scales`, `engine_dir`, `attention`, `vae` and `profiles`.

    Returns:
        The same pipeline.
    """
    chosen = hosted_settings(mode, settings)
    require_runnable(mode, resolve_device(None))  # The pipeline may yet be moved to the GPU.
    stock = uncompiled(getattr(pipe, "transformer", None))
    was_offloaded = hasattr(stock, "_hf_hook")
    family = _family_of(pipe, stock)
    transformer = family.part("diffusers_models").Transformer.in_place_of(pipe, stock, chosen)
    loras = None
    if not isinstance(pipe, AcceleratedPipeline):
        peft = PeftAdapters(stock)
        loras = PipelineLoras(transformer.hosted, pipe)
        loras.adopt(peft)
    pipe.transformer = transformer
    if pipe.vae is not None and family.vae.has_engine:
        pipe.vae.decode = AcceleratedDecode(pipe.vae, transformer.hosted)
    if loras:
        pipe.__class__ = _accelerated_class(pipe.__class__)
        pipe._loras = loras
    if was_offloaded:
        pipe.maybe_free_model_hooks()  # It hooks every component anew.
    return pipe


def _family_of(pipe: Any, transformer: Any) -> Family:
    if isinstance(transformer, HostedTransformer):
        return transformer.hosted.checkpoint.family
    model = transformer.get_base_model() if hasattr(transformer, "get_base_model") else transformer
    # The user's own subclass may have any name.
    classes = type(pipe if model is None else model).__mro__
    stock_class = next((one for one in classes if one.__module__.startswith("diffusers.")), classes[0])
    return family_of_class(stock_class.__name__, "the pipeline")


def unaccelerate(pipe: Any) -> Any:
    """Give an accelerated pipeline diffusers' own models back, and return it. LoRAs that were loaded since are gone."""
    ours = pipe.transformer
    if not isinstance(ours, HostedTransformer):
        raise InputError("this pipeline is not accelerated, so there is nothing to undo")
    ours.unload()
    stock = ours.stock()
    if isinstance(pipe, AcceleratedPipeline):
        pipe._loras.hand_back(stock)
        pipe._loras.close()
        del pipe._loras
        pipe.__class__ = pipe.stock_class  # type: ignore[attr-defined]
    pipe.transformer = stock
    if isinstance(getattr(pipe, "controlnet", None), PlacedModule):
        pipe.controlnet = pipe.controlnet.stock()
    if pipe.vae is not None:
        vars(pipe.vae).pop("decode", None)
    if hasattr(ours, "_hf_hook"):
        pipe.maybe_free_model_hooks()
    return pipe


@with_keywords()
def load_transformer(
    path: str | Path,
    mode: str = "auto",
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    **settings: Any,
) -> Any:
    """Load a DiT that stands in for diffusers' own transformer.

    Args:
        path: A DiT's file in any naming, or a folder that holds one.
        mode: The backend, as for `accelerate`.
        device: Where it runs. The default is the GPU, if there is one.
        dtype: The type of its inputs and outputs. The default is that of its precision.
        **settings: Those of `accelerate`.

    Returns:
        A module to give a pipeline as its `transformer`.
    """
    chosen = hosted_settings(mode, settings)
    target = resolve_device(device)
    require_runnable(mode, target)
    if dtype not in (None, *DTYPES.values()):
        raise InputError(f"dtype is {dtype}; give torch.float16, torch.bfloat16 or torch.float32")
    checkpoint = read_checkpoint(locate_dit(path))
    family = checkpoint.family
    transformer = family.part("diffusers_models").Transformer.of_checkpoint(checkpoint, str(path), chosen)
    precision = resolve_precision(chosen, target, family.features)
    transformer.place(target, dtype or working_dtype(precision, target, family.features))
    return transformer
