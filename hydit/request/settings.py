"""What is fixed when a model is loaded: where and how it runs."""

from dataclasses import dataclass, field
from pathlib import Path

from hydit.errors import require_choice
from hydit.host.home import default_engine_dir
from hydit.request.presets import find_preset

MODES = ("auto", "torch", "fa", "trt")
FLOAT_PRECISIONS = ("fp16", "bf16", "fp32")
EIGHT_BIT_PRECISIONS = ("fp8", "int8")
PRECISIONS = FLOAT_PRECISIONS + EIGHT_BIT_PRECISIONS
ATTENTIONS = ("auto", "engine", "split", "hopper")
DECODERS = ("auto", "engine", "torch")
PROFILES = ("auto", "fixed", "dynamic")
NOISE_SCHEDULES = ("scaled_linear", "linear", "squaredcos_cap_v2")
PREDICTIONS = ("v_prediction", "epsilon", "sample")


@dataclass(frozen=True, kw_only=True)
class Settings:
    mode: str = "auto"
    device: str | None = None
    """None is the GPU if there is one."""
    precision: str | None = None
    """None is the preset's choice, or else fp16 on a GPU and fp32 on the CPU."""
    preset: str = "exact"
    scales: str | Path | None = None
    """A file from `hydit calibrate`. None is the one in `engine_dir`, made when it is missing."""
    engine_dir: str | Path = field(default_factory=default_engine_dir)
    attention: str = "auto"
    """In trt mode: self-attention inside the block's engine, split out between two engines, or the faster."""
    vae: str = "auto"
    """In trt mode: decode in an engine, in PyTorch, or the faster."""
    profiles: str = "auto"
    """In trt mode: build a new size its own fixed profile where that pays, always, or never."""
    low_vram: bool | None = None
    """Stream the text encoders, and run the VAE in tiles. None turns it on for a small card."""

    def __post_init__(self) -> None:
        require_choice("the mode", self.mode, MODES)
        require_choice("attention", self.attention, ATTENTIONS)
        require_choice("vae", self.vae, DECODERS)
        require_choice("profiles", self.profiles, PROFILES)
        for precision in (find_preset(self.preset).precision, self.precision):
            if precision is not None:
                require_choice("precision", precision, PRECISIONS)
