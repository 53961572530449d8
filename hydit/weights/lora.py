"""LoRA files, in each of the forms that trainers write, as updates of named weights."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hydit.catalog.layout import PEFT_WEIGHTS, Header
from hydit.errors import InputError, first_line
from hydit.host.devices import upload
from hydit.stages.layers import Weights
from hydit.weights.checkpoint import read_file
from hydit.weights.lora_algorithms import Parts, Scale, TrainerSettings, weight_change
from hydit.weights.lora_keys import BY_ROW, keys_by_layer
from hydit.weights.naming import DIT, LayerTable, Target, bias_of

PEFT_CONFIG = "adapter_config.json"

_WRAPPER = re.compile(r"_orig_mod[._]|(?:^|(?<=\.))module\.")  # Left by torch.compile and by distributed training.
_ON_THE_HOST = ("alpha", "on_input")


class Update(NamedTuple):
    target: Target
    parts: Parts
    scale: Scale
    strength: float = 1.0

    @property
    def is_plain(self) -> bool:
        return self.parts.keys() - {"alpha"} == {"down", "up"}

    def change(self, weight: Tensor) -> Tensor:
        """Return the change at strength 1, for the LoRA's layer in float32."""
        parts = {}
        for name, tensor in self.parts.items():
            parts[name] = tensor if name in _ON_THE_HOST else tensor.to(weight.device).float()
        shift = self.target.shift
        return weight_change(parts, weight.roll(-shift, 0), self.scale).roll(shift, 0)


def merged(weight: Tensor, updates: Sequence[Update], read: Callable[[str], Tensor] | None = None) -> Tensor:
    """Return the updated weight in float32, on its device. `read` gives any others that a LoRA has in one with it.

    Each update is worked out on `weight` itself, so their order is free.
    """
    total = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for update in updates:
        target = update.target
        rows = slice(target.rows.start, target.rows.stop)
        if update.is_plain:  # The usual kind needs no second matrix.
            up = upload(update.parts["up"][target.share], total.device).flatten(1).float().roll(target.shift, 0)
            down = upload(update.parts["down"], total.device).flatten(1).float()
            total.flatten(1)[rows].addmm_(up, down, alpha=update.scale(len(down)) * update.strength)
        else:
            layer = torch.cat(list(map(read, target.fused))) if read and target.fused else weight[rows]
            total[rows] += update.strength * update.change(layer.float())[target.share]
    return total


Updates = Mapping[str, Sequence[Update]]
"""The updates of each weight of one model."""


class MergedLoras:
    """Merges LoRAs into text encoders in place. It keeps a copy, on the host, of each weight that they change."""

    def __init__(self) -> None:
        self.originals: dict[tuple[str, str], Tensor] = {}

    @torch.no_grad()
    def merge(self, models: Mapping[str, Weights], updates: Mapping[str, Updates]) -> bool:
        """Give each model its own weights with these updates. Returns whether any weight may differ from before."""
        wanted = {(model, name) for model in models for name in updates.get(model, ())}
        for model, name in wanted - self.originals.keys():
            self.originals[model, name] = models[model][name].to("cpu", copy=True)
        is_changed = bool(self.originals)
        for (model, name), original in self.originals.items():
            weight = models[model][name]
            weight.copy_(merged(original.to(weight.device), updates.get(model, {}).get(name, ())))
        self.originals = {key: self.originals[key] for key in wanted}
        return is_changed


def by_weight(loras: Iterable[tuple[Sequence[Update], float]]) -> dict[str, dict[str, list[Update]]]:
    """Return the updates of each weight of each model, from each LoRA's updates and strength."""
    grouped: dict[str, dict[str, list[Update]]] = defaultdict(lambda: defaultdict(list))
    for updates, strength in loras:
        for update in updates:
            grouped[update.target.model][update.target.weight].append(update._replace(strength=strength))
    return grouped


def lora_files(path: Path) -> list[Path]:
    """Return the weights, and PEFT's settings if they lie beside them."""
    config = path.with_name(PEFT_CONFIG)
    return [path, config] if path.name in PEFT_WEIGHTS and config.is_file() else [path]


def recorded_path(path: Path) -> Path:
    """A PEFT LoRA goes by its folder, whose name is the one that a picture records."""
    return path.parent if path.name in PEFT_WEIGHTS else path


