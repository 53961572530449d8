"""Which layer each key of a LoRA belongs to, and which part of its algorithm it is, in every trainer's spelling."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from hydit.errors import InputError
from hydit.messages import Message
from hydit.weights.checkpoint import name_a_few
from hydit.weights.lora_algorithms import ALGORITHMS
from hydit.weights.naming import DIT, LayerTable, Target

BY_ROW = ("lora_magnitude_vector", "magnitude")
"""PEFT's and ai-toolkit's names for DoRA's norms. Theirs are those of rows, in whatever shape."""
_PARTS = {name: name for names in ALGORITHMS.values() for name in names if name not in ("down", "up")}
_PARTS |= {
    **dict.fromkeys(("lora_down", "lora_A", "lora_linear_layer_down"), "down"),
    **dict.fromkeys(("lora_up", "lora_B", "lora_linear_layer_up"), "up"),
    **dict.fromkeys(("alpha", "weight_alpha"), "alpha"),
    **dict.fromkeys(("dora_scale", *BY_ROW), "dora_scale"),
    **dict.fromkeys(("b_norm", "diff_b"), "diff_b"),
    "w_norm": "diff",
}
# Keys are compared with every dot made an underscore, since some formats do that and one does the reverse.
_KEY = re.compile(
    rf"(?:base_model_model_)?(?P<layer>.+?)_(?P<part>{'|'.join(_PARTS)})(?:_default(?:_[0-9]+)?)?(?:_weight)?"
)
_OTHER_ALGORITHMS = {
    ".boft_R": "PEFT's BOFT",
    ".oft_R.": "OFT v2",
    ".vera_lambda": "VeRA",
    ".lora_E": "AdaLoRA",
    ".ia3_l": "PEFT's IA3",
    ".hra_u": "HRA",
    ".fourierft_spectrum": "FourierFT",
    ".lora_B.bias": "PEFT's lora_bias",
    ".reshape_weight": "Control LoRA",
    "bundle_emb.": "textual inversion",
}
"""By a part of a key that only their files have."""


def _require_known_algorithm(path: Path, keys: Collection[str]) -> None:
    listing = " ".join(keys)
    if ".lambda_layer" in listing:
        raise InputError(
            "{path} is a T-LoRA, whose file lacks the values that it began from; use another algorithm", path=path
        )
    for part, algorithm in _OTHER_ALGORITHMS.items():
        if part in listing:
            raise InputError(
                "{path} uses {algorithm}, which hydit lacks; merge it into the model with its trainer",
                path=path,
                algorithm=algorithm,
            )


def _without_other_prefix(matches: Mapping[str, re.Match[str]], table: LayerTable) -> dict[str, str]:
    """Return each key's layer. Where no key is the DiT's, any prefix goes that all the unknown ones have."""
    layers = {key: match["layer"] for key, match in matches.items()}
    targets = table.targets_for(layers.values())
    unknown = [key for key, layer in layers.items() if layer not in targets]
    if not unknown or any(targets[layer].model == DIT for layer in layers.values() if layer in targets):
        return layers
    example = matches[unknown[0]]
    spelling = unknown[0][slice(*example.span("layer"))]
    for separator in re.finditer(r"\." if "." in spelling else "_", spelling):
        prefix = example["layer"][: separator.end()]
        bare = {key: layers[key].removeprefix(prefix) for key in unknown if layers[key].startswith(prefix)}
        if len(bare) == len(unknown) and all(
            layer in targets and targets[layer].model == DIT for layer in bare.values()
        ):
            return layers | bare
    return layers


def keys_by_layer(path: Path, keys: Collection[str], table: LayerTable) -> dict[Target, dict[str, str]]:
    """Return, for each layer, the key of each of its parts. Every key must find its place."""
    _require_known_algorithm(path, keys)
    has_gains = any(key.endswith(".on_input") for key in keys)  # Otherwise a bare `weight` is a model's own.
    matches = {key: _KEY.fullmatch(key.replace(".", "_")) for key in keys}
    parsed = {key: match for key, match in matches.items() if match and (has_gains or match["part"] != "weight")}
    names = _without_other_prefix(parsed, table)
    targets = table.targets_for(names.values())
    strays = [key for key in keys if names.get(key) not in targets]
    if len(strays) == len(keys):
        raise InputError(
            "{path} is {kind}: nothing in {table} matches {strays}",
            path=path,
            kind=Message("a LoRA for another model") if parsed else Message("not a LoRA"),
            table=table.title,
            strays=name_a_few(strays) or "it",
        )
    if strays:
        raise InputError(
            "{path} has keys that match nothing in this model: {strays}. Is it for another one?",
            path=path,
            strays=name_a_few(strays),
        )
    layers: dict[Target, dict[str, str]] = defaultdict(dict)
    for key, match in parsed.items():
        parts = layers[targets[names[key]]]
        part = _PARTS[match["part"]]
        if part in parts:
            raise InputError(
                "{path} has both {parts} and {key} for one layer; export the LoRA again",
                path=path,
                parts=parts[part],
                key=key,
            )
        parts[part] = key
    return layers
