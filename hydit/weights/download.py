"""Fetching models and adapters from the Hugging Face hub into a plain folder."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from hydit.catalog import FAMILIES, every_family, family_of_folder
from hydit.catalog.configs import Card
from hydit.catalog.family import Family
from hydit.catalog.layout import Layout
from hydit.errors import HyditError, InputError, first_line

log = logging.getLogger(__name__)


def folder_for(repository: str, parent: Path) -> Path:
    owner, _, name = repository.partition("/")
    is_release = any(owner == entry.owner for entry in FAMILIES.values())
    return parent / (name if is_release else f"{owner}--{name}")


class _Repository:
    def __init__(self, repository: str, name: str) -> None:
        """`name` is what the user called it."""
        from huggingface_hub import HfApi

        self.id = repository
        self._remedy = f"Check the name, the network and HF_ENDPOINT, then run: hydit download {name}"
        with self._failing_as(InputError, f"cannot list {repository} on the hub"):
            info = HfApi().model_info(repository, files_metadata=True, timeout=30)
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        self._revision = info.sha

    @contextmanager
    def _failing_as(self, kind: type[HyditError], failure: str, *notes: str) -> Iterator[None]:
        from huggingface_hub.errors import GatedRepoError

        try:
            yield
        except Exception as error:  # The hub's errors and those of its HTTP client share no base class.
            if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
                raise InputError(
                    f"{self.id} is gated. Accept its terms at https://huggingface.co/{self.id}, run `hf auth login` "
                    "with that account, and then run this again"
                ) from error
            raise kind("\n".join([f"{failure} ({first_line(error)}). {self._remedy}", *notes])) from error

    def family(self) -> Family:
        """Return the family that its model_index.json names, which is all that this fetches."""
        from huggingface_hub import hf_hub_download

        with TemporaryDirectory() as folder:
            if "model_index.json" in self.sizes:
                with self._failing_as(HyditError, "the download stopped"):
                    hf_hub_download(self.id, "model_index.json", revision=self._revision, local_dir=folder)
            return family_of_folder(Path(folder), self.id)

    def fetch(self, family: Family, wanted: Iterable[str], folder: Path, card: Card | None = None) -> None:
        """Run again, it keeps the whole files. huggingface-hub starts an unfinished one from its beginning."""
        from huggingface_hub import snapshot_download

        names = [name for name in wanted if not (folder / name).is_file()]
        size = sum(self.sizes[name] for name in names) / 1e9
        log.info("Downloading %s to %s: %d files, %.2f GB.\n%s", self.id, folder, len(names), size, family.licence)
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free / 1e9
        if size > free:
            raise InputError(f"the download needs {size:.1f} GB and {folder} has {free:.1f} GB free; make room")
        if card:
            replace(Card.read(folder), repository=card.repository).write(folder)  # The user's defaults stay.
        notes = ["Whole files are kept, and an unfinished one starts again."]
        if os.environ.get("HF_ENDPOINT"):
            notes.append("Files in Xet storage can bypass a mirror. If so, set HF_HUB_DISABLE_XET=1.")
        if names:
            with self._failing_as(HyditError, "the download stopped", *notes):
                snapshot_download(self.id, revision=self._revision, local_dir=folder, allow_patterns=names)


def download(
    repository: str,
    folder: Path,
    load_key: str | None = None,
    with_dit: bool = True,
    before_download: Callable[[Family], None] | None = None,
    adjust: Callable[[Layout], Layout] = lambda layout: layout,
) -> None:
    """Fetch the files of a model that hydit reads and `folder` lacks.

    `before_download` may refuse the model by raising, and `adjust` may leave some weights out of its layout.
    """
    source = _Repository(repository, repository)
    released_by = (family for family in every_family() if repository in family.models.values())
    family = next(released_by, None) or source.family()
    if before_download:
        before_download(family)
    listing = source.sizes.keys()
    tops = {name.partition("/")[0] for name in listing}
    layout = next((one for one in reversed(family.layouts) if one.dit.partition("/")[0] in tops), family.layouts[0])
    layout = adjust(layout)
    absent = [choices[0] for choices in layout.needs(load_key, with_dit) if listing.isdisjoint(choices)]
    if absent:
        raise InputError(f"{repository} is not a whole {family.name}: it lacks {', '.join(absent)}")
    source.fetch(family, layout.pick(listing, load_key, with_dit), folder, Card(repository=repository))


def download_component(family: Family, repository: str, folder: Path, component: str) -> None:
    """Fetch one subfolder of a model in diffusers' layout."""
    source = _Repository(repository, repository)
    wanted = [name for name in family.layouts[0].pick(source.sizes, None, False) if name.startswith(f"{component}/")]
    source.fetch(family, wanted, folder, Card(repository=repository))


def download_adapter(family: Family, name: str, folder: Path) -> None:
    repository, files, *_ = family.adapters[name]
    if all((folder / file).is_file() for file in files):
        return
    source = _Repository(repository, name)
    absent = [file for file in files if file not in source.sizes]
    if absent:
        raise HyditError(f"{repository} no longer holds {', '.join(absent)}; fetch its files by hand into {folder}")
    source.fetch(family, files, folder)


class NotDownloadedError(InputError):
    """A hub model that would be fetched on first use."""
