"""Named trades of fidelity for speed. docs/performance.md has their errors."""

from dataclasses import dataclass

ALL_TIMESTEPS = (0, 1000)


@dataclass(frozen=True)
class Preset:
    """A preset keeps the step count, the sampler and the guidance scale."""

    eight_bit: bool = False
    """FP8 where the GPU has it, INT8 on Ampere, and no change elsewhere."""
    cache_interval: int = 1
    guidance_interval: tuple[int, int] = ALL_TIMESTEPS


PRESETS = {
    "exact": Preset(),
    "fast": Preset(guidance_interval=(500, 1000)),
    "turbo": Preset(eight_bit=True, cache_interval=3, guidance_interval=(200, 900)),
}
