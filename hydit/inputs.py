"""A released home of these names. They are defined in `hydit.request`."""

from hydit.request.kinds import parse_weights
from hydit.request.lora import MAX_LORAS, MAX_STRENGTH, Lora
from hydit.request.table import CONTROL_TYPES, EDGES, FITS, Control, Reference, Source

__all__ = [
    "CONTROL_TYPES",
    "EDGES",
    "FITS",
    "MAX_LORAS",
    "MAX_STRENGTH",
    "Control",
    "Lora",
    "Reference",
    "Source",
    "parse_weights",
]
