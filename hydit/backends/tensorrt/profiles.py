"""The shapes that engines are built for, and the shapes that have been asked for. Both are kept beside them."""

import re
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from hydit.errors import InputError, require_at_most, require_range
from hydit.host.records import editing_record, is_count, read_observations, read_record, write_record
from hydit.messages import Message
from hydit.request.sizes import MAX_AREA, MAX_IMAGES, MIN_SIDE, PIXELS_PER_TOKEN, Size, token_count

FORMAT = 1
FILE = "profiles.json"
USAGE = "usage.json"
MAX_TUNED = 8  # Each takes about 10 MB of plans.

Shape = tuple[int, int]
"""Batch and tokens. Guidance doubles the batch, and an image token covers 16 x 16 pixels."""

COMMONEST: Shape = (2, token_count((1024, 1024)))
FIXED = "fixed "
"""How the description of a lone fixed profile starts."""

# TensorRT has no fused attention in float32, so there scratch memory grows with the square of the tokens.
FLOAT32_LIMIT: Shape = (2, token_count((1024, 1024)))


class Use(NamedTuple):
    batch: int
    height: int
    width: int

    @property
    def shape(self) -> Shape:
        return self.batch, token_count((self.height, self.width))


def one_picture(size: Size) -> tuple[Use, Use]:
    """Return the uses of one picture, with guidance and without."""
    return Use(2, *size), Use(1, *size)


@dataclass(frozen=True)
class Profiles:
    min_tokens: int = token_count((MIN_SIDE, MIN_SIDE))
    max_tokens: int = MAX_AREA // PIXELS_PER_TOKEN**2
    max_batch: int = 2 * MAX_IMAGES
    fixed: tuple[Use, ...] = ()
    """These always get a fixed profile, as does one picture of the model's usual size."""

    def __post_init__(self) -> None:
        require_range(Message("the largest token count"), self.max_tokens, 1, Profiles.max_tokens)
        remedy = Message("lower it, or raise --max-size")
        require_at_most(Message("the token count of --min-size"), self.min_tokens, self.max_tokens, remedy)

    @classmethod
    def read(cls, folder: Path) -> "Profiles":
        if not (folder / FILE).is_file():
            return cls()
        record = read_record(folder / FILE, FORMAT)
        try:
            fixed = tuple(Use(*use) for use in record.pop("fixed"))
            for number in chain(record.values(), *fixed):
                if not is_count(number):
                    raise ValueError(f"{number!r} is not a positive whole number")
            return cls(**record, fixed=fixed)
        except (TypeError, KeyError, ValueError) as error:
            raise InputError(
                "{folder} is damaged ({error}); run `hydit build --reset`", folder=folder / FILE, error=error
            ) from error

    def write(self, folder: Path) -> None:
        write_record(folder / FILE, FORMAT, asdict(self))

    def settle(self, usual_size: Size, float32: bool) -> "Profiles":
        """Return the profiles to build for one model and precision."""
        settled = self
        if float32:
            batch = min(self.max_batch, FLOAT32_LIMIT[0])
            tokens = min(self.max_tokens, FLOAT32_LIMIT[1])
            settled = replace(self, max_batch=batch, max_tokens=tokens, min_tokens=min(self.min_tokens, tokens))
        uses = dict.fromkeys((*one_picture(usual_size), *sorted(self.fixed)))
        return replace(settled, fixed=tuple(use for use in uses if settled.covers(use.shape)))

    def covers(self, shape: Shape) -> bool:
        return shape[0] <= self.max_batch and self.min_tokens <= shape[1] <= self.max_tokens

    def __str__(self) -> str:
        return f"batch 1-{self.max_batch} x {self.min_tokens}-{self.max_tokens} tokens"


@dataclass(frozen=True)
class Ranges:
    """An engine's one optimisation profile: the least, the best and the greatest batch and token count."""

    least: tuple[int, ...]
    best: tuple[int, ...]
    greatest: tuple[int, ...]

    @classmethod
    def dynamic(cls, profiles: Profiles) -> "Ranges":
        batch = min(COMMONEST[0], profiles.max_batch)
        tokens = min(max(COMMONEST[1], profiles.min_tokens), profiles.max_tokens)
        return cls((1, profiles.min_tokens), (batch, tokens), (profiles.max_batch, profiles.max_tokens))

    @classmethod
    def exactly(cls, shape: Shape) -> "Ranges":
        """Each shape has plans of its own, so that a new one rebuilds no other's."""
        return cls(shape, shape, shape)

    @property
    def is_static(self) -> bool:
        return self.least == self.greatest

    def covers(self, shape: Shape) -> bool:
        return all(low <= size <= high for low, size, high in zip(self.least, shape, self.greatest, strict=True))

    def __str__(self) -> str:
        if not self.least:
            return "one shape"
        if self.is_static:
            return FIXED + "x".join(map(str, self.least))
        return f"batch {self.least[0]}-{self.greatest[0]} x tokens {self.least[1]}-{self.greatest[1]}"


ONE_SHAPE = Ranges((), (), ())


def named_sizes(shape: tuple[int, ...]) -> dict[str, int]:
    return dict(zip(("batch", "seq_len"), shape, strict=False))


def record_use(folder: Path, use: Use) -> None:
    with editing_record(folder / USAGE, FORMAT) as counts:
        key = "x".join(map(str, use))
        count = counts.get(key, 0)
        counts[key] = count + 1 if is_count(count) else 1


def use_counts(folder: Path) -> dict[Use, int]:
    """Damaged entries count for nothing."""
    counts = {}
    for key, count in read_observations(folder / USAGE, FORMAT).items():
        match = re.fullmatch("([0-9]{1,9})x([0-9]{1,9})x([0-9]{1,9})", key)
        if match and is_count(count):
            counts[Use(*map(int, match.groups()))] = count
    return counts


def most_used(folder: Path) -> list[Use]:
    counts = use_counts(folder)
    return sorted(counts, key=counts.__getitem__, reverse=True)
