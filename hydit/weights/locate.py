"""From what the user named, a folder or a hub id, to a complete set of local files."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hydit.errors import InputError, require_choice
from hydit.host.files import user_path
from hydit.request.defaults import Defaults
from hydit.weights.card import Card
from hydit.weights.catalogue import DEFAULT_REPOSITORY, MODELS, OWNER
from hydit.weights.download import download, folder_for
from hydit.weights.layout import DIFFUSERS, LOAD_KEYS, Layout, find_dit, first_file, layout_of

if TYPE_CHECKING:
    from hydit.weights.checkpoint import Checkpoint

DEFAULT_ROOT = Path("ckpts")
DEMO_ROOT = Path(__file__).parents[1] / "demo_model"


class NotDownloadedError(InputError):
    """A hub model that would be fetched on first use."""


@dataclass(frozen=True)
class ModelFiles:
    root: Path
    layout: Layout
    dit: Path
    load_key: str | None
    own_dit: bool
    """False when the DiT comes from elsewhere, so that the folder's steps and schedule do not describe it."""
    card: Card

    @property
    def vae(self) -> Path:
        return self.root / self.layout.vae

    def read_checkpoint(self) -> "Checkpoint":
        from hydit.weights.checkpoint import read_checkpoint  # It imports PyTorch.

        return read_checkpoint(self.dit, self.load_key)

    @property
    def defaults(self) -> Defaults:
        origin = self.card.repository or str(self.root.resolve())
        return self.card.resolve(distilled=self.own_dit and "diffusers-distilled" in origin.lower())

    @property
    def name(self) -> str:
        """Says which weights these are, without the user's folders."""
        model = self.card.repository or self.root.resolve().name
        return model if self.own_dit and self.layout is DIFFUSERS else f"{model}/{self.dit.name}"


def _folder_and_repository(model_root: str | Path) -> tuple[Path, str | None]:
    """The repository is None for a folder of the user's, which is never downloaded into unasked."""
    root = user_path(model_root)
    if layout_of(root):
        return root, None
    if root.name == "t2i" and layout_of(root.parent):
        return root.parent, None
    if root.resolve() == DEFAULT_ROOT.resolve():
        return folder_for(DEFAULT_REPOSITORY, root), DEFAULT_REPOSITORY
    if str(model_root) in MODELS:
        repository = MODELS[str(model_root)]
        return folder_for(repository, DEFAULT_ROOT), repository
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(model_root)) and not root.parent.exists():
        return folder_for(str(model_root), DEFAULT_ROOT), str(model_root)
    raise InputError(
        f"--model-root {model_root} {'holds no model' if root.exists() else 'does not exist'}; give a folder with "
        f"t2i/ or transformer/ in it, or a hub id such as {DEFAULT_REPOSITORY}. A single file goes to --dit-weight"
    )


def locate(
    model_root: str | Path = DEFAULT_ROOT,
    dit_weight: str | Path | None = None,
    load_key: str | None = None,
    fetch: bool = True,
    before_download: Callable[[], None] | None = None,
) -> ModelFiles:
    """Makes a connection only if `fetch` is set and a hub model is not yet whole on disk."""
    if load_key is not None:
        require_choice("--load-key", load_key, LOAD_KEYS)
    dit = find_dit(user_path(dit_weight), load_key) if dit_weight else None
    root, repository = _folder_and_repository(model_root)
    layout = layout_of(root)
    if repository and fetch and (layout is None or layout.missing(root, load_key, with_dit=not dit)):
        if before_download:
            before_download()
        download(repository, root, load_key, with_dit=not dit)
        layout = layout_of(root)
    if layout is None:
        raise NotDownloadedError(f"there are no weights in {root} yet. Get them with: hydit download {repository}")

    card = Card.read(root)
    missing = layout.missing(root, load_key, with_dit=not dit)
    if missing:
        listing = "".join(f"  {path}\n" for path in missing)
        raise InputError(f"the model lacks these files:\n{listing}{_remedy(root, layout, card, load_key, missing)}")
    own = first_file(root, layout.dit_choices(load_key))
    if layout is DIFFUSERS and load_key not in (None, "ema") and not dit:
        distilled = "distilled" in (card.repository or root.name).lower()
        if not (load_key == "distill" and distilled):
            raise InputError(f"--load-key {load_key} chooses among upstream's files, but {root} has one DiT; drop it")
    chosen = dit or own
    assert chosen is not None
    return ModelFiles(root, layout, chosen, load_key, dit is None, card)


def _remedy(root: Path, layout: Layout, card: Card, load_key: str | None, missing: list[Path]) -> str:
    repository = card.repository or (DEFAULT_REPOSITORY if layout is DIFFUSERS else f"{OWNER}/HunyuanDiT-v1.2")
    command = f"hydit download {repository} --to {shlex.quote(str(root))}"
    if load_key == "module":
        command += " --load-key module"
    lacks_distilled_dit = any(path.name == "pytorch_model_distill.pt" for path in missing)
    lines = []
    if len(missing) > 1 or not lacks_distilled_dit:
        lines.append(f"Get them with: {command}")
    if lacks_distilled_dit:
        target = shlex.quote(str(root / layout.dit))
        lines.append(f"Get the DiT with: hf download {OWNER}/Distillation-v1.2 {missing[0].name} --local-dir {target}")
    if not card.repository:
        lines.append("If the folder holds another release, name that release's repository instead.")
    return "\n".join(lines)
