"""The calibration file: what was measured on one checkpoint, for one 8-bit format."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from hydit.errors import InputError
from hydit.files import write_atomically
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.fingerprint import fingerprint_of

FORMAT = 1


def fingerprint(checkpoint: Checkpoint) -> str:
    return fingerprint_of(checkpoint.weights)


def default_path(engine_dir: str | Path, weights: str, precision: str) -> Path:
    return Path(engine_dir) / "scales" / f"{weights}-{precision}.safetensors"


@dataclass(frozen=True)
class Scales:
    weights: str
    """The fingerprint of the DiT."""
    precision: str
    prompts: list[str]
    errors: dict[str, float]
    """For each part of each block: the relative change of the DiT's output when it alone is converted."""
    sensitive: list[str]
    """The parts that stay in 16 bits."""
    peaks: dict[str, Tensor]
    """For each linear layer: the largest magnitude seen in each input channel."""

    def write(self, path: Path) -> None:
        record = {"format": FORMAT, **{name: value for name, value in vars(self).items() if name != "peaks"}}
        write_atomically(path, save(self.peaks, {"hydit": json.dumps(record)}))

    @classmethod
    def read(cls, path: Path, weights: str, precision: str) -> "Scales":
        remedy = f"run `hydit calibrate --precision {precision}`"
        try:
            with safe_open(path, "pt") as file:
                record = json.loads(file.metadata()["hydit"])
                if (found := record.pop("format")) != FORMAT:
                    raise InputError(f"{path} has format {found!r} and this hydit reads {FORMAT}; upgrade, or {remedy}")
                scales = cls(**record, peaks={name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is not a calibration file ({error}); {remedy}") from error
        if (scales.weights, scales.precision) != (weights, precision):
            made = "other weights" if scales.weights != weights else scales.precision
            raise InputError(f"{path} was made for {made}; {remedy}")
        return scales
