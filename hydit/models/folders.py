"""The `models` folders of ComfyUI and Forge, and the names by which files in them go. hydit only reads them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from hydit.catalog.layout import PEFT_WEIGHTS
from hydit.errors import InputError
from hydit.host.files import CUSTOMERS, home, user_path
from hydit.host.listing import Listing, listing_of
from hydit.messages import Message, listed

VARIABLE = "HYDIT_MODELS_DIR"

DITS = ("diffusion_models", "unet", "checkpoints", "stable-diffusion")
TEXT_ENCODERS = ("text_encoders", "clip", "text_encoder")
VAES = ("vae",)
LORAS = ("loras", "lora", "lycoris")
PIPELINES = ("diffusers",)
"""These five name the sub-folders that hold each kind of file, in any letter case."""

SUFFIXES = (".safetensors", ".sft", ".gguf", ".pt", ".bin")
_FOLDERS_ABOVE = 3  # As in ComfyUI/models/loras, which tells one installation's file from another's.
_NAMED_AT_MOST = 20

ModelsDirs = tuple[Path, ...]


def subfolders(models_dirs: Iterable[Path], kind: Sequence[str]) -> list[Path]:
    entries = (entry for folder in models_dirs for entry in sorted(folder.glob("*")))
    return [entry for entry in entries if entry.name.lower() in kind and entry.is_dir()]


def _checked(name: str | Path) -> Path:
    """The folder of the program itself stands for its `models`."""
    given = user_path(name).absolute()
    for folder in (given / "models", given / "ComfyUI" / "models", given):
        if subfolders([folder], (*DITS, *TEXT_ENCODERS, *VAES, *LORAS, *PIPELINES)):
            return folder
    fault = Message("has no folder such as diffusion_models or loras") if given.is_dir() else Message("is no folder")
    raise InputError(
        "{name}, from --models-dir or ${variable}, {fault}; give ComfyUI's or Forge's folder models",
        name=name,
        variable=VARIABLE,
        fault=fault,
    )


def checked_models_dirs(given: str | Path | Iterable[str | Path] = ()) -> ModelsDirs:
    """Return the `given` folders, and then those of the variable."""
    names = [given] if isinstance(given, str | Path) else [*given]
    names += filter(None, (name.strip('"') for name in os.environ.get(VARIABLE, "").split(os.pathsep)))
    return tuple(dict.fromkeys(map(_checked, names)))


def models_dir_of(dit: Path) -> ModelsDirs:
    """Return the folder `models` that this file lies in, if it does."""
    return tuple(folder.parent for folder in dit.absolute().parents if folder.name.lower() in DITS)[:1]


def name_some(names: Sequence[str]) -> str:
    if len(names) <= _NAMED_AT_MOST:
        return listed(names)
    return Message(
        "{listed} and {count} more", listed=listed(names[:_NAMED_AT_MOST]), count=len(names) - _NAMED_AT_MOST
    )


class _Entry(NamedTuple):
    file: Path
    parts: tuple[str, ...]
    """Its path without the ending, as far up as a name may go."""
    depth: int
    """How many of those lie within its folder."""
    suffix: str
    rank: int


class NamedFiles:
    """A file goes by any end of its path, with its ending or without, in any letter case and with either slash.

    Its whole path within a folder comes before a deeper file's name, and hydit's own folders come before others'.
    """

    def __init__(self, own: Sequence[Listing], others: Sequence[Listing]) -> None:
        self.versions: dict[Path, object] = {}
        """For each file, something that changes when it does."""
        self._by_stem: dict[str, list[_Entry]] = defaultdict(list)
        for index, listing in enumerate((*own, *others)):
            above = listing.folder.parts[1:][-_FOLDERS_ABOVE:] if index >= len(own) else ()
            start = len(listing.folder.parts)
            for file, version in listing.files.items():
                *folders, name = file.parts[start:]
                is_peft = bool(folders) and name in PEFT_WEIGHTS
                if is_peft and name != PEFT_WEIGHTS[0] and file.with_name(PEFT_WEIGHTS[0]) in listing.files:
                    continue
                if file.suffix.lower() in SUFFIXES and file not in self.versions:
                    parts = folders if is_peft else [*folders, file.stem]
                    suffix = "" if is_peft else file.suffix
                    entry = _Entry(file, (*above, *parts), len(parts), suffix, min(index, len(own)))
                    self._by_stem[parts[-1].casefold()].append(entry)
                    self.versions[file] = version

    def every_match(self, name: str) -> list[Path]:
        """Return each file that the name could stand for, the likeliest first."""
        return [entry.file for _, entry in self._ranked(name)]

    def find(self, name: str) -> Path | None:
        matches = self._best(name)
        if len(matches) > 1:
            choices = name_some(list(map(self._name_of, matches)))
            raise InputError("{name!r:.80} names several files; choose one of {choices}", name=name, choices=choices)
        return matches[0].file if matches else None

    @cached_property
    def by_name(self) -> dict[str, Path]:
        """Each file by its path within its folder, or by a longer one where that is not enough."""
        entries = (entry for entries in self._by_stem.values() for entry in entries)
        named = ((self._name_of(entry), entry.file) for entry in entries)
        return dict(sorted((name, file) for name, file in named if name))

    def name_of(self, file: Path) -> str | None:
        return next((name for name, known in self.by_name.items() if known == file), None)

    def _name_of(self, entry: _Entry) -> str:
        """One that another file hides has none."""
        if len(self._by_stem[entry.parts[-1].casefold()]) == 1:
            return "/".join(entry.parts[-entry.depth :])
        paths = ("/".join(entry.parts[-depth:]) for depth in range(entry.depth, len(entry.parts) + 1))
        names = (path + suffix for path in paths for suffix in ("", entry.suffix))
        return next((name for name in names if self._best(name) == [entry]), "")

    def _best(self, name: str) -> list[_Entry]:
        """Links to one file count as one."""
        ranked = self._ranked(name)
        best = [entry for rank, entry in ranked if rank == ranked[0][0]]
        return list({entry.file.resolve(): entry for entry in reversed(best)}.values())[::-1]

    def _ranked(self, name: str) -> list[tuple[tuple[float, bool], _Entry]]:
        *folders, last = re.split(r"[/\\]", name)
        stem, dot, ending = last.rpartition(".")
        ranked = []
        for parts, suffix in (((*folders, last), None), ((*folders, stem), dot + ending.lower())):
            for entry in self._by_stem.get(parts[-1].casefold(), ()):
                end = entry.parts[-len(parts) :]
                is_meant = suffix in (None, entry.suffix.lower() or SUFFIXES[0])
                if is_meant and list(map(str.casefold, end)) == list(map(str.casefold, parts)):
                    ranked.append(((entry.rank if len(parts) == entry.depth else float("inf"), end != parts), entry))
        return sorted(ranked)


_named_files = lru_cache(32)(NamedFiles)


def named_files(
    models_dirs: ModelsDirs, kind: Sequence[str], own: Iterable[Path] = (), customers_own: Path | None = None
) -> NamedFiles:
    """Return the files of this kind. `own` are hydit's folders for them, each of which hides the next.

    A customer's folder comes before those. No other leads into any customer's.
    """
    shared = partial(listing_of, barred=home().absolute() / CUSTOMERS)
    private = [listing_of(customers_own)] if customers_own else []
    return _named_files((*private, *map(shared, own)), tuple(map(shared, subfolders(models_dirs, kind))))


def path_or_named(name: str | Path, models_dirs: ModelsDirs, kind: Sequence[str]) -> str | Path:
    """Return the file of this name in the folders, unless something lies at that path."""
    if not models_dirs or user_path(name).exists():
        return name
    return named_files(models_dirs, kind).find(str(name)) or name
