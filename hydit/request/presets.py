"""Named trades of fidelity for speed: the built-in ones, and those that `hydit tune` saves.

docs/performance.md has the errors of the built-in ones.
"""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hydit.errors import InputError, require_choice, require_range
from hydit.host.home import home
from hydit.host.records import read_record, write_record

FORMAT = 1
ALL_TIMESTEPS = (0, 1000)
_NAME = re.compile(r"[\w-]{1,40}")


@dataclass(frozen=True)
class Preset:
    """A preset keeps the step count, the sampler and the guidance scale."""

    eight_bit: bool = False
    """FP8 where the GPU has it, INT8 on Ampere, and no change elsewhere."""
    cache_interval: int = 1
    guidance_interval: tuple[int, int] = ALL_TIMESTEPS
    evaluation_share: float = 1.0
    """Of the steps, the share at which the DiT runs."""
    least_evaluations: int = 1
    """Few steps leave little to skip."""
    precision: str | None = None
    """One that was measured, and so is not left to the GPU."""
    dit_digest: str | None = None
    """Of the weights that it was tuned on."""

    def evaluations(self, steps: int) -> int | None:
        """None if no step is skipped."""
        evaluations = max(round(steps * self.evaluation_share), self.least_evaluations)
        return evaluations if evaluations < steps else None


PRESETS = {
    "exact": Preset(),
    "fast": Preset(guidance_interval=(500, 1000)),
    "turbo": Preset(eight_bit=True, cache_interval=3, guidance_interval=(200, 900)),
}


def preset_names() -> list[str]:
    saved = {path.stem for path in (home() / "presets").glob("*.json") if _NAME.fullmatch(path.stem)}
    return [*PRESETS, *sorted(saved - PRESETS.keys())]


def saved_preset_path(name: str) -> Path:
    if name in PRESETS or not _NAME.fullmatch(name):
        raise InputError(
            f"the preset's name is {name[:80]!r}; give up to 40 letters, digits, - and _, and not {', '.join(PRESETS)}"
        )
    return home() / "presets" / f"{name}.json"


def save_preset(name: str, preset: Preset, measured: dict[str, Any]) -> Path:
    """`measured` is for people to read."""
    path = saved_preset_path(name)
    write_record(path, FORMAT, {"preset": asdict(preset), "measured": measured})
    return path


def find_preset(name: str) -> Preset:
    if isinstance(name, str) and name in PRESETS:
        return PRESETS[name]
    require_choice("the preset", name, preset_names())
    path = saved_preset_path(name)
    record = read_record(path, FORMAT)
    try:
        fields = dict(record["preset"])
        low, high = fields.pop("guidance_interval")
        preset = Preset(guidance_interval=(low, high), **fields)
        require_range("the guidance interval's low end", low, *ALL_TIMESTEPS)
        require_range("the guidance interval's high end", high, low, ALL_TIMESTEPS[1])
        require_range("the cache interval", preset.cache_interval, 1, 1000)
        require_range("the share of evaluations", preset.evaluation_share, 0.0, 1.0)
        require_range("the least evaluations", preset.least_evaluations, 1, 1000)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a preset ({error}); run `hydit tune` again") from error
    return preset
