"""What each kind of LoRA adds to a weight, and how strongly, by its alpha or by its trainer's settings.

The kinds are Kohya's and PEFT's low-rank pairs, and the algorithms of LyCORIS. Each takes one layer's tensors in
float32, the weight as the checkpoint has it, and the scale for a given rank.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hydit.catalog.layout import read_header
from hydit.errors import InputError
from hydit.host.records import read_json

Parts = Mapping[str, Tensor]
Scale = Callable[[int], float]
Algorithm = Callable[[Parts, Tensor, Scale], Tensor]


def _tucker(core: Tensor, outputs: Tensor, inputs: Tensor) -> Tensor:
    """Return a convolution's kernel from its core, with both factors as [rank, channels]."""
    return torch.einsum("ab...,ao,bi->oi...", core, outputs, inputs)


def _low_rank(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    up = parts["up"].flatten(1)
    down = parts["down"].flatten(1)
    product = _tucker(parts["lora_mid"], up.T, down) if "lora_mid" in parts else up @ down
    return product * scale(len(down))


def _loha(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    """Return the element-wise product of two low-rank matrices."""

    def factor(index: int) -> Tensor:
        left = parts[f"hada_w{index}_a"]
        right = parts[f"hada_w{index}_b"]
        if f"hada_t{index}" in parts:
            return _tucker(parts[f"hada_t{index}"], left, right)
        return left @ right.flatten(1)

    return factor(1) * factor(2) * scale(len(parts["hada_w1_b"]))


def _lokr(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    """Return the Kronecker product of two matrices, either of which may be of low rank. With neither, the rank is 0."""
    first = parts["lokr_w1"] if "lokr_w1" in parts else parts["lokr_w1_a"] @ parts["lokr_w1_b"]
    if "lokr_w2" in parts:
        second = parts["lokr_w2"]
    elif "lokr_t2" in parts:
        second = _tucker(parts["lokr_t2"], parts["lokr_w2_a"], parts["lokr_w2_b"])
    else:
        second = parts["lokr_w2_a"] @ parts["lokr_w2_b"].flatten(1)
    rank = next((len(parts[name]) for name in ("lokr_w2_b", "lokr_w1_b") if name in parts), 0)
    return torch.kron(first, second.flatten(1).contiguous()) * scale(rank)


def _glora(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    """Return a low-rank change of the layer's input, and one of its weight."""
    a1, a2, b1, b2 = (parts[name].flatten(1) for name in ("a1", "a2", "b1", "b2"))
    if len(a1) < a1.shape[1]:  # LyCORIS before 3.0 numbers the factors the other way round.
        a1, a2, b1, b2 = a2, a1, b2, b1
    through_input = torch.einsum("oi...,ir,rj->oj...", weight, a1, a2)
    return (through_input.flatten(1) + b1 @ b2) * scale(len(a2))


def _ia3(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    """Return a gain for each input or output channel."""
    gains = parts["weight"].flatten()
    return weight * _along(gains, 1 if float(parts["on_input"]) else 0, weight)


def _rotations(parts: Parts, outputs: int) -> Tensor:
    """Return the Cayley transform of each block. Here alpha bounds the blocks' norm."""
    skew = parts["oft_blocks"] - parts["oft_blocks"].mT
    bound = float(parts.get("alpha", 0)) * outputs
    if bound > 0:
        skew = skew * (bound / (skew.norm() + 1e-8)).clamp(max=1)
    identity = torch.eye(skew.shape[-1], device=skew.device)
    return torch.linalg.solve(identity - skew, identity + skew)


def _orthogonal(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    """Diag-OFT turns blocks of neighbouring rows. BOFT does so once for each stage of a butterfly."""
    rotations = _rotations(parts, len(weight))
    size = rotations.shape[-1]
    rows = weight.flatten(1)
    if rotations.ndim == 3:
        rows = (rotations.mT @ rows.unflatten(0, (-1, size))).flatten(0, 1)
    else:
        for stage, blocks in enumerate(rotations):
            distance = 2**stage * size // 2
            order = torch.arange(len(rows), device=rows.device).view(-1, 2, distance).mT.flatten()
            turned = (blocks @ rows[order].unflatten(0, (-1, size))).flatten(0, 1)
            rows = turned[order.argsort()]
    if "rescale" in parts:
        rows = rows * parts["rescale"].reshape(len(rows), 1)
    return rows - weight.flatten(1)


def _difference(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    return parts["diff"]


def _replacement(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    return parts["set_weight"] - weight


ALGORITHMS: dict[Algorithm, tuple[str, ...]] = {
    _low_rank: ("down", "up", "lora_mid"),
    _loha: ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
    _lokr: ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    _glora: ("a1", "a2", "b1", "b2"),
    _ia3: ("on_input", "weight"),
    _orthogonal: ("oft_blocks", "rescale"),
    _difference: ("diff",),
    _replacement: ("set_weight",),
}
"""With the parts that each may have, beside `alpha` and `dora_scale`."""


def _along(values: Tensor, axis: int, weight: Tensor) -> Tensor:
    """Return one value for each index of an axis, shaped to multiply `weight`."""
    shape = [1] * weight.ndim
    shape[axis] = weight.shape[axis]
    return values.reshape(shape)


def _decomposed(direction: Tensor, magnitudes: Tensor) -> Tensor:
    """DoRA sets the norm of each row, or in LyCORIS's other form of each column."""
    axis = 1 if magnitudes.ndim > 1 and len(magnitudes) == 1 else 0
    norms = direction.movedim(axis, 0).flatten(1).norm(dim=1) + torch.finfo(direction.dtype).eps
    return direction * _along(magnitudes, axis, direction) / _along(norms, axis, direction)


def weight_change(parts: Parts, weight: Tensor, scale: Scale) -> Tensor:
    """Return the change at strength 1.

    Raises KeyError for a part that is missing, and RuntimeError or ValueError for a misfit.
    """
    algorithms = [algorithm for algorithm, names in ALGORITHMS.items() if any(name in parts for name in names)]
    if len(algorithms) != 1:
        raise ValueError(f"{', '.join(parts)} make no one kind of LoRA")
    change = algorithms[0](parts, weight, scale)
    if len(change) != len(weight):
        raise ValueError(f"it has {len(change)} rows")
    change = change.reshape(weight.shape)
    if "dora_scale" in parts:
        return _decomposed(weight + change, parts["dora_scale"]) - weight
    return change


_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""PEFT's others, such as PiSSA and OLoRA, change the base weights or the layer too, and the file does not hold that."""
_OTHER_LAYERS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
"""PEFT's settings under which a layer computes something else than its weight plus the factors' product."""
_ALPHA_NAMES = ("lora_alpha", "alpha", "network_alpha", "ss_network_alpha")
"""What trainers call the alpha of a whole file."""


@dataclass(frozen=True)
class TrainerSettings:
    peft: Mapping[str, Any]
    """Empty for a file that PEFT did not write."""
    header: Mapping[str, str]
    """The metadata of a safetensors file, where Kohya's scripts put their flags."""

    @classmethod
    def read(cls, files: Sequence[Path]) -> "TrainerSettings":
        """Read them from the file beside the weights, or from the header. Raises for any that hydit cannot follow."""
        weights, *config = files
        header = read_header(weights).metadata
        peft = read_json(config[0]) if config else json.loads(header.get("lora_adapter_metadata", "{}"))
        for key, value in peft.items():
            name = key.rpartition(".")[2]  # diffusers puts the component's name first.
            if name == "init_lora_weights" and value not in _PLAIN_INITIALIZATIONS:
                raise InputError(
                    "{weights} began from init_lora_weights {value!r:.40}, which its file does not hold; save it as a "
                    "plain LoRA, with PEFT's path_initial_model_for_weight_conversion, or merge it into the model",
                    weights=weights,
                    value=value,
                )
            if name in _OTHER_LAYERS and value:
                raise InputError(
                    "{weights} was trained with PEFT's {name}, which hydit cannot merge; merge it there",
                    weights=weights,
                    name=name,
                )
        return cls(peft, header)

    def _lacks_stabilization(self, alpha: float) -> bool:
        """With `rs_lora`, later LyCORIS stores alpha times the root of the rank, and 3.0.0.dev12 the bare alpha."""
        arguments = json.loads(self.header.get("ss_network_args") or "{}") or {}
        if str(arguments.get("rs_lora")).lower() not in ("true", "1"):
            return False
        given = (self.header.get("ss_network_alpha"), arguments.get("conv_alpha"))
        return any(math.isclose(alpha, float(one), rel_tol=1e-2) for one in given if one not in (None, "None"))

    def _config_for(self, key: str, is_dit: bool) -> dict[str, Any]:
        """Return the settings of the model that `key` belongs to.

        They may stand bare, or after a component's name. For the DiT that need not be the name that its keys have.
        """
        config = {}
        for stated, value in {**self.header, **self.peft}.items():
            component, _, name = stated.lower().rpartition(".")
            is_own = not component.startswith("text_encoder") if is_dit else key.startswith(f"{component}.")
            if is_own or not component:
                config[name] = value
        return config

    def scale_of(self, key: str, alpha: Tensor | None, is_dit: bool) -> Scale:
        """Return the scale of the layer that `key` belongs to. `alpha` is the layer's own, if it has one."""
        if alpha is not None and float(alpha):
            return _scale(float(alpha), is_stabilized=self._lacks_stabilization(float(alpha)))
        config = {} if alpha is not None else self._config_for(key, is_dit)  # A layer's alpha of 0 stands for its rank.
        alphas = {float(config[name]) for name in _ALPHA_NAMES if config.get(name) not in (None, "None", "")}
        if len(alphas) > 1 or not all(map(math.isfinite, alphas)):
            raise ValueError(f"they state an alpha of {' and of '.join(map(str, sorted(alphas)))}")
        if alphas:
            layer = re.sub(r"\.(lora|hada|lokr)[_.].*", "", key).removeprefix("base_model.model.")
            layer_alpha = _for_layer(layer, config.get("alpha_pattern"), alphas.pop())
            if "alpha" in self.peft and "r" in self.peft:  # PEFT's LoHa and LoKr.
                fixed = layer_alpha / _for_layer(layer, config.get("rank_pattern"), config["r"])
                return lambda rank: fixed
            is_stabilized = str(config.get("use_rslora")).lower() == "true" or self._lacks_stabilization(layer_alpha)
            return _scale(layer_alpha, is_stabilized)
        if ".lora.down." in key:  # What upstream's app does with its single files.
            return _scale(1.0, is_stabilized=True)
        return lambda rank: 1.0


def _scale(alpha: float, is_stabilized: bool) -> Scale:
    return lambda rank: alpha / (math.sqrt(rank) if is_stabilized else rank) if rank else 1.0


def _for_layer(layer: str, patterns: Mapping[str, float] | str | None, usual: float) -> float:
    """PEFT's patterns match the end of a layer's name, or with ^ all of it. Kohya's names have _ for each dot."""
    separator = "[.]" if "." in layer else "_"
    names = (layer, layer.partition(".")[2])  # The first part may be the component's name.
    for pattern, value in (json.loads(patterns) if isinstance(patterns, str) else patterns or {}).items():
        if any(re.fullmatch(rf"(.*{separator})?({pattern.replace('_orig_mod.', '')})", name) for name in names):
            return float(value)
    return float(usual)
