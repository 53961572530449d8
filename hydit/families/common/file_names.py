"""What a file's name or its header says that it is."""

import re
from pathlib import Path

from hydit.catalog.family import Family
from hydit.catalog.layout import read_header

_NAMING_KEYS = ("modelspec.architecture", "modelspec.title", "general.name")
"""Where the header of a safetensors or GGUF file names its model."""
_PRECISION = re.compile(
    r"[-_. ]((bf|fp|f|int|nvfp|mxfp)[0-9]+(mixed)?|e[45]m[23](fn)?|w[468]a[48]|i?q[2-8](_[01ksml])*"
    r"|scaled|mixed|convrot)(?=[-_. ]|$)"
)


def letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def without_precision(path: Path) -> str:
    return letters(_PRECISION.sub("", path.stem.lower()))


def stated_release(family: Family, dit: Path) -> str | None:
    """Trainers and converters write a family's bare name for any release, so that says nothing."""
    metadata = read_header(dit).metadata
    stated = {without_precision(dit), *(letters(metadata.get(key, "")) for key in _NAMING_KEYS)}
    telling = (name for name in family.models if not letters(family.name).startswith(letters(name)))
    return next((name for name in telling if letters(name) in stated), None)


def told_release(family: Family, dit: Path) -> str | None:
    """ComfyUI's file of a base model has its family's bare name, and then a precision."""
    is_comfyuis = letters(dit.stem) != without_precision(dit)
    named = (name for name in family.models if is_comfyuis and letters(name) == without_precision(dit))
    return stated_release(family, dit) or next(named, None)
