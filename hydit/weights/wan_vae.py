"""ComfyUI saves both of Qwen-Image's VAEs under the names of Wan's code. This gives them diffusers'."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

Value = TypeVar("Value")

_RULES = {
    r"^conv1\.": "quant_conv.",
    r"^conv2\.": "post_quant_conv.",
    r"coder\.conv1\.": "coder.conv_in.",
    r"\.head\.0\.": ".norm_out.",
    r"\.head\.2\.": ".conv_out.",
    r"\.middle\.0\.": ".mid_block.resnets.0.",
    r"\.middle\.1\.": ".mid_block.attentions.0.",
    r"\.middle\.2\.": ".mid_block.resnets.1.",
    r"\.(up|down)samples\.([0-9]+)\.\1samples\.[0-9]+\.(?=resample|time_conv)": r".\1_blocks.\2.\1sampler.",
    r"\.(up|down)samples\.([0-9]+)\.\1samples\.": r".\1_blocks.\2.resnets.",
    r"\.downsamples\.": ".down_blocks.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
}
_FLAT = re.compile(r"\.upsamples\.([0-9]+)\.(?=(resample|time_conv)?)")
"""The first VAE numbers all of its decoder's resnets and upsamplers in one list."""


def has_wan_names(vae: Collection[str]) -> bool:
    return "decoder.middle.0.residual.0.gamma" in vae


def from_wan_names(state: Mapping[str, Value]) -> dict[str, Value]:
    def renamed(name: str) -> str:
        for theirs, ours in _RULES.items():
            name = re.sub(theirs, ours, name)
        return name

    state = {renamed(name): value for name, value in state.items()}
    upsamplers = [int(match[1]) for match in map(_FLAT.search, state) if match and match[2]]
    period = min(upsamplers, default=0) + 1

    def nested(match: re.Match[str]) -> str:
        block, index = divmod(int(match[1]), period)
        return f".up_blocks.{block}.{'upsamplers.0' if match[2] else f'resnets.{index}'}."

    return {_FLAT.sub(nested, name): value for name, value in state.items()}
