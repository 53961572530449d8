"""The models that lie on this machine, with what each lacks, and the names by which a server offers them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hydit.catalog import every_family, family_of_folder
from hydit.catalog.family import Family
from hydit.catalog.layout import CHECKPOINTS, Layout, layout_of
from hydit.errors import InputError, require_choice
from hydit.host.files import CUSTOMERS, home
from hydit.host.links import real_path
from hydit.messages import Message
from hydit.models.folders import DITS, PIPELINES, SUFFIXES, ModelsDirs, named_files, subfolders
from hydit.models.locate import ModelFiles, family_of_release, locate
from hydit.models.single_files import as_release, single_files, split_release
from hydit.weights.download import cached_snapshot, folder_for


class Offer(NamedTuple):
    name: str
    family: Family
    path: Path
    lacks: tuple[str, ...] = ()
    """It can run if this is empty."""


def _layouts() -> list[Layout]:
    return [layout for family in every_family() for layout in family.layouts]


def _folders(models_dirs: ModelsDirs) -> Iterator[tuple[str, Path]]:
    for parent in (home(), *subfolders(models_dirs, PIPELINES)):
        folders = (path for path in sorted(parent.glob("[!.]*")) if path != home() / CUSTOMERS)
        yield from ((path.name, path) for path in folders if layout_of(path, _layouts()))
    for family in every_family():
        for repository in family.models.values():
            if snapshot := cached_snapshot(repository):
                yield repository, snapshot


def _folder_offer(name: str, root: Path) -> Offer:
    family = family_of_folder(root)
    layout = layout_of(root, family.layouts) or family.layouts[0]
    missing = layout.missing(root, None, with_dit=True)
    return Offer(name, family, root, tuple(dict.fromkeys(path.relative_to(root).parts[0] for path in missing)))


def offers(models_dirs: ModelsDirs) -> list[Offer]:
    """Return the models in hydit's home, in Hugging Face's cache and in these folders. Other families are left out."""
    found = []
    for name, root in _folders(models_dirs):
        with suppress(InputError):
            found.append(_folder_offer(name, root))
    for name, family, file in single_files(models_dirs):
        lacks = family.lacks(file)
        releases = () if lacks else family.possible_releases(file)
        names = [as_release(name, release) for release in releases] if len(releases) > 1 else [name]
        found += [Offer(one, family, file.path, lacks) for one in names]
    return list({offer.name: offer for offer in reversed(found)}.values())[::-1]


def first_at_hand(models_dirs: ModelsDirs) -> Path | None:
    """Someone who gives folders and names no model means one of theirs, rather than a download of the default."""
    if not models_dirs:
        return None
    with suppress(InputError):
        locate(fetch=False)
        return None
    return next((file.path for _, family, file in single_files(models_dirs) if not family.lacks(file)), None)


class CheckpointIndex:
    def __init__(self, files: ModelFiles, started_as: str = "") -> None:
        """A DiT in t2i/checkpoints goes with the encoders and VAE of `files`, which also answer to `started_as`."""
        self._files = files
        self._started_as = started_as

    def _own_dits(self) -> dict[str, Path]:
        folders = (CHECKPOINTS, *(layout.dit for layout in _layouts() if not layout.is_diffusers))
        places = (root / folder for folder in folders for root in (self._files.root, home()))
        files = (path for place in places for path in sorted(place.glob("[!.]*")) if path.suffix in SUFFIXES)
        adapters = {file for adapter in self._files.family.adapters.values() for file in adapter.files}
        return {path.name: path for path in files if path.name not in adapters}

    def _paths(self) -> dict[str, Path]:
        whole = {offer.name: offer.path for offer in offers(self._files.models_dirs) if not offer.lacks}
        return whole | self._own_dits()

    def names(self) -> list[str]:
        """Return those that can run. The first is that of `files`."""
        own = [real_path(self._files.dit)]
        if self._files.own_dit:
            own += [self._files.root.resolve()]
        others = [name for name, path in self._paths().items() if path.resolve() not in own]
        return list(dict.fromkeys([self._files.name, *others]))

    def listed_as(self, name: str) -> str | None:
        """Return which of `names` this is. A release also answers to its short name, and a DiT to its file's."""
        names = self.names()
        if name in names:
            return name
        if name and name == self._started_as:
            return self._files.name
        family = family_of_release(name)
        repository = family and family.models.get(name, name)
        releases = (repository, folder_for(repository, home()).name) if repository else ()
        return next((one for one in releases if one in names), None) or self.name_of_file(name)

    def families(self) -> list[Family]:
        """Return those of the models that can run."""
        others = (offer.family for offer in offers(self._files.models_dirs) if not offer.lacks)
        return list(dict.fromkeys([self._files.family, *others]))

    def unavailable(self) -> list[Offer]:
        return [offer for offer in offers(self._files.models_dirs) if offer.lacks]

    def files(self, name: str | None) -> ModelFiles:
        if name is None or name == self._files.name:
            return self._files
        models_dirs = self._files.models_dirs
        path = self._paths().get(name)
        if path is None:
            listed = self.listed_as(name) or name
            require_choice(Message("the checkpoint"), listed, self.names())
            return self.files(listed)
        if name in self._own_dits():
            return locate(self._files.root, path, fetch=False, dit_only=self._files.dit_only, models_dirs=models_dirs)
        _, release = split_release(name)
        return locate(as_release(str(path), release), fetch=not path.is_dir(), models_dirs=models_dirs)

    def name_of(self, model: str) -> str | None:
        """Return the checkpoint whose pictures record this `ModelFiles.name`."""
        paths = self._paths()
        for name in self.names():
            path = paths.get(name)
            with suppress(InputError):
                if (path is None or path.is_dir() or path.name in model) and self.files(name).name == model:
                    return name
        return None

    def name_of_file(self, name: str) -> str | None:
        """Return the checkpoint that another program's picture names by its file, if that is one alone."""
        files = [path.resolve() for path in named_files(self._files.models_dirs, DITS).every_match(name)]
        if files == [real_path(self._files.dit)]:
            return self._files.name
        names = [known for known, path in self._paths().items() if [path.resolve()] == files]
        return names[0] if len(names) == 1 else None
