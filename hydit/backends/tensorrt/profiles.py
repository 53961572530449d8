"""The shapes that engines are built for. `hydit build` stores its options beside them, in `profiles.json`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from hydit.errors import InputError, require_range
from hydit.files import read_record, write_record
from hydit.request import MAX_IMAGES, MAX_SIDE, MIN_SIDE, token_count

FORMAT = 1
FILE = "profiles.json"

Shape = tuple[int, int]
"""Batch and tokens. Guidance doubles the batch, and a token covers 16 x 16 pixels."""

# TensorRT has no fused attention in float32, so there scratch memory grows with the square of the tokens.
FLOAT32_LIMIT: Shape = (2, token_count((1024, 1024)))


@dataclass(frozen=True)
class Profiles:
    min_tokens: int = token_count((MIN_SIDE, MIN_SIDE))
    max_tokens: int = token_count((MAX_SIDE, MAX_SIDE))
    max_batch: int = 2 * MAX_IMAGES
    fixed: tuple[Shape, ...] = ()
    """Shapes with a profile of their own. If empty, the model's usual size with guidance gets one."""

    def __post_init__(self) -> None:
        require_range("the largest token count", self.max_tokens, 1, Profiles.max_tokens)
        if self.min_tokens > self.max_tokens:
            raise InputError(f"--min-size has {self.min_tokens} tokens, more than --max-size's {self.max_tokens}")

    @classmethod
    def read(cls, folder: Path) -> "Profiles":
        if not (folder / FILE).is_file():
            return cls()
        record = read_record(folder / FILE, FORMAT)
        try:
            return cls(**{**record, "fixed": tuple((batch, tokens) for batch, tokens in record["fixed"])})
        except (TypeError, KeyError, ValueError) as error:
            raise InputError(f"{folder / FILE} is damaged ({error}); remove it and run `hydit build`") from error

    def write(self, folder: Path) -> None:
        write_record(folder / FILE, FORMAT, asdict(self))

    def settle(self, usual_tokens: int, float32: bool) -> "Profiles":
        """The profiles to build for one model and precision."""
        settled = self
        if float32:
            batch, tokens = min(self.max_batch, FLOAT32_LIMIT[0]), min(self.max_tokens, FLOAT32_LIMIT[1])
            settled = replace(self, max_batch=batch, max_tokens=tokens, min_tokens=min(self.min_tokens, tokens))
        return replace(settled, fixed=tuple(filter(settled.covers, self.fixed or [(2, usual_tokens)])))

    def covers(self, shape: Shape) -> bool:
        return shape[0] <= self.max_batch and self.min_tokens <= shape[1] <= self.max_tokens

    def ranges(self) -> list[tuple[Shape, Shape, Shape]]:
        """The least, best and greatest shape of each profile. The dynamic one is last."""
        best = self.fixed[0] if self.fixed else (2, self.max_tokens)
        return [
            *((shape, shape, shape) for shape in self.fixed),
            ((1, self.min_tokens), best, (self.max_batch, self.max_tokens)),
        ]

    def index(self, shape: Shape) -> int:
        return self.fixed.index(shape) if shape in self.fixed else len(self.fixed)

    def __str__(self) -> str:
        fixed = "".join(f", fixed {batch}x{tokens}" for batch, tokens in self.fixed)
        return f"batch 1-{self.max_batch} x {self.min_tokens}-{self.max_tokens} tokens{fixed}"
