"""The DiTs in ComfyUI's folders: their families, and which release the user has said that each is."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hydit.catalog import FAMILIES, every_family, family_named, name_of_family
from hydit.catalog.family import Family, SingleFile
from hydit.catalog.layout import tensor_names
from hydit.errors import InputError, require_choice
from hydit.host.file_index import cached_digest, keep_digest, known_digest
from hydit.host.stamps import stamps
from hydit.messages import Message
from hydit.models.folders import DITS, ModelsDirs, named_files

_AS = " as "


class UnknownReleaseError(InputError):
    """Nothing tells which of its family's releases a DiT is. A command may ask, and go on."""

    path: Path
    family: Family
    releases: Sequence[str]
    """Those that it may be."""


def as_release(name: str, release: str | None) -> str:
    """Return the name of a DiT that is sampled as this release, whatever is remembered of it."""
    return f"{name}{_AS}{release}" if release else name


def split_release(name: str) -> tuple[str, str | None]:
    bare, found, release = name.rpartition(_AS)
    return (bare, release) if found and any(release in family.models for family in every_family()) else (name, None)


def remember_release(path: Path, family: Family, release: str) -> None:
    """This holds until the file changes."""
    require_choice(Message("the release"), release, family.models)
    keep_digest("release", stamps([path.resolve()]), release)


def remembered_release(path: Path) -> str | None:
    return known_digest("release", stamps([path.resolve()]))


def family_of_dit(path: Path) -> Family | None:
    """Return None for a file of any other model. A file's header is read once."""
    name = cached_digest(
        f"family among {', '.join(FAMILIES)}", [path], lambda: name_of_family(tensor_names(path)) or "-"
    )
    return family_named(name) if name in FAMILIES else None


def single_files(models_dirs: ModelsDirs) -> Iterator[tuple[str, Family, SingleFile]]:
    """Yield each DiT of hydit's families in these folders, with its name."""
    for name, path in named_files(models_dirs, DITS).by_name.items():
        try:
            family = family_of_dit(path)
            if family is None:
                continue
            family.require_runnable(path)
        except (OSError, InputError):  # It may also be on its way in or out.
            continue
        yield name, family, SingleFile(path, models_dirs)
