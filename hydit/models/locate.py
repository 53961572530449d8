"""From what the user named, a folder or a hub id, to a complete set of local files.

With a text encoder or a VAE in a file of its own, as ComfyUI keeps them, the model is read as a folder of links.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hydit.errors import InputError, require_choice
from hydit.families import every_family, family_named, family_of_folder, family_of_tensors
from hydit.families.protocol import Family
from hydit.host.files import HOME_VARIABLE, LOCAL_HOME, home, require_writable, stamp, user_path
from hydit.host.records import digest_of
from hydit.messages import Message
from hydit.request.features import Defaults
from hydit.request.settings import FlowSchedule, Schedule
from hydit.weights.configs import Card, SchedulerConfig
from hydit.weights.download import NotDownloadedError, download, folder_for
from hydit.weights.layout import (
    DIFFUSERS_DIT,
    LOAD_KEYS,
    SCHEDULER,
    Layout,
    find_dit,
    first_file,
    is_gguf,
    is_safetensors,
    layout_of,
    require_not_dangling,
    require_whole,
    tensor_names,
)

if TYPE_CHECKING:
    from hydit.weights.checkpoint import Checkpoint

LINKED_MODELS = ".single-files"
"""The folder in hydit's home that holds folders of links."""


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    if path.is_symlink() and not path.exists():
        path.unlink()
    with suppress(FileExistsError):
        path.symlink_to(target.absolute())


def _checked(flag: str, name: str | Path | None) -> Path | None:
    if name is None:
        return None
    path = user_path(name).absolute()
    require_not_dangling(path)
    if path.is_file():
        require_whole(path)
    if not path.is_file() or not (is_gguf(path) or is_safetensors(path)):
        raise InputError("{flag} is {name}; give a .safetensors or .gguf file", flag=flag, name=name)
    return path


class ComponentFiles(NamedTuple):
    text_encoder: Path | None = None
    vae: Path | None = None

    @classmethod
    def of(cls, text_encoder: str | Path | None, vae: str | Path | None) -> "ComponentFiles":
        return cls(_checked("--text-encoder-weight", text_encoder), _checked("--vae-weight", vae))

    def _by_folder(self, layout: Layout) -> dict[str, Path]:
        if self.text_encoder and len(layout.encoders) > 1:
            raise InputError("this model has two text encoders, so it takes no --text-encoder-weight; drop that")
        files = {layout.encoders[0]: self.text_encoder, layout.vae: self.vae}
        return {folder: file for folder, file in files.items() if file}

    def spared(self, layout: Layout) -> Layout:
        """Return the layout without the weights that these files take the place of."""
        return replace(layout, without_weights=tuple(self._by_folder(layout)))

    def linked_root(self, root: Path, layout: Layout) -> Path:
        """Return a folder that is like `root`, with these files in it."""
        files = self._by_folder(layout)
        if not files:
            return root
        if not layout.is_diffusers:
            raise InputError(
                "--vae-weight needs a model in diffusers' layout, and {root} is not; give another", root=root
            )
        root = root.resolve()
        linked = home() / LINKED_MODELS / digest_of(root, [*files], [*map(stamp, files.values())]) / root.name
        targets = {entry.name: entry for entry in root.glob("[!.]*") if entry.name not in files}
        for folder, file in files.items():
            targets[f"{folder}/config.json"] = root / folder / "config.json"
            targets[layout.weight_choices(folder)[0]] = file
        for name, target in targets.items():
            if not (linked / name).exists():
                require_writable(linked, HOME_VARIABLE)
                link(linked / name, target)
        return linked


DEFAULT_ROOT = Path(LOCAL_HOME)
"""As a default argument, this very object stands for `home()`."""
DEMO_ROOT = Path(__file__).parents[1] / "demo_model"


def _require_family(dit: Path, found: Family, root: object, family: Family) -> None:
    if found != family:
        names = " or ".join(list(found.models)[:2])
        raise InputError(
            "{dit} is a {found}, and {root} is not; give its own --model-root, such as {names}",
            dit=dit,
            found=found.name,
            root=root,
            names=names,
        )


@dataclass(frozen=True)
class ModelFiles:
    family: Family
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

        checkpoint = read_checkpoint(self.dit, self.load_key, self.family)
        _require_family(self.dit, checkpoint.family, self.root, self.family)
        return checkpoint

    def schedule(self, checkpoint: "Checkpoint", overrides: Mapping[str, Any]) -> Schedule | FlowSchedule:
        """Return the noise schedule: that of the checkpoint, then of the folder's scheduler, then `overrides`."""
        kind = FlowSchedule if self.family.is_flow_matching else Schedule
        names = [field.name for field in fields(kind)]
        for name in overrides.keys() - names:
            raise InputError(
                "{family}'s noise schedule has no {name}; leave it out", family=self.family.name, name=name
            )
        stated = {**checkpoint.schedule, **self.family.schedule_of(self), **overrides}
        if "shift" in overrides and "use_dynamic_shifting" not in overrides:
            stated["use_dynamic_shifting"] = False  # It would leave the user's shift without effect.
        return kind(**{name: value for name, value in stated.items() if name in names})

    @property
    def scheduler_config(self) -> SchedulerConfig:
        """The config of the folder which the DiT belongs to. It is empty if there is none."""
        folder = self.root if self.own_dit else self.dit.parent.parent
        is_its_own = self.own_dit or self.dit.parent.name == DIFFUSERS_DIT
        path = folder / SCHEDULER
        if not (is_its_own and path.is_file()):
            return SchedulerConfig()
        return SchedulerConfig.read(path, self.family.is_flow_matching)

    @property
    def defaults(self) -> Defaults:
        usual = self.family.defaults_of(self)
        sampler = self.scheduler_config.sampler or usual.sampler
        return replace(replace(usual, sampler=sampler), **self.card.own_defaults())

    @property
    def name(self) -> str:
        """This says which weights these are, without the user's folders."""
        model = self.card.repository or self.root.resolve().name
        return model if self.own_dit and self.layout.is_diffusers else f"{model}/{self.dit.name}"