def _in_memory(mapped: Weights) -> Weights:
    """A trainer may save a LoRA again while it is in use, and Windows would refuse that for a file that is mapped."""
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in mapped.items()}


def _tidied(stored: Weights, table: LayerTable) -> dict[str, Tensor]:
    return dict(table.tidy({_WRAPPER.sub("", key): tensor for key, tensor in stored.items()}))


def could_fit(header: Header, table: LayerTable) -> bool:
    """Return False if a file's header is enough to tell that it is no LoRA of this model."""
    shapes = _tidied(header.shapes, table)  # type: ignore[arg-type]
    try:
        layers = keys_by_layer(Path(), shapes, table)
    except InputError:
        return not shapes
    low_rank = {target: shapes[keys["down"]] for target, keys in layers.items() if "down" in keys}
    return all(tuple(shape)[1:2] == target.columns[:1] for target, shape in low_rank.items())


def read_lora(path: Path, table: LayerTable, tensors: Weights | None = None) -> list[Update]:
    """Return a LoRA's updates at strength 1.

    Every tensor in the file must find its place. Given its `tensors`, `path` only names it.
    """
    stored = _in_memory(read_file(path)) if tensors is None else tensors
    state = _tidied(stored, table)
    try:
        settings = TrainerSettings.read(lora_files(path)) if tensors is None else TrainerSettings({}, {})
        layers = keys_by_layer(path, state, table)
        state |= _loha_as_trained(state)
        updates = []
        for target, keys in layers.items():
            updates += _updates(path, state, keys, target, settings)
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError, ZeroDivisionError, re.error) as error:
        raise InputError(
            "hydit cannot follow {path} or its settings ({error}); give another LoRA", path=path, error=error
        ) from error
    return updates


def _loha_as_trained(state: Weights) -> dict[str, Tensor]:
    """LyCORIS 3.0.0.dev12, which Tencent's trainer pins, uses hada_w1_a in the place of hada_w2_a too.

    The latter then stays at its initial zeros in every layer, and read as written the file would do nothing.
    """
    keys = [key for key in state if key.endswith(".hada_w2_a") and key.replace("w2_a", "t2") not in state]
    if any(state[key].any() for key in keys):
        return {}
    return {key: state.get(key.replace("w2_a", "w1_a"), state[key]) for key in keys}


def _updates(
    path: Path, state: Weights, keys: dict[str, str], target: Target, settings: TrainerSettings
) -> list[Update]:
    """Return an update for the layer's weight, and one for its bias."""
    parts = {part: state[key] for part, key in keys.items()}
    if any(name in keys.get("dora_scale", "") for name in BY_ROW):
        parts["dora_scale"] = parts["dora_scale"].flatten()
    key = keys.get("down", min(keys.values()))
    scale = settings.scale_of(key, parts.get("alpha"), is_dit=target.model == DIT)
    updates = []
    if "diff_b" in parts and target.has_bias:
        bias = target._replace(weight=bias_of(target.weight), columns=())
        updates.append(Update(bias, {"diff": parts.pop("diff_b")}, scale))
    if parts:
        updates.append(Update(target, parts, scale))
    for update in updates:
        _require_fit(path, key, update)
    if target.fused:
        return [update._replace(target=target._replace(weight=name)) for update in updates for name in target.fused]
    return updates


def _require_fit(path: Path, key: str, update: Update) -> None:
    rows, *columns = update.target.shape
    ours = f"{rows}x{math.prod(columns)}"
    if update.is_plain:
        up = update.parts["up"].flatten(1)
        down = update.parts["down"].flatten(1)
        theirs = f"{len(up)}x{down.shape[1]}"
        if theirs != ours or not columns or not 0 < len(down) == up.shape[1]:
            raise InputError(
                "{path} is a LoRA for another model: {key} updates a matrix of {theirs}, and this model's is {ours}",
                path=path,
                key=key,
                theirs=theirs,
                ours=ours,
            )
        return
    try:
        update.change(torch.empty(update.target.shape, device="meta"))
    except KeyError as error:
        raise InputError(
            "{path} has {key} without its {args} matrix; export the LoRA again", path=path, key=key, args=error.args[0]
        ) from error
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            "{path} does not fit this model: {key} is for no weight of {ours} ({cause}). Is it for another one?",
            path=path,
            key=key,
            ours=ours,
            cause=first_line(error),
        ) from error
