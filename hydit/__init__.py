"""Fast, checked inference for HunyuanDiT. Names load on first use, so that importing the package is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hydit.errors import HyditError, InputError
from hydit.inputs import Control, Lora, Reference
from hydit.request import Request
from hydit.rewriting import enhance

if TYPE_CHECKING:
    from hydit.dropin import accelerate, load_transformer
    from hydit.pipeline import Pipeline

__version__ = "0.1.0"
__all__ = [
    "Control",
    "HyditError",
    "InputError",
    "Lora",
    "Pipeline",
    "Reference",
    "Request",
    "accelerate",
    "enhance",
    "load_transformer",
]

_MODULES = {"Pipeline": "hydit.pipeline", "accelerate": "hydit.dropin", "load_transformer": "hydit.dropin"}


def __getattr__(name: str) -> Any:
    if name == "pictures":
        return import_module("hydit.pictures")
    if name not in _MODULES:
        raise AttributeError(f"module 'hydit' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
