"""A line of AUTOMATIC1111's "Prompts from file or textbox": --prompt "a cat" --steps 20"""

import re
import shlex

from hydit.errors import InputError, require_choice

_COLUMNS = {
    "prompt": "prompt",
    "negative_prompt": "negative",
    "seed": "seed",
    "steps": "infer_steps",
    "cfg_scale": "cfg_scale",
    "width": "width",
    "height": "height",
    "batch_size": "batch_size",
    "sampler_name": "sampler",
}


def is_options(line: str) -> bool:
    return re.match(r"\s*--[A-Za-z]", line) is not None


def option_cells(line: str) -> dict[str, str]:
    """As a row of a table would have them."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise InputError(f"these AUTOMATIC1111 options cannot be read ({error}); put text in double quotes") from error
    values: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if word.startswith("--"):
            name = word.removeprefix("--")
            values[name] = []
        else:
            values[name].append(word)

    others = [f"--{name[:40]}" for name in values if name not in _COLUMNS]
    if others:
        taken = ", ".join(f"--{name}" for name in _COLUMNS)
        raise InputError(f"hydit has no {', '.join(others)}; of AUTOMATIC1111's options it takes {taken}")
    for name, value in values.items():
        if not value:
            raise InputError(f"--{name} has no value; give one, or remove it")
    cells = {_COLUMNS[name]: " ".join(value) for name, value in values.items()}
    if "sampler" in cells:
        cells["sampler"] = _sampler(cells["sampler"].lower())
    return cells


def _sampler(their_name: str) -> str:
    from hydit.pictures.parameters import SAMPLER_NAMES

    samplers = {theirs.lower(): ours for ours, theirs in SAMPLER_NAMES.items()}
    require_choice("--sampler_name", their_name, samplers)
    return samplers[their_name]
