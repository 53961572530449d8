"""The files below a folder. Asking again costs a look at each sub-folder, however many files there are."""

import os
import time
from contextlib import suppress
from pathlib import Path

MAX_AGE = 30.0  # Seconds. On FAT and on some network drives, a folder's time does not follow its entries.
TICK = 2.0  # Seconds, of the coarsest clock of a file system. A second change within one leaves no trace.


def _modified(folder: Path) -> float | None:
    try:
        return folder.stat().st_mtime
    except OSError:
        return None


class Listing:
    def __init__(self, folder: Path, barred: Path | None) -> None:
        """Links are followed, but not into `barred`. Each folder is entered once. Hidden entries are left out."""
        self._barred = barred and barred.resolve()
        self.folder = folder
        self.files: dict[Path, tuple[int, int]] = {}
        """The size of each file, and when it was modified."""
        self._made = time.time()
        self._folders: dict[Path, float | None] = {}
        self._add(folder, entered=set())

    def _is_barred(self, path: str) -> bool:
        return self._barred is not None and Path(os.path.realpath(path)).is_relative_to(self._barred)

    def _add(self, folder: Path, entered: set[str]) -> None:
        self._folders[folder] = _modified(folder)
        place = os.path.realpath(folder)
        if place in entered or self._is_barred(place):
            return
        entered.add(place)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name)):
                if not entry.name.startswith("."):
                    self._add_entry(entry, entered)

    def _add_entry(self, entry: os.DirEntry[str], entered: set[str]) -> None:
        with suppress(OSError):  # A link may lead nowhere.
            if entry.is_dir():
                self._add(Path(entry.path), entered)
            elif not (entry.is_symlink() and self._is_barred(entry.path)):
                status = entry.stat()
                self.files[Path(entry.path)] = (status.st_size, status.st_mtime_ns)

    @property
    def is_current(self) -> bool:
        if time.time() > self._made + MAX_AGE:
            return False
        return all(
            _modified(folder) == then and abs(self._made - (then or 0)) > TICK for folder, then in self._folders.items()
        )


_listings: dict[tuple[Path, Path | None], Listing] = {}


def listing_of(folder: Path, barred: Path | None = None) -> Listing:
    """Return the same object for as long as the folder holds the same files."""
    folder = folder.absolute()
    known = _listings.get((folder, barred))
    if known and known.is_current:
        return known
    fresh = Listing(folder, barred)
    if known and known.files == fresh.files:
        vars(known).update(vars(fresh))
        return known
    _listings[folder, barred] = fresh
    return fresh
