"""LoRA files, in each of the forms that trainers write, as low-rank updates of named weights."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from hydit.errors import InputError
from hydit.host.records import read_json
from hydit.model.architecture import Architecture, Shapes
from hydit.weights.checkpoint import name_a_few, read_file
from hydit.weights.keys import FINAL_MODULATION, diffusers_names

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
DIT = "dit"
BERT = "bert"
T5 = "t5"

# Keys are compared with every dot made an underscore, since some formats do that and one does the reverse.
_KEY = re.compile(
    r"(?:base_model_model_)?(?P<layer>.+?)_(?:lora_(?P<side>A|B|down|up)(?:_default)?_weight|(?:weight_)?alpha)"
)
_SIDES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}
_PREFIXES = {
    DIT: ("", "lora_unet_", "unet_", "transformer_"),
    BERT: ("lora_te_", "lora_te1_", "text_encoder_"),
    T5: ("lora_te2_", "text_encoder_2_"),
}
_OTHER_ARITHMETIC = re.compile(r"hada_|lokr_|oft_|lora_mid|\.diff(_b)?$|\.on_input$|dora_scale|lora_magnitude")


class Target(NamedTuple):
    model: str
    weight: str
    rows: range
    """A fused layer of upstream's is several of diffusers'."""
    inputs: int
    shift: int = 0
    """How far the rows are rolled from the LoRA's order to the weight's."""


class Update(NamedTuple):
    target: Target
    up: Tensor
    down: Tensor
    scale: float


def merged(weight: Tensor, updates: Sequence[Update]) -> Tensor:
    """In float32, on the weight's device."""
    total = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for target, up, down, scale in updates:
        up = up.to(total.device).float().roll(target.shift, 0)
        down = down.to(total.device).float()
        rows = total.flatten(1)[target.rows.start : target.rows.stop]
        rows.addmm_(up, down, alpha=scale)
    return total


def targets(arch: Architecture, encoders: Mapping[str, Shapes]) -> dict[str, Target]:
    """Every name by which a LoRA may call a layer of this model."""
    table = {}
    for model, shapes in {DIT: arch.shapes(), **encoders}.items():
        for name, target in _layers(model, shapes):
            layer = name.removesuffix(".weight").replace(".", "_")
            for prefix in _PREFIXES[model]:
                table[prefix + layer] = target
    return table


def _layers(model: str, shapes: Shapes) -> Iterator[tuple[str, Target]]:
    aliases = diffusers_names(shapes) if model == DIT else {}
    for name, (rows, *columns) in shapes.items():
        if not columns or not name.endswith(".weight"):
            continue
        whole = Target(model, name, range(rows), math.prod(columns))
        yield name, whole
        parts = aliases.get(name, ())
        shift = rows // 2 if name.startswith(FINAL_MODULATION) else 0
        for index, alias in enumerate(parts):
            size = rows // len(parts)
            yield alias, whole._replace(rows=range(index * size, (index + 1) * size), shift=shift)


def _recorded(path: Path) -> dict[str, Any]:
    """PEFT's settings: from the file beside the weights, or from the header that diffusers writes."""
    if path.name in PEFT_WEIGHTS and path.with_name(PEFT_CONFIG).is_file():
        return read_json(path.with_name(PEFT_CONFIG))
    if path.suffix.lower() != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))


def _scale(key: str, rank: int, alpha: Tensor | None, recorded: dict[str, Any]) -> float:
    if alpha is not None and float(alpha):
        return float(alpha) / rank
    owner = key.partition(".")[0]
    config = {name.removeprefix(f"{owner}."): value for name, value in recorded.items()}
    if "lora_alpha" in config:
        layer = key.rpartition(".lora_")[0]
        patterns = config.get("alpha_pattern") or {}
        lora_alpha = next((patterns[end] for end in patterns if _ends(layer, end)), config["lora_alpha"])
        divisor = math.sqrt(rank) if config.get("use_rslora") else rank
        return lora_alpha / divisor
    return 1 / math.sqrt(rank) if ".lora.down." in key else 1.0  # What upstream's app does with its single files.


def _ends(layer: str, pattern: str) -> bool:
    """PEFT's patterns match the end of a layer's name, or with ^ all of it."""
    name = layer.removeprefix("base_model.model.")
    return re.fullmatch(rf"(.*\.)?({pattern})", name) is not None


def read_lora(path: Path, table: Mapping[str, Target]) -> list[Update]:
    """At strength 1. Every tensor in the file must find its place."""
    state = read_file(path)
    other = [key for key in state if _OTHER_ARITHMETIC.search(key)]
    if other:
        raise InputError(
            f"{path} is a LyCORIS or DoRA file ({min(other)}), which hydit does not read; use a plain LoRA"
        )
    layers: dict[Target, dict[str, str]] = defaultdict(dict)
    strays = []
    for key in state:
        match = _KEY.fullmatch(key.replace(".", "_"))
        if not (match and match["layer"] in table):
            strays.append(key)
            continue
        keys = layers[table[match["layer"]]]
        side = _SIDES[match["side"]]
        if side in keys:
            raise InputError(f"{path} has both {keys[side]} and {key} for one layer; export the LoRA again")
        keys[side] = key
    if not layers:
        kind = "a LoRA for another model" if any("lora" in key.lower() for key in strays) else "not a LoRA"
        raise InputError(f"{path} is {kind}: nothing in HunyuanDiT matches {name_a_few(strays) or 'it'}")
    if strays:
        raise InputError(
            f"{path} has keys that match nothing in this model: {name_a_few(strays)}. Is it for another one?"
        )
    try:
        recorded = _recorded(path)
        return [_update(path, state, keys, target, recorded) for target, keys in layers.items()]
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError, re.error) as error:
        raise InputError(f"{path} or its settings are damaged ({error}); export the LoRA again") from error


def _update(
    path: Path, state: dict[str, Any], keys: dict[str, str], target: Target, recorded: dict[str, Any]
) -> Update:
    lacking = {"down", "up"} - keys.keys()
    if lacking:
        raise InputError(f"{path} has {min(keys.values())} without its {min(lacking)} matrix; export the LoRA again")
    up = state[keys["up"]].flatten(1)
    down = state[keys["down"]].flatten(1)
    rank = len(down)
    if not rank or up.shape != (len(target.rows), rank) or down.shape[1] != target.inputs:
        raise InputError(
            f"{path} is a LoRA for another model: {keys['down']} updates a matrix of {len(up)}x{down.shape[1]}, "
            f"and this model's is {len(target.rows)}x{target.inputs}"
        )
    alpha = state[keys["alpha"]] if "alpha" in keys else None
    return Update(target, up, down, _scale(keys["down"], rank, alpha, recorded))
