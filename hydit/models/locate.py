"""From what the user named, a folder, a file or a hub id, to a complete set of local files."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hydit.catalog import every_family, family_named, family_of_folder, family_of_tensors
from hydit.catalog.configs import Card, ModelFolder
from hydit.catalog.family import Family, SingleFile
from hydit.catalog.layout import (
    CARD,
    DIFFUSERS_DIT,
    LOAD_KEYS,
    MODEL_INDEX,
    SCHEDULER,
    Layout,
    config_of,
    find_dit,
    first_file,
    layout_of,
    network_files,
    require_not_dangling,
    require_whole,
    tensor_names,
)
from hydit.errors import InputError, require_choice
from hydit.host.files import LOCAL_HOME, home, user_path
from hydit.host.records import read_json
from hydit.messages import Message
from hydit.models.component_files import ComponentFiles
from hydit.models.folders import (
    DITS,
    PIPELINES,
    TEXT_ENCODERS,
    VAES,
    ModelsDirs,
    checked_models_dirs,
    models_dir_of,
    path_or_named,
    subfolders,
)
from hydit.models.single_files import family_of_dit, remember_release, split_release
from hydit.request.features import Defaults, Features
from hydit.request.settings import FlowSchedule, Schedule
from hydit.weights.download import NotDownloadedError, cached_snapshot, download, folder_for

if TYPE_CHECKING:
    from hydit.weights.checkpoint import Checkpoint


DEFAULT_ROOT = Path(LOCAL_HOME)
"""As a default argument, this very object stands for `home()`."""
DEMO_ROOT = Path(__file__).parents[1] / "demo_model"
DEMOS = {"hunyuandit": DEMO_ROOT, "klein": DEMO_ROOT.with_name("demo_klein")}


def demo_root(demo: bool | str) -> Path:
    """True is the first of DEMOS."""
    if demo is True:
        return DEMO_ROOT
    require_choice(Message("the demo"), demo, DEMOS)
    return DEMOS[str(demo)]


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


class ModelParts(NamedTuple):
    """Every file that is read for a model. These decide its digests, and when it is loaded again."""

    dit: list[Path]
    text_encoders: list[Path]
    vae: list[Path]
    configs: list[Path]


@dataclass(frozen=True)
class ModelFiles(ModelFolder):
    family: Family
    dit_only: bool = False
    """Whether any text encoders and VAE in the DiT's file are left unread."""
    models_dirs: ModelsDirs = ()
    """ComfyUI's and Forge's folders, where its LoRAs and other models are looked for."""

    def parts(self) -> ModelParts:
        others = self.layout.files(self.root, self.load_key, with_dit=False)
        vae = [path for path in others if path.parent == self.vae]
        encoders = [path for path in others if path not in vae] + self.layout.tokenizer_settings(self.root)
        folders = dict.fromkeys([self.root, self.folder_of_dit or self.root])
        configs = [folder / name for folder in folders for name in (MODEL_INDEX, SCHEDULER, CARD)]
        return ModelParts(network_files(self.dit), encoders, vae, list(filter(Path.is_file, configs)))

    def located_again(self) -> "ModelFiles":
        """Return the model as its files are now. Its root already has links to any components that lie elsewhere."""
        dit = None if self.own_dit else self.dit
        files = locate(self.root, dit, self.load_key, fetch=False, dit_only=True)
        return replace(files, dit_only=self.dit_only, models_dirs=self.models_dirs)

    @property
    def vae(self) -> Path:
        return self.root / self.layout.vae

    def read_checkpoint(self) -> "Checkpoint":
        from hydit.weights.checkpoint import read_checkpoint  # It imports PyTorch.

        checkpoint = read_checkpoint(self.dit, self.load_key, self.family)
        _require_family(self.dit, checkpoint.family, self.root, self.family)
        usual_config = self.root / DIFFUSERS_DIT / "config.json"
        if not config_of(self.dit) and usual_config.is_file():
            checkpoint.require_blocks(usual_config, self.dit)
            return checkpoint.configured(read_json(usual_config))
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
    def features(self) -> Features:
        return self.family.features_of(self)

    @property
    def defaults(self) -> Defaults:
        usual = self.family.defaults_of(self)
        sampler = self.scheduler_config(self.family.is_flow_matching).sampler or usual.sampler
        return replace(replace(usual, sampler=sampler), **self.card.own_defaults())

    def offered(self, defaults: Defaults) -> Defaults:
        """Return its `defaults` with every size that the model is good at. This reads no file."""
        further = () if "sizes" in self.card.defaults else self.family.features.further_sizes
        return replace(defaults, sizes=defaults.sizes + further)

    @property
    def offered_defaults(self) -> Defaults:
        return self.offered(self.defaults)

    @property
    def name(self) -> str:
        """This says which weights these are, without the user's folders."""
        model = self.card.repository or self.root.resolve().name
        return model if self.own_dit and self.layout.is_diffusers else f"{model}/{self.dit.name}"


def _layout_in(root: Path) -> Layout | None:
    return layout_of(root, family_of_folder(root).layouts)


def is_default(model_root: str | Path) -> bool:
    """Return whether this leaves the choice to hydit: it is hydit's home, and that is no model's own folder."""
    root = user_path(home() if model_root is DEFAULT_ROOT else model_root)
    return root.resolve() in (home().resolve(), LOCAL_HOME.resolve()) and not _layout_in(root)


