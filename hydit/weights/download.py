"""Fetching a model from the Hugging Face hub into a plain folder."""

import logging
import shutil
from pathlib import Path

from hydit.errors import HyditError, InputError
from hydit.weights.card import Card
from hydit.weights.layout import DIFFUSERS, UPSTREAM

log = logging.getLogger(__name__)

OWNER = "Tencent-Hunyuan"
DEFAULT_REPOSITORY = f"{OWNER}/HunyuanDiT-v1.2-Diffusers-Distilled"
LICENCE = (
    "HunyuanDiT's weights are under the Tencent Hunyuan Community License, which does not apply in the European "
    f"Union and restricts some uses. Read it before you use them: https://huggingface.co/{OWNER}/HunyuanDiT"
)


def folder_for(repository: str, parent: Path) -> Path:
    return parent / repository.removeprefix(f"{OWNER}/").replace("/", "--")


def download(repository: str, folder: Path, load_key: str | None = None, with_dit: bool = True) -> None:
    """Fetch the files that hydit reads and `folder` lacks. Run again, it carries on from where it stopped."""
    from huggingface_hub import HfApi, snapshot_download

    remedy = f"Check the name, the network and HF_ENDPOINT, then run: hydit download {repository}"
    try:
        info = HfApi().model_info(repository, files_metadata=True, timeout=30)
    except Exception as error:  # The hub's errors and those of its HTTP client share no base class.
        raise InputError(f"cannot list {repository} on the hub ({_first_line(error)}). {remedy}") from error

    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    layout = UPSTREAM if any(name.startswith("t2i/") for name in sizes) else DIFFUSERS
    if absent := [choices[0] for choices in layout.needs(load_key, with_dit) if sizes.keys().isdisjoint(choices)]:
        raise InputError(f"{repository} is not a whole HunyuanDiT: it lacks {', '.join(absent)}")
    names = [name for name in layout.pick(sizes, load_key, with_dit) if not (folder / name).is_file()]
    size = sum(sizes[name] for name in names)
    log.info("Downloading %s to %s: %d files, %.2f GB.\n%s", repository, folder, len(names), size / 1e9, LICENCE)

    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(f"the download needs {size / 1e9:.1f} GB and {folder} has {free / 1e9:.1f} GB free; make room")
    Card(repository=repository).write(folder)
    try:
        if names:
            snapshot_download(repository, revision=info.sha, local_dir=folder, allow_patterns=names)
    except Exception as error:
        raise HyditError(f"the download stopped ({_first_line(error)}). {remedy}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
