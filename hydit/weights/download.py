"""Fetching models and adapters from the Hugging Face hub into a plain folder."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

from hydit.catalog import FAMILIES, every_family, family_of_folder
from hydit.catalog.configs import Card, ModelFolder
from hydit.catalog.family import Family
from hydit.catalog.layout import MODEL_INDEX, Layout
from hydit.errors import HyditError, InputError, first_line

log = logging.getLogger(__name__)


def folder_for(repository: str, parent: Path) -> Path:
    owner, _, name = repository.partition("/")
    is_release = any(owner == entry.owner for entry in FAMILIES.values())
    return parent / (name if is_release else f"{owner}--{name}")


def cached_snapshot(repository: str) -> Path | None:
    """Return the folder in which Hugging Face's own cache has a model, or a part of it. Nothing connects."""
    from huggingface_hub import try_to_load_from_cache

    layouts = (layout for family in every_family() for layout in family.layouts)
    for name in dict.fromkeys([MODEL_INDEX, *(f"{layout.vae}/config.json" for layout in layouts)]):
        file = try_to_load_from_cache(repository, name)
        if isinstance(file, str):
            return Path(file).parents[name.count("/")]
    return None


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
            causes = (error, error.__cause__)
            statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
            if any(isinstance(cause, GatedRepoError) for cause in causes):
                raise InputError(
                    f"{self.id} is gated. Accept its terms at https://huggingface.co/{self.id}, run `hf auth login` "
                    "with that account, and then run this again"
                ) from error
            if HTTPStatus.FORBIDDEN in statuses:
                raise InputError(
                    f"the hub refuses {self.id} to you (403). If it is gated, accept its terms at "
                    f"https://huggingface.co/{self.id}, and run `hf auth login` with a token that may read gated "
                    "repositories"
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

    def fetch(
        self,
        family: Family,
        wanted: Iterable[str],
        folder: Path,
        card: Card | None = None,
        after_configs: Callable[[], None] = lambda: None,
    ) -> None:
        """Run again, it keeps the whole files. huggingface-hub starts an unfinished one from its beginning.

        `after_configs` may refuse the model by raising, before any weights are fetched.
        """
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

        def get(some: list[str]) -> None:
            if some:
                with self._failing_as(HyditError, "the download stopped", *notes):
                    snapshot_download(self.id, revision=self._revision, local_dir=folder, allow_patterns=some)

        configs = [name for name in names if name.endswith(("config.json", MODEL_INDEX))]
        get(configs)
        after_configs()
        get([name for name in names if name not in configs])


def download(
    repository: str,
    folder: Path,
    load_key: str | None = None,
    dit: Path | None = None,
    before_download: Callable[[Family], None] | None = None,
    adjust: Callable[[Layout], Layout] = lambda layout: layout,
) -> None:
    """Fetch the files of a model that hydit reads and `folder` lacks.

    A `dit` of the user's takes the place of its own. `before_download` may refuse the model by raising, and `adjust`
    may leave some weights out of its layout.
    """
    with_dit = dit is None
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
    card = Card(repository=repository)
    files = ModelFolder(folder, layout, dit or folder / layout.dit_choices(load_key)[0], load_key, with_dit, card)
    source.fetch(family, layout.pick(listing, load_key, with_dit), folder, card, partial(family.require_configs, files))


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
