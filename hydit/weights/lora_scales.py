"""How strongly a LoRA's file applies each layer, from its alpha or from PEFT's settings."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from hydit.host.records import read_json
from hydit.weights.lora_algorithms import Scale


@dataclass(frozen=True)
class PeftSettings:
    recorded: Mapping[str, Any]
    """Empty for a file that PEFT did not write."""

    @classmethod
    def read(cls, files: Sequence[Path]) -> "PeftSettings":
        """From the file beside the weights, or from the header that diffusers writes."""
        weights, *config = files
        if config:
            return cls(read_json(config[0]))
        if weights.suffix.lower() != ".safetensors":
            return cls({})
        with safe_open(weights, "pt") as file:
            metadata = file.metadata() or {}
        return cls(json.loads(metadata.get("lora_adapter_metadata", "{}")))

    def scale_of(self, key: str, alpha: Tensor | None) -> Scale:
        """For the layer that `key` belongs to. `alpha` is the layer's own, if it has one."""
        if alpha is not None and float(alpha):
            own = float(alpha)
            return lambda rank: own / rank if rank else 1.0
        owner = key.partition(".")[0]
        config = {name.removeprefix(f"{owner}."): value for name, value in self.recorded.items()}
        layer = re.sub(r"\.(lora|hada|lokr)_.*", "", key).removeprefix("base_model.model.")
        if "lora_alpha" in config:
            lora_alpha = _for_layer(layer, config.get("alpha_pattern"), config["lora_alpha"])
            is_stabilized = config.get("use_rslora")
            return lambda rank: lora_alpha / (math.sqrt(rank) if is_stabilized else rank)
        if "alpha" in config and "r" in config:  # LoHa and LoKr.
            layer_alpha = _for_layer(layer, config.get("alpha_pattern"), config["alpha"])
            fixed = layer_alpha / _for_layer(layer, config.get("rank_pattern"), config["r"])
            return lambda rank: fixed
        if ".lora.down." in key:  # What upstream's app does with its single files.
            return lambda rank: 1 / math.sqrt(rank)
        return lambda rank: 1.0


def _for_layer(layer: str, patterns: Mapping[str, float] | None, usual: float) -> float:
    """PEFT's patterns match the end of a layer's name, or with ^ all of it."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return float(value)
    return float(usual)