def _folder_and_repository(model_root: str | Path, models_dirs: ModelsDirs) -> tuple[Path, str | None]:
    """The repository is None for a folder of the user's, which is never downloaded into unasked."""
    root = user_path(home() if model_root is DEFAULT_ROOT else model_root)
    name = str(model_root)
    if _layout_in(root):
        return root, None
    if root.name == "t2i" and _layout_in(root.parent):
        return root.parent, None
    usual = next(iter(family_named(None).models.values()))
    if is_default(model_root):
        return folder_for(usual, root), usual
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not root.parent.exists():
        return folder_for(name, home()), name
    for family in every_family():
        if name in family.models:
            return folder_for(family.models[name], home()), family.models[name]
    for parent in (home(), *subfolders(models_dirs, PIPELINES)) if name == root.name else ():
        if _layout_in(parent / name):
            return parent / name, None
    raise InputError(
        "--model-root {model_root} {fault}; give a folder with t2i/ or transformer/ in it, ComfyUI's "
        "single file, a name from `hydit models`, or a hub id such as {usual}",
        model_root=model_root,
        fault=Message("holds no model") if root.exists() else Message("does not exist"),
        usual=usual,
    )


def _from_single_file(file: SingleFile, release: str | None, fetch: bool) -> Path:
    """A `release` that the user has given by itself is remembered."""
    family = family_of_tensors(tensor_names(file.path), file.path)
    if release:
        remember_release(file.path, family, release)
    return family.folder_for_single_file(file, fetch)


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
    dit_only: bool = False,
    models_dirs: str | Path | Iterable[str | Path] = (),
    release: str | None = None,
) -> ModelFiles:
    """Return a model's files. It connects only if `fetch` is set and a hub model is not yet whole on disk."""
    if load_key is not None:
        require_choice("--load-key", load_key, LOAD_KEYS)
    folders = checked_models_dirs(models_dirs)
    dit = locate_dit(path_or_named(dit_weight, folders, DITS), load_key).absolute() if dit_weight else None
    if dit and is_default(model_root) and family_of_dit(dit) not in (None, family_named(None)) and not config_of(dit):
        model_root, dit = dit, None  # The default model has nothing for it.
    name, sampled_as = split_release(str(model_root))
    chosen = user_path(path_or_named(name, folders, DITS)).absolute()
    folders = tuple(dict.fromkeys((*folders, *(models_dir_of(chosen) if chosen.is_file() else ()))))
    components = ComponentFiles.of(
        text_encoder_weight and path_or_named(text_encoder_weight, folders, TEXT_ENCODERS),
        vae_weight and path_or_named(vae_weight, folders, VAES),
        None if dit_only else dit,
    )
    if chosen.is_file():
        file = SingleFile(chosen, folders, components.text_encoder, components.vae, dit_only and not dit, sampled_as)
        root, repository = _from_single_file(file, release, fetch), None
    elif release:
        raise InputError(
            "--release is for a DiT that is chosen by itself, and {root} is none; drop it", root=model_root
        )
    else:
        root, repository = _folder_and_repository(model_root, folders)

    def is_whole(folder: Path) -> bool:
        layout = _layout_in(folder)
        return bool(layout and not components.spared(layout).missing(folder, load_key, with_dit=not dit))

    def require_parts_of(family: Family) -> None:
        if dit:
            _require_family(dit, family_of_tensors(tensor_names(dit), dit, family), repository or root, family)
        components.require_of(family)

    def check(family: Family) -> None:
        require_parts_of(family)
        if before_download:
            before_download(family)

    if repository and not is_whole(root):
        if (snapshot := cached_snapshot(repository)) and is_whole(snapshot):
            root = snapshot
        elif fetch:
            download(repository, root, load_key, dit, check, components.spared)
    layout = _layout_in(root)
    if layout is None:
        raise NotDownloadedError(
            "there are no weights in {root} yet. Get them with: hydit download {repository}",
            root=root,
            repository=repository,
        )

    require_parts_of(family_of_folder(root))
    if is_whole(root):
        root = components.linked_root(root, layout)
    root = root.absolute()
    choices = layout.dit_choices(load_key)
    own = first_file(root, choices) or root / choices[0]
    family = family_of_folder(root)
    files = ModelFiles(root, layout, dit or own, load_key, dit is None, Card.read(root), family, dit_only, folders)
    _require_complete(files, components.spared(layout))
    family.require_release(files)
    return files


def _require_complete(files: ModelFiles, needed: Layout) -> None:
    root = files.root
    load_key = files.load_key
    missing = needed.missing(root, load_key, with_dit=files.own_dit)
    for path in missing:
        require_not_dangling(path)
    if missing:
        listing = "".join(f"  {path}\n" for path in missing)
        raise InputError(
            "the model lacks these files:\n{listing}{advice}",
            listing=listing,
            advice=files.family.how_to_fetch(files, missing),
        )
    for path in files.layout.files(root, load_key, with_dit=files.own_dit):
        require_whole(path)
    if needed.is_diffusers and load_key not in (None, "ema") and files.own_dit:
        is_distilled = "distilled" in (files.card.repository or root.name).lower()
        if not (load_key == "distill" and is_distilled):
            raise InputError(
                "--load-key {load_key} chooses among upstream's files, but {root} has one DiT; drop it",
                load_key=load_key,
                root=root,
            )
