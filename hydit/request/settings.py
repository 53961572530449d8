"""What is fixed when a model is loaded: where and how it runs, and its preset.

A preset is a named trade of fidelity for speed, built in or saved by `hydit tune`. docs/measurements.md has the errors.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hydit.errors import InputError, require_at_most, require_choice, require_range
from hydit.host.files import default_engine_dir, home, user_path
from hydit.host.records import read_record, write_record
from hydit.messages import Message

FORMAT = 1
ALL_TIMESTEPS = (0, 1000)
NOISY_SAMPLERS = ("ddpm", "euler_a")
"""They add noise at every step, so their course is hard to forecast."""
_NAME = re.compile(r"[\w-]{1,40}")


class ShortCuts(NamedTuple):
    """The request's fields that a preset fills in."""

    cache_interval: int
    guidance_interval: tuple[int, int]
    evaluations: int | None


@dataclass(frozen=True)
class Skipping:
    share: float
    """Of the steps, the share at which the DiT runs."""
    least: int
    """A floor on evaluations, since few steps leave little to skip."""
    guidance_interval: tuple[int, int] = ALL_TIMESTEPS
    from_steps: int = 1
    """With fewer, the preset's own intervals save more than the floor would."""
    with_noisy_samplers: bool = True
    noisy_share: float | None = None
    """The share for those samplers, if they need a larger one."""

    def evaluations(self, sampler: str, steps: int) -> int | None:
        """Return how many of the steps run the DiT, or None if that is all of them."""
        share = self.noisy_share if self.noisy_share and sampler in NOISY_SAMPLERS else self.share
        evaluations = max(round(steps * share), self.least)
        return evaluations if evaluations < steps else None

    def beats_intervals(self, sampler: str, steps: int) -> bool:
        suits_sampler = self.with_noisy_samplers or sampler not in NOISY_SAMPLERS
        return suits_sampler and steps >= self.from_steps and self.evaluations(sampler, steps) is not None


@dataclass(frozen=True)
class Preset:
    """A preset keeps the step count, the sampler and the guidance scale."""

    eight_bit: bool = False
    """INT8 where the GPU has it, and no change elsewhere."""
    cache_interval: int = 1
    guidance_interval: tuple[int, int] = ALL_TIMESTEPS
    skipping: Skipping | None = None
    """Where it applies, it takes the place of the two intervals."""
    precision: str | None = None
    """One that was measured, and so is not left to the GPU."""
    dit_digest: str | None = None
    """Of the weights that it was tuned on."""
    intervals_up_to: float | None = None
    """Past this guidance scale the intervals cost too much error, and only skipping is used."""

    @property
    def is_tuned(self) -> bool:
        return self.dit_digest is not None

    def allows_intervals(self, guidance: float) -> bool:
        return self.intervals_up_to is None or guidance <= self.intervals_up_to

    def short_cuts(self, sampler: str, steps: int, guidance: float, may_skip: bool = True) -> ShortCuts:
        """Return what the preset leaves out of a run in which `steps` steps run.

        A request that states its cache interval may not skip. Every picture's record states it, so none gains skipping.
        """
        skipping = self.skipping if may_skip else None
        if skipping and (not self.allows_intervals(guidance) or skipping.beats_intervals(sampler, steps)):
            return ShortCuts(1, skipping.guidance_interval, skipping.evaluations(sampler, steps))
        if self.allows_intervals(guidance):
            return ShortCuts(self.cache_interval, self.guidance_interval, None)
        return ShortCuts(1, ALL_TIMESTEPS, None)


BUILT_IN_PRESETS = ("exact", "fast", "turbo")
"""Every family has these, with values of its own."""
EXACT = Preset()


def preset_names() -> list[str]:
    saved = {path.stem for path in (home() / "presets").glob("*.json") if _NAME.fullmatch(path.stem)}
    return [*BUILT_IN_PRESETS, *sorted(saved.difference(BUILT_IN_PRESETS))]


def saved_preset_path(name: str) -> Path:
    if name in BUILT_IN_PRESETS or not _NAME.fullmatch(name):
        taken = ", ".join(BUILT_IN_PRESETS)
        raise InputError(
            "the preset's name is {name!r}; give up to 40 letters, digits, - and _, and not {taken}",
            name=name[:80],
            taken=taken,
        )
    return home() / "presets" / f"{name}.json"


