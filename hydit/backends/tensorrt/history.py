"""What earlier builds have shown: how long they take on this machine, and which engines TensorRT rejects."""

from collections.abc import Iterable
from pathlib import Path

from hydit.backends.tensorrt.store import Recipe
from hydit.host.records import editing_record, read_observations

FORMAT = 1
FILE = "builds.json"


class BuildHistory:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE

    def seconds(self, recipe: Recipe) -> float | None:
        """For the last engine of this stage, of whatever shape."""
        seconds = read_observations(self._path, FORMAT).get(_seconds_key(recipe))
        return seconds if isinstance(seconds, float) else None

    def record_seconds(self, recipe: Recipe, seconds: float) -> None:
        with editing_record(self._path, FORMAT) as record:
            record[_seconds_key(recipe)] = round(seconds, 2)

    def was_rejected(self, recipes: Iterable[Recipe]) -> bool:
        record = read_observations(self._path, FORMAT)
        return any(_rejection_key(recipe) in record for recipe in recipes)

    def record_rejection(self, recipe: Recipe, cause: str) -> None:
        with editing_record(self._path, FORMAT) as record:
            record[_rejection_key(recipe)] = cause


def _seconds_key(recipe: Recipe) -> str:
    return f"seconds for {recipe.stage}, {recipe.precision}, {recipe.library}, {recipe.target}"


def _rejection_key(recipe: Recipe) -> str:
    return f"rejected {recipe.name}"
