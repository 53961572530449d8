"""The engine folder: plans, a manifest for each, and the caches that make building and starting faster."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from hydit.errors import InputError
from hydit.files import editing_record, read_record, require_writable, write_atomically, write_record

log = logging.getLogger(__name__)

FORMAT = 1


def digest(data: bytes | str) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


@dataclass(frozen=True)
class Recipe:
    """All that a plan depends on. Weights are not among it."""

    stage: str
    precision: str
    ports: list[str]
    profiles: str
    graph: str
    """A digest of the source code that defines the graph and the builder's options."""
    source: str
    library: str
    target: str
    platform: str

    @property
    def name(self) -> str:
        return f"{self.stage}-{self.precision}-{digest(json.dumps(asdict(self)))[:12]}"

    def differences(self, wanted: "Recipe") -> list[str]:
        old, new = asdict(self), asdict(wanted)
        return [f"its {key} is {old[key]}, not {new[key]}" for key in old if old[key] != new[key]]


@dataclass(frozen=True)
class Manifest:
    recipe: Recipe
    sha256: str
    size: int
    built: str
    choices: dict[str, Any] = field(default_factory=dict)
    """For each GPU and shape: the milliseconds of each way to do this engine's work, and the way chosen."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.plan"))

    def manifest(self, name: str) -> Manifest:
        record = read_record(self.folder / f"{name}.json", FORMAT)
        try:
            return Manifest(**{**record, "recipe": Recipe(**record["recipe"])})
        except (TypeError, KeyError) as error:
            raise InputError(f"the manifest of {name} lacks a field ({error})") from error

    def damage(self, name: str) -> str | None:
        """Why the plan cannot be trusted, if it cannot."""
        try:
            manifest, plan = self.manifest(name), self.plan(name)
        except (InputError, OSError):
            return "it or its manifest is missing or unreadable"
        if manifest.recipe.name != name:
            return "its manifest describes another engine"
        return None if digest(plan) == manifest.sha256 else "its checksum does not match its manifest"

    def plan(self, name: str) -> bytes:
        return (self.folder / f"{name}.plan").read_bytes()

    def ensure(self, recipe: Recipe, build: Callable[[], bytes]) -> bool:
        """Build the plan unless a sound one is there. Returns whether it built. Other processes wait their turn."""
        if self.damage(recipe.name) is None:
            return False
        require_writable(self.folder, "--engine-dir")
        with self._lock(recipe.name):
            if (damage := self.damage(recipe.name)) is None:
                return False
            if any(self.folder.glob(f"{recipe.name}.*")):
                log.warning("Rebuilding the damaged engine %s: %s.", recipe.name, damage)
            elif reason := self._nearest(recipe):
                log.info("Building a new %s engine, since the last one is stale: %s.", recipe.stage, reason)
            plan = build()
            self._unlink(recipe.name)
            write_atomically(self.folder / f"{recipe.name}.plan", plan)
            manifest = Manifest(recipe, digest(plan), len(plan), datetime.now(UTC).isoformat(timespec="seconds"))
            write_record(self.folder / f"{recipe.name}.json", FORMAT, asdict(manifest))
        return True

    def remove(self, name: str) -> None:
        with self._lock(name):
            self._unlink(name)

    def record_choice(self, name: str, key: str, measurement: dict[str, Any]) -> dict[str, Any]:
        """The first measurement stands, so that every later run makes the same choice and the same picture."""
        with editing_record(self.folder / f"{name}.json", FORMAT) as manifest:
            return manifest.setdefault("choices", {}).setdefault(key, measurement)

    def read_kernels(self, name: str) -> bytes | None:
        """TensorRT-RTX's runtime cache. It holds machine code, so a damaged one is never handed over."""
        path = self.folder / f"{name}.kernels"
        data = path.read_bytes() if path.is_file() else b""
        return data[64:] if data[:64] == digest(data[64:]).encode() else None

    def write_kernels(self, name: str, kernels: bytes) -> None:
        write_atomically(self.folder / f"{name}.kernels", digest(kernels).encode() + kernels)

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.folder / ".locks" / name)

    def _unlink(self, name: str) -> None:
        for path in self.folder.glob(f"{name}.*"):
            path.unlink()

    def _nearest(self, wanted: Recipe) -> str | None:
        """How the closest engine with the same inputs differs from the one wanted."""
        siblings = (n for n in self.names() if n.startswith(f"{wanted.stage}-") and self.damage(n) is None)
        recipes = (self.manifest(name).recipe for name in siblings)
        differences = [recipe.differences(wanted) for recipe in recipes if recipe.ports == wanted.ports]
        fewest: list[str] = min(differences, key=len, default=[])
        return "; ".join(fewest) or None
