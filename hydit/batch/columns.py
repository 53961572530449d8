"""A row's cells as values of the flags that its columns are named after."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from hydit.errors import InputError

NOTE = "#"
"""Starts the name of a column that is only copied to the record."""


def _number(text: str) -> float:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):  # A thousand, or one?
        raise ValueError(text)
    return float(text.replace(",", "."))


def _whole(text: str) -> int:
    """Tools that saw a blank in the column write 7 as 7.0. Excel's 1.23E+09 has lost digits, so it is refused."""
    return int(re.sub(r"[.,]00?$", "", text))


def _pair(text: str) -> list[int]:
    numbers = [int(part) for part in re.split(r"[\sxX×*,;]+", text)]
    if len(numbers) > 2:
        raise ValueError(text)
    return [numbers[0], numbers[-1]]


def _loras(text: str) -> list[str]:
    return [] if text.lower() == "none" else [part.strip() for part in text.split("|")]


def _negative(text: str) -> str:
    """A blank cell leaves the choice to the command, so no negative prompt needs a word."""
    return "" if text.lower() == "none" else text


PATHS = ("image", "mask", "condition_image_path", "controlnet", "ref_image_path", "ip_adapter")
_PARSERS: dict[str, Callable[[str], Any]] = {
    "prompt": str,
    "negative": _negative,
    "lora": _loras,
    **dict.fromkeys(("height", "width", "infer_steps", "seed", "batch_size", "cache_interval"), _whole),
    **dict.fromkeys(("cfg_scale", "strength", "i_scale"), _number),
    **dict.fromkeys(("image_size", "size_cond", "guidance_interval"), _pair),
    **dict.fromkeys(("sampler", "fit", "control_type", "control_edges"), str.lower),
    **dict.fromkeys(("control_weight", *PATHS), str),
}
_FORMS: dict[object, str] = {_whole: "a whole number", _number: "a number", _pair: "two whole numbers, as in 768x1280"}
_SYNONYMS = {
    "negative_prompt": "negative",
    "size": "image_size",
    "steps": "infer_steps",
    "guidance": "cfg_scale",
    "images": "batch_size",
    "loras": "lora",
}


def column_name(heading: str) -> str:
    """Empty for a blank heading."""
    if not (heading := heading.strip()) or heading.startswith(NOTE):
        return heading
    name = re.sub(r"[\s_-]+", "_", heading.lower()).strip("_")
    if (name := _SYNONYMS.get(name, name)) not in _PARSERS:
        near = get_close_matches(name, [*_PARSERS, *_SYNONYMS], 1)
        remedy = f"write {near[0]}" if near else f"choose from {', '.join(_PARSERS)}"
        raise InputError(f"{heading[:40]!r} is no option; start it with {NOTE} to keep it as a note, or {remedy}")
    return name


def _parse(name: str, value: object) -> Any:
    parser = _PARSERS[name]
    if isinstance(value, list) and parser is _loras:
        return value
    if isinstance(value, list) and (parser is _pair or name == "control_weight"):
        value = " ".join(map(str, value))
    if isinstance(value, bool | list | dict):
        raise InputError(f"{name} is {str(value)[:40]}; give {_FORMS.get(parser, 'text')}")
    try:
        # A Chinese keyboard types full-width digits and commas.
        return parser((unicodedata.normalize("NFKC", str(value)) if parser in _FORMS else str(value)).strip())
    except ValueError as error:
        raise InputError(f"{name} is {str(value)[:40]!r}; give {_FORMS[parser]}") from error


def row_flags(cells: Mapping[str, Any]) -> dict[str, Any]:
    given = ((name, value) for name, value in cells.items() if value is not None and not name.startswith(NOTE))
    flags = {name: _parse(name, value) for name, value in given if value != "" or name == "negative"}
    if not flags.get("prompt"):
        raise InputError("the prompt is empty; write one, or remove the row")
    if sides := [flags.pop(side) for side in ("height", "width") if side in flags]:
        if len(sides) == 1 or "image_size" in flags:
            raise InputError("the size is given in part or twice; give both height and width, or image_size alone")
        flags["image_size"] = sides
    return flags