def save_preset(name: str, preset: Preset, measured: dict[str, Any]) -> Path:
    """`measured` is for people to read."""
    path = saved_preset_path(name)
    write_record(path, FORMAT, {"preset": asdict(preset), "measured": measured})
    return path


def find_preset(name: str, built_in: Mapping[str, Preset]) -> Preset:
    """Return one of a family's `built_in` presets, or else the saved one of this name."""
    return built_in[name] if name in BUILT_IN_PRESETS else read_preset(name)


def read_preset(name: str) -> Preset:
    require_choice(Message("the preset"), name, preset_names())
    path = saved_preset_path(name)
    record = read_record(path, FORMAT)
    try:
        return _checked_preset(**record["preset"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("{path} is not a preset ({error}); run `hydit tune` again", path=path, error=error) from error


def _checked_preset(guidance_interval: list[int], skipping: dict[str, Any] | None, **fields: Any) -> Preset:
    preset = Preset(guidance_interval=_checked_interval(guidance_interval), **fields)
    require_range(Message("the cache interval"), preset.cache_interval, 1, 1000)
    if preset.intervals_up_to is not None:
        require_range(Message("the intervals' guidance scale"), preset.intervals_up_to, 0.0, 1000.0)
    if skipping is None:
        return preset
    rule = replace(Skipping(**skipping), guidance_interval=_checked_interval(skipping["guidance_interval"]))
    require_range(Message("the share of evaluations"), rule.share, 0.0, 1.0)
    require_range(Message("the noisy samplers' share"), rule.noisy_share or rule.share, 0.0, 1.0)
    require_range(Message("the least evaluations"), rule.least, 1, 1000)
    require_range(Message("the least steps"), rule.from_steps, 1, 1000)
    return replace(preset, skipping=rule)


def _checked_interval(interval: list[int]) -> tuple[int, int]:
    low, high = interval
    require_range(Message("the guidance interval's low end"), low, *ALL_TIMESTEPS)
    require_range(Message("the guidance interval's high end"), high, low, ALL_TIMESTEPS[1])
    return low, high


MODES = ("auto", "torch", "fa", "trt")
FLOAT_PRECISIONS = ("fp16", "bf16", "fp32")
EIGHT_BIT_PRECISIONS = ("fp8", "int8")
PRECISIONS = FLOAT_PRECISIONS + EIGHT_BIT_PRECISIONS
ATTENTIONS = ("auto", "engine", "split", "hopper", "fused")
ATTENTION_PRECISIONS = ("bf16", "int8")
CHOICES: dict[str, tuple[str, ...]] = {
    "mode": MODES,
    "precision": PRECISIONS,
    "attention": ATTENTIONS + ATTENTION_PRECISIONS,
}
CHOICES |= {"vae": ("auto", "engine", "torch"), "profiles": ("auto", "fixed", "dynamic")}
NOISE_SCHEDULES = ("scaled_linear", "linear", "squaredcos_cap_v2")
PREDICTIONS = ("v_prediction", "epsilon", "sample")
SPACINGS = ("leading", "trailing", "linspace")
SHIFTS = (0.1, 100.0)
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
    "shift": "model_shift",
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
        require_at_most("--beta-start", self.beta_start, self.beta_end, Message("lower it, or raise --beta-end"))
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
    sample_sigmas: tuple[float, ...] = ()
    """The sigmas before the shift, of a model that was distilled for those. Otherwise they are evenly spaced."""
    empirical_mu: bool = False
    """Whether a dynamic shift follows FLUX.2's fit to the token count and the steps, in the place of that line."""
    terminal_is_dynamic: bool = False
    """Whether a fixed shift turns `shift_terminal` off, as in ComfyUI. LoRAs for few steps are trained so."""

    def __post_init__(self) -> None:
        require_range("--shift", self.shift, *SHIFTS)
        listed = self.sample_sigmas
        for sigma in listed if isinstance(listed, list | tuple) else [None]:
            require_range(Message("one of sample_sigmas"), sigma, 1e-6, 1.0)
        if list(listed) != sorted(set(listed), reverse=True):
            raise InputError("sample_sigmas is {listed!s:.200}; list each once, from the largest down", listed=listed)
        object.__setattr__(self, "sample_sigmas", tuple(listed))
        require_range(Message("base_shift"), self.base_shift, -10.0, 10.0)
        require_range(Message("max_shift"), self.max_shift, -10.0, 10.0)
        require_range(Message("base_image_seq_len"), self.base_image_seq_len, 1, 2**20)
        require_range(Message("max_image_seq_len"), self.max_image_seq_len, self.base_image_seq_len + 1, 2**21)
        require_range(Message("shift_terminal"), self.shift_terminal or 0.0, 0.0, 0.5)
        require_choice(Message("time_shift_type"), self.time_shift_type, ("exponential", "linear"))

    def with_shift(self, shift: float | None) -> "FlowSchedule":
        return self if shift is None else replace(self, shift=shift, use_dynamic_shifting=False)

    def mu(self, tokens: int, steps: int) -> float:
        """Return what a dynamic shift goes by, for a picture of so many tokens."""
        if self.empirical_mu:
            at_200_steps = 1.6927e-4 * tokens + 0.45666666
            at_10_steps = at_200_steps if tokens > 4300 else 8.73809524e-5 * tokens + 1.89833333
            return at_200_steps + (at_10_steps - at_200_steps) * (200 - steps) / 190
        slope = (self.max_shift - self.base_shift) / (self.max_image_seq_len - self.base_image_seq_len)
        return self.base_shift + slope * (tokens - self.base_image_seq_len)

    def shift_for(self, tokens: int, steps: int) -> float:
        """Return the fixed shift that gives such a picture the same sigmas."""
        if not self.use_dynamic_shifting:
            return self.shift
        mu = self.mu(tokens, steps)
        return math.exp(mu) if self.time_shift_type == "exponential" else mu


OF_THE_PIPELINE = ("sample_sigmas", "empirical_mu", "terminal_is_dynamic")
"""The fields of a `FlowSchedule` that diffusers' scheduler does not have."""


def recorded_schedule(values: Mapping[str, Any]) -> Schedule | FlowSchedule:
    """Return the schedule that a picture records by these fields."""
    return FlowSchedule(**values) if "shift" in values else Schedule(**values)


class Pieces(NamedTuple):
    """How a step is cut up to fit in memory, which can change the last bits. 0 is no limit."""

    batch: int = 0
    """The most samples that go through the DiT together."""
    chunk: int = 0
    """The most tokens that go through a linear layer together."""


WHOLE = Pieces()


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
    """One of ATTENTION_PRECISIONS, or in trt mode what runs between the engines. docs/engines.md has the variants."""
    vae: str = "auto"
    """In trt mode: decode in an engine, in PyTorch, or the faster."""
    profiles: str = "auto"
    """In trt mode: build a new size its own fixed profile where builds are quick, always, or never."""
    low_vram: bool | None = None
    """True streams the text encoders and runs the VAE in tiles. False keeps all on the GPU. None plans each job."""
    max_vram: float | None = None
    """The most GB of the GPU to use. None is all that is free."""
    pieces: Pieces = WHOLE
    """Those that an earlier picture was drawn in. The plan of memory takes none larger."""

    def __post_init__(self) -> None:
        for name in ("engine_dir", "scales"):  # They must mean the same after the working folder has changed.
            if getattr(self, name) is not None:
                object.__setattr__(self, name, user_path(getattr(self, name)).absolute())
        require_choice(Message("the mode"), self.mode, MODES)
        require_choice(Message("attention"), self.attention, CHOICES["attention"])
        require_choice(Message("vae"), self.vae, CHOICES["vae"])
        require_choice(Message("profiles"), self.profiles, CHOICES["profiles"])
        tuned = None if self.preset in BUILT_IN_PRESETS else read_preset(self.preset).precision
        for precision in (tuned, self.precision):
            if precision is not None:
                require_choice(Message("precision"), precision, PRECISIONS)
        if self.max_vram is not None:
            require_range("--max-vram", self.max_vram, 1.0, 10_000.0)
            if self.low_vram is False:
                raise InputError("--max-vram cannot go with --no-low-vram, which keeps all on the GPU; drop one")

    @property
    def trt_attention(self) -> str:
        """The variant that `attention` stands for in trt mode."""
        return {"bf16": "auto", "int8": "fused"}.get(self.attention, self.attention)

    @property
    def attention_precisions(self) -> tuple[str, ...]:
        """Those that attention may run in, of which the fastest is taken. "bf16" stands for the DiT's own type."""
        if self.attention == "auto" and self.preset == "turbo":
            return ATTENTION_PRECISIONS
        return ("int8",) if self.attention == "int8" else ("bf16",)
