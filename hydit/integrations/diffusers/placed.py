"""What stands in for one of diffusers' models. It can be moved, cast and loaded into, while hydit holds its weights."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from torch import Tensor

from hydit.errors import InputError
from hydit.host.private_torch import MoveAwareModule, write_counts
from hydit.integrations.diffusers.peft_adapters import merged, peft_layers, unmerged
from hydit.stages.layers import Weights
from hydit.weights.checkpoint import is_fused_copy, name_a_few

_BY_STATE_DICT = "use state_dict and load_state_dict, or pipe.load_lora_weights, or call hydit.unaccelerate(pipe) first"


class AbsentLayerError(InputError, AttributeError):
    """It is an AttributeError too, so that `hasattr` works."""


class WithoutLayers(torch.nn.Module):
    """It stands where a stock module with weights did, and says so to whoever asks for one of its layers."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            raise AbsentLayerError(f"an accelerated model has no member or layer {name}; {_BY_STATE_DICT}") from error


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class PlacedModule(WithoutLayers, MoveAwareModule):
    """One empty parameter follows `.to()`. The real tensors cannot, since 8-bit ones must never be cast."""

    register_to_config: Callable[..., None]  # From diffusers' mixins.

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self.anchor = torch.nn.Parameter(torch.empty(0, device=device, dtype=dtype), requires_grad=False)
        self._place = (self.anchor.device, dtype)

    def hold(self, state: Mapping[str, Tensor]) -> None:
        """Keep the weights on the host, under diffusers' names."""
        self._state = dict(state)
        self._write_counts = write_counts(self._state.values())

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    def after_move(self) -> None:
        place = (self.anchor.device, self.anchor.dtype)
        if place != self._place:
            self._place = place
            self.unload()

    def state_dict(self, *_: Any, destination: Any = None, prefix: str = "", **__: Any) -> Any:
        """Return the weights without any LoRA, on the host. A change to one in place takes effect at the next call."""
        destination = OrderedDict() if destination is None else destination
        destination.update({prefix + name: tensor for name, tensor in self._state.items()})
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Replace the weights, as the stock model's method does. The LoRAs that are loaded stay in effect."""
        missing = [name for name in self._state if name not in state_dict]
        unexpected = [name for name in state_dict if name not in self._state]
        given = {name: state_dict[name] for name in self._state if name in state_dict}
        misfits = [name for name, tensor in given.items() if tensor.shape != self._state[name].shape]
        faults = {
            "has the wrong shape for": misfits,
            **({"lacks": missing, "has the unknown": unexpected} if strict else {}),
        }
        for fault, names in faults.items():
            if names:
                raise InputError(f"load_state_dict was given a state that {fault} {name_a_few(names)}")
        with torch.inference_mode(False):
            self.hold(self._state | {name: tensor.detach().to("cpu", copy=True) for name, tensor in given.items()})
        self.take_state(self._state)
        return IncompatibleKeys(missing, unexpected)

    def follow_state(self) -> None:
        """Call it before each use, for tensors of `state_dict` that were changed in place."""
        if write_counts(self._state.values()) != self._write_counts:
            self.hold(self._state)
            self.take_state(self._state)

    def named_parameters(self, prefix: str = "", recurse: bool = True, *_: Any, **__: Any) -> Iterator[Any]:
        """The first tells the device and the type, as callers expect. Whoever wants the others is refused."""
        yield f"{prefix}.anchor".lstrip("."), self.anchor
        if recurse:
            raise InputError(
                f"an accelerated model has no parameters or named_parameters to go through; {_BY_STATE_DICT}"
            )

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise InputError("an accelerated model has no requires_grad_(True); it is for inference only")
        return self

    def take_state(self, state: Mapping[str, Tensor]) -> None:
        """Run on these weights from the next call on."""
        raise NotImplementedError

    def unload(self) -> None:
        """Free the copy on the device. The next call makes one in the new place."""
        raise NotImplementedError


_BY_STOCK = "call it after hydit.unaccelerate(pipe)"
_BY_PIPELINE = "use pipe.load_lora_weights and pipe.set_adapters"
_OWN_KERNELS = "hydit chooses its own attention kernels; drop the call"
_LESS_MEMORY = "for less memory, use enable_model_cpu_offload, precision='fp8' or 'int8', or max_vram"