def _layout_in(root: Path) -> Layout | None:
    return layout_of(root, family_of_folder(root).layouts)


def _folder_and_repository(model_root: str | Path, fetch: bool) -> tuple[Path, str | None]:
    """The repository is None for a folder of the user's, which is never downloaded into unasked."""
    root = user_path(home() if model_root is DEFAULT_ROOT else model_root)
    name = str(model_root)
    if root.is_file():
        return family_of_tensors(tensor_names(root), root).folder_for_single_file(root, fetch), None
    if _layout_in(root):
        return root, None
    if root.name == "t2i" and _layout_in(root.parent):
        return root.parent, None
    usual = next(iter(family_named(None).models.values()))
    if root.resolve() in (home().resolve(), LOCAL_HOME.resolve()):
        return folder_for(usual, root), usual
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not root.parent.exists():
        return folder_for(name, home()), name
    for family in every_family():
        if name in family.models:
            return folder_for(family.models[name], home()), family.models[name]
    raise InputError(
        "--model-root {model_root} {fault}; give a folder with t2i/ or transformer/ in it, ComfyUI's "
        "single file, or a hub id such as {usual}",
        model_root=model_root,
        fault=Message("holds no model") if root.exists() else Message("does not exist"),
        usual=usual,
    )


def family_of_release(name: str | Path) -> Family | None:
    """Return the family that has a release of this short name or hub id."""
    return next((one for one in every_family() if str(name) in (*one.models, *one.models.values())), None)


def locate_dit(path: str | Path, load_key: str | None = None) -> Path:
    """Return the file of a DiT that the user named by itself, or by a folder that holds it."""
    path = user_path(path)
    return find_dit(path, load_key, family_of_folder(path).layouts)


def locate(
    model_root: str | Path = DEFAULT_ROOT,
    dit_weight: str | Path | None = None,
    load_key: str | None = None,
    fetch: bool = True,
    before_download: Callable[[Family], None] | None = None,
    text_encoder_weight: str | Path | None = None,
    vae_weight: str | Path | None = None,
) -> ModelFiles:
    """Return a model's files. It connects only if `fetch` is set and a hub model is not yet whole on disk."""
    if load_key is not None:
        require_choice("--load-key", load_key, LOAD_KEYS)
    dit = locate_dit(dit_weight, load_key) if dit_weight else None
    components = ComponentFiles.of(text_encoder_weight, vae_weight)
    root, repository = _folder_and_repository(model_root, fetch)

    def require_dit_of(family: Family) -> None:
        if dit:
            _require_family(dit, family_of_tensors(tensor_names(dit), dit, family), repository or root, family)

    def check(family: Family) -> None:
        require_dit_of(family)
        if before_download:
            before_download(family)

    layout = _layout_in(root)
    if repository and fetch and (layout is None or components.spared(layout).missing(root, load_key, not dit)):
        download(repository, root, load_key, not dit, check, components.spared)
        layout = _layout_in(root)
    if layout is None:
        raise NotDownloadedError(
            "there are no weights in {root} yet. Get them with: hydit download {repository}",
            root=root,
            repository=repository,
        )

    require_dit_of(family_of_folder(root))
    if not components.spared(layout).missing(root, load_key, with_dit=not dit):
        root = components.linked_root(root, layout)
    choices = layout.dit_choices(load_key)
    chosen = dit or first_file(root, choices) or root / choices[0]
    files = ModelFiles(family_of_folder(root), root, layout, chosen, load_key, dit is None, Card.read(root))
    missing = components.spared(layout).missing(root, load_key, with_dit=not dit)
    for path in missing:
        require_not_dangling(path)
    if missing:
        listing = "".join(f"  {path}\n" for path in missing)
        raise InputError(
            "the model lacks these files:\n{listing}{advice}",
            listing=listing,
            advice=files.family.how_to_fetch(files, missing),
        )
    for path in layout.files(root, load_key, with_dit=not dit):
        require_whole(path)
    if layout.is_diffusers and load_key not in (None, "ema") and not dit:
        is_distilled = "distilled" in (files.card.repository or root.name).lower()
        if not (load_key == "distill" and is_distilled):
            raise InputError(
                "--load-key {load_key} chooses among upstream's files, but {root} has one DiT; drop it",
                load_key=load_key,
                root=root,
            )
    return files
