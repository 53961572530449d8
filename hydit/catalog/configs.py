"""What a model's folder says of itself beyond its weights: `hydit.json`, which it need not have, and its scheduler.

Each of the scheduler's settings that changes the picture is honoured, or refused by name.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from hydit.catalog.layout import CARD, DIFFUSERS_DIT, SCHEDULER, Layout
from hydit.errors import InputError
from hydit.host.records import read_json, read_record, write_record
from hydit.messages import Message, joined, listed
from hydit.request.features import Defaults
from hydit.request.settings import OF_THE_PIPELINE, FlowSchedule
from hydit.request.table import SAMPLERS

FORMAT = 1


def words(text: str) -> list[str]:
    """Return the lower-case words, and Chinese characters one by one."""
    return re.findall(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+", text.lower())


@dataclass(frozen=True)
class Card:
    repository: str | None = None
    """Where it was downloaded from."""
    description: str | None = None
    """Set for anything that is not a family's own release."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Fields of `Defaults`."""
    vocabulary: dict[str, list[str]] = field(default_factory=dict)
    """Groups of phrases, for a model that knows no others."""

    @classmethod
    def read(cls, root: Path) -> "Card":
        if not (root / CARD).is_file():
            cached = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$", root.absolute().as_posix())
            return cls(repository="/".join(cached.groups()) if cached else None)  # That is Hugging Face's cache.
        try:
            card = cls(**read_record(root / CARD, FORMAT))
            replace(Defaults(0, 0, "", (), "", ()), **card.own_defaults())  # This knows the fields' names.
        except TypeError as error:
            raise InputError(
                "{root} has an unknown field ({error}); mend or remove it", root=root / CARD, error=error
            ) from error
        return card

    def write(self, root: Path) -> None:
        write_record(root / CARD, FORMAT, asdict(self))

    def vocabulary_note(self, prompt: str) -> str | None:
        """Return what to tell someone whose prompt has words that the model never saw."""
        known: set[str] = set()
        listing = []
        for group, phrases in self.vocabulary.items():
            known |= set(words(" ".join(phrases)))
            listing.append(Message("\n  {group}: {phrases}", group=Message(group), phrases=listed(phrases)))
        unknown = [word for word in dict.fromkeys(words(prompt)) if word not in known]
        if not known or not unknown:
            return None
        return Message(
            "This is {description}. It does not know {unknown}. Its vocabulary:{listing}",
            description=Message(str(self.description)),
            unknown=listed(unknown[:10]),
            listing=joined("", listing),
        )

    def own_defaults(self) -> dict[str, Any]:
        """Return `defaults` with tuples in the place of JSON's lists."""
        values = dict(self.defaults)
        if "sizes" in values:
            values["sizes"] = tuple((height, width) for height, width in values["sizes"])
        if "prompts" in values:
            values["prompts"] = tuple(values["prompts"])
        return values


_SAMPLER_OF_CLASS = {
    "DDPMScheduler": "ddpm",
    "DDIMScheduler": "ddim",
    "DPMSolverMultistepScheduler": "dpmms",
    "EulerDiscreteScheduler": "euler",
    "EulerAncestralDiscreteScheduler": "euler_a",
    "UniPCMultistepScheduler": "unipc",
}
_FOR_EVERY_SAMPLER = (
    "beta_start",
    "beta_end",
    "beta_schedule",
    "prediction_type",
    "rescale_betas_zero_snr",
    "steps_offset",
)
_READ_BY = {"set_alpha_to_one": ("ddim",), "final_sigmas_type": ("dpmms", "euler", "unipc")}
"""Configs keep the settings of the classes that they were made from, which their own class does not read."""

# Each of these tables gives the one value that hydit runs.
_OF_THE_MODEL = {"num_train_timesteps": 1000, "trained_betas": None, "thresholding": False, "use_flow_sigmas": False}
_SIGMAS = {"use_exponential_sigmas": False, "use_beta_sigmas": False}
_MULTISTEP = {**_SIGMAS, "solver_order": 2, "lower_order_final": True}
_OF_THE_SAMPLER: dict[str, dict[str, Any]] = {
    "ddpm": {"clip_sample": False, "variance_type": "fixed_small"},
    "ddim": {"clip_sample": False},
    "dpmms": {
        **_MULTISTEP,
        "algorithm_type": "dpmsolver++",
        "solver_type": "midpoint",
        "euler_at_final": False,
        "use_lu_lambdas": False,
        "lambda_min_clipped": float("-inf"),
    },
    "unipc": {**_MULTISTEP, "solver_type": "bh2", "predict_x0": True, "disable_corrector": []},
    "euler": {
        **_SIGMAS,
        "interpolation_type": "linear",
        "timestep_type": "discrete",
        "sigma_min": None,
        "sigma_max": None,
    },
}


