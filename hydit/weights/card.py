"""`hydit.json`: what a model's folder says of itself beyond its weights. Folders need not have one."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hydit.errors import InputError
from hydit.files import read_record, write_record
from hydit.request import Defaults
from hydit.weights.layout import CARD

FORMAT = 1


@dataclass(frozen=True)
class Card:
    repository: str | None = None
    """Where it was downloaded from."""
    description: str | None = None
    """Set for anything that is not a release of Tencent's."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Fields of `Defaults`."""

    @classmethod
    def read(cls, root: Path) -> "Card":
        if not (root / CARD).is_file():
            return cls()
        try:
            card = cls(**read_record(root / CARD, FORMAT))
            card.resolve(distilled=False)
        except TypeError as error:
            raise InputError(f"{root / CARD} has an unknown field ({error}); mend or remove it") from error
        return card

    def write(self, root: Path) -> None:
        write_record(root / CARD, FORMAT, asdict(self))

    def resolve(self, distilled: bool) -> Defaults:
        fields = ({"steps": 25} if distilled else {}) | self.defaults
        sizes = tuple((height, width) for height, width in self.defaults.get("sizes", Defaults.sizes))
        return Defaults(**{**fields, "sizes": sizes})
