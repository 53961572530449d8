"""What a user asks for: a request, and the settings of a pipeline. Nothing here imports PyTorch."""

from hydit.request.defaults import Defaults
from hydit.request.job import Job
from hydit.request.kinds import MAX_PROMPT
from hydit.request.lora import Lora
from hydit.request.request import Request, settled_seed
from hydit.request.sizes import MAX_IMAGES, MAX_SIDE, MIN_SIDE, PIXELS_PER_TOKEN, Size, require_size, token_count
from hydit.request.table import MAX_CACHE_INTERVAL, MAX_SEED, MAX_STEPS, SAMPLERS, USUAL_STRENGTH, Control, Reference

__all__ = [
    "MAX_CACHE_INTERVAL",
    "MAX_IMAGES",
    "MAX_PROMPT",
    "MAX_SEED",
    "MAX_SIDE",
    "MAX_STEPS",
    "MIN_SIDE",
    "PIXELS_PER_TOKEN",
    "SAMPLERS",
    "USUAL_STRENGTH",
    "Control",
    "Defaults",
    "Job",
    "Lora",
    "Reference",
    "Request",
    "Size",
    "require_size",
    "settled_seed",
    "token_count",
]
