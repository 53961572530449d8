"""ComfyUI's single file as a diffusers folder: configs, and links to the file, so that no weights are copied."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydit.errors import InputError
from hydit.host.files import require_writable, stamp, write_atomically
from hydit.host.home import HOME_VARIABLE, home
from hydit.weights import single_file
from hydit.weights.catalogue import DEFAULT_REPOSITORY
from hydit.weights.completeness import require_whole
from hydit.weights.download import NotDownloadedError, download_component, folder_for
from hydit.weights.layout import DIFFUSERS, DIFFUSERS_WEIGHTS, ENCODER_WEIGHTS, UPSTREAM, Layout

log = logging.getLogger(__name__)

RELEASED_HEAD_SIZE = 64  # Of both encoders.


def folder_for_single_file(path: Path, fetch: bool) -> Path:
    """It has the file's name. What the file lacks is linked from the default model, and only that is fetched."""
    require_whole(path)
    if not single_file.packed_components(path):
        raise InputError(
            f"--model-root {path} is a file with no text encoders or VAE in it. A DiT alone goes to --dit-weight"
        )
    path = path.absolute()
    key = hashlib.sha256(repr(stamp(path)).encode()).hexdigest()[:16]
    root = home() / ".single-files" / key / path.name
    if DIFFUSERS.missing(root, None, with_dit=True):
        require_writable(root, HOME_VARIABLE)
        try:
            _describe(path, root)
        except (KeyError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"{path} lacks part of an encoder or of the VAE ({error}); download it again") from error
        _borrow_the_rest(root, path, fetch)
    return root


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(exist_ok=True)
    if link.is_symlink() and not link.exists():
        link.unlink()
    with suppress(FileExistsError):
        link.symlink_to(target.absolute())


def _describe(path: Path, root: Path) -> None:
    shapes = single_file.packed_shapes(path)
    bert = single_file.under(single_file.BERT_PREFIX, shapes)
    t5 = single_file.under(single_file.T5_PREFIX, shapes)
    vae = single_file.under(single_file.VAE_PREFIX, shapes)

    def add(folder: str, config: dict[str, Any], weights: str) -> None:
        write_atomically(root / folder / "config.json", json.dumps(config, indent=1).encode())
        _link(root / folder / weights, path)

    head_size = RELEASED_HEAD_SIZE
    if t5:
        config = single_file.t5_config(t5)
        head_size = config["d_kv"]
        add(DIFFUSERS.t5, config, ENCODER_WEIGHTS[0])
    if bert:
        add(DIFFUSERS.bert, single_file.bert_config(bert, head_size), ENCODER_WEIGHTS[0])
    if vae:
        add(DIFFUSERS.vae, single_file.vae_config(vae), DIFFUSERS_WEIGHTS[0])
    if single_file.SENTENCEPIECE in shapes:
        write_atomically(root / DIFFUSERS.t5_tokenizer / "spiece.model", single_file.sentencepiece_model(path))
    _link(root / DIFFUSERS.dit / DIFFUSERS_WEIGHTS[0], path)


def _borrow_the_rest(root: Path, path: Path, fetch: bool) -> None:
    lacking = {file.relative_to(root).parts[0] for file in DIFFUSERS.missing(root, None, with_dit=True)}
    for component in ("bert", "bert_tokenizer", "t5", "t5_tokenizer", "vae"):
        if getattr(DIFFUSERS, component) in lacking:
            _link(root / getattr(DIFFUSERS, component), _default_component(component, path, fetch))


def _is_complete(layout: Layout, root: Path, component: str) -> bool:
    folder = root / getattr(layout, component)
    return all(file.parent != folder for file in layout.missing(root, None, with_dit=False))


def _default_component(component: str, path: Path, fetch: bool) -> Path:
    """`component` is a field of `Layout`."""
    if _is_complete(UPSTREAM, home(), component):
        return home() / getattr(UPSTREAM, component)
    default = folder_for(DEFAULT_REPOSITORY, home())
    folder = getattr(DIFFUSERS, component)
    if not _is_complete(DIFFUSERS, default, component):
        if not fetch:
            raise NotDownloadedError(f"{path} has no {folder}, which the first run fetches from {DEFAULT_REPOSITORY}")
        log.info("%s has no %s, so that of the default model is fetched.", path.name, folder)
        download_component(DEFAULT_REPOSITORY, default, folder)
    return default / folder
