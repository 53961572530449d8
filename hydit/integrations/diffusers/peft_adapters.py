"""The PEFT adapters that a transformer has when it is accelerated. They become LoRAs like any other, and go back."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hydit.errors import InputError
from hydit.host.private_torch import mark_as_adapted


def peft_layers(model: Any) -> dict[str, Any]:
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return {path: layer for path, layer in model.named_modules() if hasattr(layer, "base_layer")}


def unmerged(layer: Any) -> Any:
    """Return the layer with its own weights in its `base_layer`. It is left as it is."""
    if layer.merged:
        layer = copy.deepcopy(layer)
        layer.unmerge()
    return layer


def merged(layer: Any, path: str, names: list[str] | None = None) -> Any:
    """Return a copy of the base layer, with these adapters merged into it, or else the active ones."""
    layer = copy.deepcopy(unmerged(layer))
    try:
        layer.merge(adapter_names=names)
    except NotImplementedError as error:
        raise InputError(f"the PEFT layer {path} cannot be merged, so hydit cannot run it; unload it first") from error
    return layer.get_base_layer()


def _adapter_names(layer: Any) -> list[str]:
    return list(dict.fromkeys(name for member in layer.adapter_layer_names for name in getattr(layer, member)))


def _is_plain_lora(layer: Any, name: str) -> bool:
    is_lora = name in getattr(layer, "lora_A", ())
    return is_lora and name not in layer.lora_variant and layer.lora_B[name].bias is None


def _strength(layer: Any, name: str) -> float:
    """Return the weight that `set_adapters` gave a LoRA. That of any other kind is part of its difference."""
    if not _is_plain_lora(layer, name):
        return 1.0
    power = 0.5 if layer.use_rslora.get(name) else 1
    return layer.scaling[name] / (layer.lora_alpha[name] / layer.r[name] ** power)


def _lora_tensors(layer: Any, path: str, name: str, strength: float) -> Iterator[tuple[str, Tensor]]:
    """Yield what a LoRA's file would hold for this layer, if at `strength` it is to do what the adapter does now."""
    if _is_plain_lora(layer, name):
        yield f"{path}.lora_A.weight", layer.lora_A[name].weight
        yield f"{path}.lora_B.weight", layer.lora_B[name].weight.float() * layer.scaling[name] / strength
        return
    before = unmerged(layer).get_base_layer()
    after = merged(layer, path, [name])
    yield f"{path}.diff", (after.weight.float() - before.weight.float()) / strength
    if before.bias is not None:
        yield f"{path}.diff_b", (after.bias.float() - before.bias.float()) / strength


class PeftAdapters:
    def __init__(self, stock: Any) -> None:
        layers = peft_layers(stock)
        self.tensors: dict[str, dict[str, Tensor]] = {}
        """Each adapter as a LoRA's state dict, at strength 1."""
        self.strengths: dict[str, float] = {}
        for path, layer in layers.items():
            for name in _adapter_names(layer):
                if name not in self.strengths:
                    self.strengths[name] = _strength(layer, name)
                if not self.strengths[name]:  # Only its strength is 0, and it may be raised again.
                    layer = copy.deepcopy(layer)
                    layer.set_scale(name, 1.0)
                found = _lora_tensors(layer, path, name, self.strengths[name] or 1.0)
                self.tensors.setdefault(name, {}).update((key, tensor.detach().cpu()) for key, tensor in found)
        self.active = [name for name in self.tensors if any(name in one.active_adapters for one in layers.values())]
        self.fused = [name for name in self.tensors if any(name in one.merged_adapters for one in layers.values())]
        self.is_enabled = not any(layer.disable_adapters for layer in layers.values())
        self._configs = dict(getattr(stock, "peft_config", {}))
        self._layers = {path: _without_base(layer) for path, layer in layers.items()}

    def restore(
        self, stock: Any, kept: Collection[str], active: Mapping[str, float], fused: Mapping[str, float], enabled: bool
    ) -> None:
        """Put the adapters on a stock model that has none. A `fused` one that is not `kept` stays in its weights."""
        for path, layer in self._layers.items():
            layer.base_layer = copy.deepcopy(stock.get_submodule(path)) if fused else stock.get_submodule(path)
            layer.to(stock.device)
            own = _adapter_names(layer)
            for name, strength in {**active, **fused}.items():
                if name in own and _is_plain_lora(layer, name):
                    layer.scaling[name] *= strength / (self.strengths[name] or 1)
                    if not self.strengths[name]:
                        layer.set_scale(name, strength)
            layer.merge(adapter_names=[name for name in fused if name in own])
            layer.merged_adapters = [name for name in layer.merged_adapters if name in kept]
            for name in set(own).difference(kept):
                layer.delete_adapter(name)
            layer.set_adapter([name for name in active if name in kept])
            layer.enable_adapters(enabled)
            stock.set_submodule(path, layer.requires_grad_(False) if _adapter_names(layer) else layer.base_layer)
        if configs := {name: config for name, config in self._configs.items() if name in kept}:
            mark_as_adapted(stock, configs)


def _without_base(layer: Any) -> Any:
    """Return a copy of a PEFT layer on the host, with no base layer and nothing merged."""
    shell = copy.deepcopy(layer, memo={id(layer.base_layer): torch.nn.Identity()}).to("cpu")
    shell.merged_adapters = []
    return shell