def _refused(name: str, remedy: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> None:
        raise InputError(f"an accelerated transformer has no {name}; {remedy}")

    return refuse


def _already_so(*_: Any, **__: Any) -> None:
    """What this asks for is true of an accelerated transformer, or makes no difference to one."""


class StockMethods:
    compile = _already_so
    compile_repeated_blocks = _already_so
    fuse_qkv_projections = _already_so
    unfuse_qkv_projections = _already_so
    disable_forward_chunking = _already_so
    disable_gradient_checkpointing = _already_so
    disable_npu_flash_attention = _already_so
    disable_xformers_memory_efficient_attention = _already_so
    disable_xla_flash_attention = _already_so
    reset_attention_backend = _already_so

    enable_forward_chunking = _refused("enable_forward_chunking", _LESS_MEMORY)
    enable_group_offload = _refused("enable_group_offload", _LESS_MEMORY)
    enable_layerwise_casting = _refused("enable_layerwise_casting", _LESS_MEMORY)
    enable_gradient_checkpointing = _refused("enable_gradient_checkpointing", "it is for inference only")
    enable_parallelism = _refused("enable_parallelism", "run one pipeline on each GPU")
    enable_npu_flash_attention = _refused("enable_npu_flash_attention", _OWN_KERNELS)
    enable_xla_flash_attention = _refused("enable_xla_flash_attention", _OWN_KERNELS)
    enable_xformers_memory_efficient_attention = _refused("enable_xformers_memory_efficient_attention", _OWN_KERNELS)
    set_attention_backend = _refused("set_attention_backend", _OWN_KERNELS)
    set_use_npu_flash_attention = _refused("set_use_npu_flash_attention", _OWN_KERNELS)
    set_use_xla_flash_attention = _refused("set_use_xla_flash_attention", _OWN_KERNELS)
    dequantize = _refused("dequantize", "accelerate the pipeline again, with another precision")
    add_adapter = _refused("add_adapter", _BY_PIPELINE)
    load_lora_adapter = _refused("load_lora_adapter", _BY_PIPELINE)
    set_adapters = _refused("set_adapters", _BY_PIPELINE)
    fuse_lora = _refused("fuse_lora", _BY_PIPELINE)
    push_to_hub = _refused("push_to_hub", _BY_STOCK)
    from_pretrained = staticmethod(_refused("from_pretrained", "use hydit.load_transformer"))
    from_config = staticmethod(_refused("from_config", "use hydit.load_transformer"))

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        _refused("save_pretrained", _BY_STOCK)()

    def set_use_memory_efficient_attention_xformers(self, valid: bool, attention_op: Any = None) -> None:
        if valid:
            _refused("set_use_memory_efficient_attention_xformers", _OWN_KERNELS)()


def host_state(model: Any, name: str, with_adapters: bool = False) -> dict[str, Tensor]:
    """Return a model's own tensors, or else those with its active PEFT adapters merged. It is left as it is."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError(f"{name}'s weights are offloaded layer by layer; accelerate the pipeline without that")
    if quantizer := getattr(model, "hf_quantizer", None):
        method = quantizer.quantization_config.quant_method
        raise InputError(
            f"{name} is quantised by diffusers ({getattr(method, 'value', method)}), and accelerate takes plain "
            "weights. hydit.load_transformer reads GGUF and ComfyUI's quantised files; give the pipeline its result"
        )
    state = {key: tensor.to("cpu") for key, tensor in model.state_dict().items() if not is_fused_copy(key)}
    for path, layer in peft_layers(model).items():
        is_merged = with_adapters and not layer.disable_adapters
        base = merged(layer, path) if is_merged else unmerged(layer).get_base_layer()
        state = {key: tensor for key, tensor in state.items() if not key.startswith(f"{path}.")}
        state |= {f"{path}.{key}": tensor.to("cpu") for key, tensor in base.state_dict().items()}
    return state


def stock_model(model_class: Any, config: Any, weights: Weights, device: torch.device, dtype: torch.dtype) -> Any:
    """`weights` have diffusers' names."""
    with init_empty_weights():
        model = model_class.from_config(config)
    model.load_state_dict(weights, assign=True)
    return torch.nn.Module.to(model, device, dtype).eval()
