"""What is fixed when a model is loaded: where and how it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydit.errors import InputError, require_choice, require_range
from hydit.host.files import default_engine_dir
from hydit.messages import Message
from hydit.request.presets import BUILT_IN_PRESETS, read_preset

MODES = ("auto", "torch", "fa", "trt")
FLOAT_PRECISIONS = ("fp16", "bf16", "fp32")
EIGHT_BIT_PRECISIONS = ("fp8", "int8")
PRECISIONS = FLOAT_PRECISIONS + EIGHT_BIT_PRECISIONS
ATTENTIONS = ("auto", "engine", "split", "hopper", "fused")
DECODERS = ("auto", "engine", "torch")
PROFILES = ("auto", "fixed", "dynamic")
NOISE_SCHEDULES = ("scaled_linear", "linear", "squaredcos_cap_v2")
PREDICTIONS = ("v_prediction", "epsilon", "sample")
SPACINGS = ("leading", "trailing", "linspace")
SETTING_FLAGS = {
    "mode": "infer-mode",
    "attention": "trt-attention",
    "vae": "trt-vae",
    "profiles": "trt-profiles",
    "engine_dir": "engine-dir",
    **{name: name for name in ("precision", "preset", "scales", "device")},
}
"""For each field of `Settings` that takes a value on the command line, its flag without the dashes."""
SCHEDULE_OPTIONS = {
    "beta_start": "beta_start",
    "beta_end": "beta_end",
    "beta_schedule": "noise_schedule",
    "prediction_type": "predict_type",
    "rescale_betas_zero_snr": "zero_snr",
    "timestep_spacing": "timestep_spacing",
    "shift": "shift",
}
"""For the fields of a schedule that have a flag, its name in argparse's namespace. Upstream's training has most too."""


@dataclass(frozen=True)
class Schedule:
    """The noise schedule of a diffusion model. Its fields have the names of diffusers' `scheduler_config.json`."""

    beta_end: float
    beta_start: float = 0.00085
    beta_schedule: str = "scaled_linear"
    prediction_type: str = "v_prediction"
    rescale_betas_zero_snr: bool = False
    timestep_spacing: str | None = None
    """None, here and below, leaves each sampler as upstream sets it up."""
    steps_offset: int = 1
    set_alpha_to_one: bool = True
    final_sigmas_type: str | None = None

    def __post_init__(self) -> None:
        require_range("--beta-start", self.beta_start, 1e-6, 0.1)
        require_range("--beta-end", self.beta_end, 1e-6, 0.1)
        if self.beta_start > self.beta_end:
            raise InputError(
                "--beta-start is {beta_start}; it must not exceed --beta-end, {beta_end}",
                beta_start=self.beta_start,
                beta_end=self.beta_end,
            )
        require_choice("--noise-schedule", self.beta_schedule, NOISE_SCHEDULES)
        require_choice("--predict-type", self.prediction_type, PREDICTIONS)
        require_choice("--timestep-spacing", self.timestep_spacing or SPACINGS[0], SPACINGS)
        require_choice(Message("final_sigmas_type"), self.final_sigmas_type or "zero", ("zero", "sigma_min"))
        require_range(Message("steps_offset"), self.steps_offset, 0, 1)
        if self.rescale_betas_zero_snr and self.prediction_type == "epsilon":
            raise InputError("rescale_betas_zero_snr cannot go with epsilon prediction; give --no-zero-snr")


@dataclass(frozen=True)
class FlowSchedule:
    """The noise schedule of a flow-matching model, under the names of `FlowMatchEulerDiscreteScheduler`."""

    shift: float
    use_dynamic_shifting: bool = False
    """Whether the shift follows the picture's token count, along the line that the next four fields give."""
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: int = 256
    max_image_seq_len: int = 4096
    shift_terminal: float | None = None
    time_shift_type: str = "exponential"

    def __post_init__(self) -> None:
        require_range("--shift", self.shift, 0.1, 100.0)
        require_range(Message("base_shift"), self.base_shift, -10.0, 10.0)
        require_range(Message("max_shift"), self.max_shift, -10.0, 10.0)
        require_range(Message("base_image_seq_len"), self.base_image_seq_len, 1, 2**20)
        require_range(Message("max_image_seq_len"), self.max_image_seq_len, self.base_image_seq_len + 1, 2**21)
        require_range(Message("shift_terminal"), self.shift_terminal or 0.0, 0.0, 0.5)
        require_choice(Message("time_shift_type"), self.time_shift_type, ("exponential", "linear"))


def recorded_schedule(values: Mapping[str, Any]) -> Schedule | FlowSchedule:
    """Return the schedule that a picture records by these fields."""
    return FlowSchedule(**values) if "shift" in values else Schedule(**values)


@dataclass(frozen=True, kw_only=True)
class Settings:
    mode: str = "auto"
    device: str | None = None
    """None is the GPU if there is one."""
    precision: str | None = None
    """None is the preset's choice, or else the family's 16 bits on a GPU and fp32 on the CPU."""
    preset: str = "exact"
    scales: str | Path | None = None
    """A file from `hydit calibrate`. None is the one in `engine_dir`, made when it is missing."""
    engine_dir: str | Path = field(default_factory=default_engine_dir)
    attention: str = "auto"
    """In trt mode: self-attention inside the block's engine, split out between two engines, or the faster."""
    vae: str = "auto"
    """In trt mode: decode in an engine, in PyTorch, or the faster."""
    profiles: str = "auto"
    """In trt mode: build a new size its own fixed profile where builds are quick, always, or never."""
    low_vram: bool | None = None
    """Stream the text encoders, and run the VAE in tiles. None turns it on for a small card."""

    def __post_init__(self) -> None:
        require_choice(Message("the mode"), self.mode, MODES)
        require_choice(Message("attention"), self.attention, ATTENTIONS)
        require_choice(Message("vae"), self.vae, DECODERS)
        require_choice(Message("profiles"), self.profiles, PROFILES)
        tuned = None if self.preset in BUILT_IN_PRESETS else read_preset(self.preset).precision
        for precision in (tuned, self.precision):
            if precision is not None:
                require_choice(Message("precision"), precision, PRECISIONS)