_FLOW_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
_OF_FLOW_MATCHING = {
    "_class_name": _FLOW_SCHEDULER,
    "num_train_timesteps": 1000,
    "invert_sigmas": False,
    "stochastic_sampling": False,
    "use_karras_sigmas": False,
    **_SIGMAS,
}


@dataclass(frozen=True)
class SchedulerConfig:
    schedule: dict[str, Any] = field(default_factory=dict)
    """The fields of the schedule that the file sets."""
    sampler: str | None = None
    """One of SAMPLERS. Where hydit lacks what the file asks for, this describes it, and a request has to name one."""

    @classmethod
    def read(cls, path: Path, is_flow_matching: bool) -> "SchedulerConfig":
        config = read_json(path)
        supported = _OF_FLOW_MATCHING if is_flow_matching else _OF_THE_MODEL
        require_settings(path, config, supported, Message("remove that if the model allows"))
        if is_flow_matching:
            names = [one.name for one in fields(FlowSchedule) if one.name not in OF_THE_PIPELINE]
            stated = {name: config[name] for name in names if config.get(name) is not None}
            return cls({"shift": 1.0, **stated}, "euler")  # That is the class's own shift.
        scheduler = str(config.get("_class_name", "DDPMScheduler"))
        sampler = _SAMPLER_OF_CLASS.get(scheduler, scheduler)
        names = [*_FOR_EVERY_SAMPLER, *(name for name, readers in _READ_BY.items() if sampler in readers)]
        usual_spacing = "leading" if sampler in ("ddpm", "ddim") else "linspace"
        if config.get("timestep_spacing") != usual_spacing:  # Every config states it, and each sampler has its own.
            names.append("timestep_spacing")
        schedule = {name: config[name] for name in names if name in config}

        lacking = _departures(config, _OF_THE_SAMPLER.get(sampler, {}))
        if lacking:
            return cls(schedule, f"{scheduler} with {lacking}")
        if config.get("use_karras_sigmas") and f"{sampler}_karras" in SAMPLERS:
            sampler += "_karras"
        return cls(schedule, sampler)


def _departures(config: Mapping[str, Any], supported: Mapping[str, Any]) -> str:
    departures = []
    for name, value in supported.items():
        stated = list(config[name]) if isinstance(config.get(name), tuple) else config.get(name)
        if stated if value is False else stated not in (None, value):
            departures.append(f"{name} {stated!r:.40}")
    return ", ".join(departures)


def require_settings(source: object, config: Mapping[str, Any], supported: Mapping[str, Any], remedy: str) -> None:
    """Refuse a config that states another value than one of the `supported`. There, False stands for any empty one."""
    if refused := _departures(config, supported):
        fault = Message("{source} sets {refused}, which hydit cannot follow", source=source, refused=refused)
        raise InputError(joined("; ", (fault, remedy)))


def require_unquantized(folder: Path) -> None:
    """Refuse a component that transformers or diffusers would load through a quantiser."""
    config = read_json(folder / "config.json")
    require_settings(folder, config, {"quantization_config": False}, Message("give the plain weights"))


def require_size_of(what: str, source: Path, given: int, needed: int) -> None:
    """Refuse a component that was made for another model."""
    if given != needed:
        fault = Message("{what} in {source} is {given}", what=what, source=source, given=given)
        remedy = Message("give the model's own, or the --model-root that this DiT belongs to")
        raise InputError("{fault}, and the model needs {needed}; {remedy}", fault=fault, needed=needed, remedy=remedy)


@dataclass(frozen=True)
class ModelFolder:
    """What a family reads to tell its releases apart. The paths are absolute, whatever the working folder becomes."""

    root: Path
    layout: Layout
    dit: Path
    load_key: str | None
    own_dit: bool
    """False when the DiT comes from elsewhere, so that the folder's steps and schedule do not describe it."""
    card: Card

    @property
    def folder_of_dit(self) -> Path | None:
        """The model that the DiT belongs to. A lone file has none."""
        if self.own_dit:
            return self.root
        return self.dit.parent.parent if self.dit.parent.name == DIFFUSERS_DIT else None

    def scheduler_config(self, is_flow_matching: bool) -> SchedulerConfig:
        """Return the config of the folder which the DiT belongs to. It is empty if there is none."""
        folder = self.folder_of_dit
        if not (folder and (folder / SCHEDULER).is_file()):
            return SchedulerConfig()
        return SchedulerConfig.read(folder / SCHEDULER, is_flow_matching)
