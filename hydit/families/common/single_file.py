"""A DiT that is chosen by itself. Its text encoder and its VAE are found beside it, and hydit writes the configs.

The result is a diffusers folder of those configs and of links, so that no weights are copied.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from hydit.catalog.family import Family, SingleFile
from hydit.catalog.layout import (
    DIFFUSERS_DIT,
    DIFFUSERS_WEIGHTS,
    MODEL_INDEX,
    SCHEDULER,
    Shapes,
    read_header,
    require_whole,
    under,
)
from hydit.components.chat import CHAT_TEMPLATE
from hydit.errors import InputError, require_choice
from hydit.families.common import Config, FlowFamily, qwen_configs
from hydit.families.common.file_names import letters, told_release, without_precision
from hydit.host.files import HOME_VARIABLE, home, require_writable, write_atomically
from hydit.host.links import LINKED_MODELS, link
from hydit.host.records import digest_of
from hydit.host.stamps import Stamp, stamps
from hydit.messages import Message, joined
from hydit.models.folders import TEXT_ENCODERS, VAES, name_some, named_files
from hydit.models.locate import family_of_release
from hydit.models.single_files import UnknownReleaseError, as_release, remembered_release
from hydit.weights.download import NotDownloadedError, cached_snapshot, download_component, folder_for

log = logging.getLogger(__name__)

COMFYUI_TOKENIZER = "comfy/text_encoders/qwen25_tokenizer"
TOKENIZER_REPOSITORY = "Tongyi-MAI/Z-Image-Turbo"
"""Qwen's models share one vocabulary, and this repository has it with no gate."""


def release_of(family: FlowFamily, file: SingleFile) -> str | None:
    return file.release or remembered_release(file.path) or _told_release(family, file.path)


def _told_release(family: FlowFamily, dit: Path) -> str | None:
    only, *others = family.releases_like(dit)
    return told_release(family, dit) if others else only


def _shapes(family: FlowFamily, folder: str, path: Path) -> Shapes:
    return under(family.packed_in(path).get(folder, ""), read_header(path).shapes)


@lru_cache(1024)
def _encoder_dim(family: FlowFamily, file: Stamp) -> int | None:
    """Return the width of an encoder of the family's kind. ACE-Step's have a larger vocabulary."""
    header = read_header(file.path)
    with suppress(KeyError, ValueError):
        config = qwen_configs.language_model_config(qwen_configs.encoder_config(header.shapes, family.encoder_type))
        if qwen_configs.encoder_type(header) == family.encoder_type and config["vocab_size"] <= qwen_configs.VOCABULARY:
            return config["hidden_size"]
    return None


@lru_cache(1024)
def _is_its_vae(family: FlowFamily, file: Stamp) -> bool:
    with suppress(KeyError, ValueError, IndexError):  # An InputError is one of those.
        family.require_component(family.layouts[0].vae, file.path)
        family.vae_config_of(read_header(file.path).shapes)
        return not re.search(family.comfyui_files.other_vaes, "/".join(file.path.parts[-2:]), re.IGNORECASE)
    return False


def _choose(what: str, flag: str, fitting: Collection[Stamp], usual: Iterable[str], expected: str) -> Path:
    """A file of ComfyUI's usual name comes first, and of those the most precise. Another must be the only one."""
    by_name = [file for file in fitting if without_precision(file.path) in map(letters, usual)]
    if by_name or len({file.path.resolve() for file in fitting}) == 1:
        return max(by_name or fitting, key=lambda file: file.size).path
    if fitting:
        choices = name_some([file.path.name for file in fitting])
        raise InputError("a choice of {what} among {choices} ({flag})", what=what, choices=choices, flag=flag)
    raise InputError("{what}, such as {expected}", what=what, expected=expected)


def _beside(file: SingleFile, kind: tuple[str, ...]) -> tuple[Stamp, ...]:
    """Return the files of this kind in ComfyUI's folders. A DiT that lies elsewhere may have them next to it."""
    in_folders = named_files(file.models_dirs, kind).versions
    is_elsewhere = not any(file.path.is_relative_to(folder) for folder in file.models_dirs)
    neighbours = sorted(file.path.parent.glob("*")) if is_elsewhere else []
    return stamps(
        path for path in (*in_folders, *neighbours) if path.suffix.lower() in (".safetensors", ".sft", ".gguf")
    )


def _find_encoder(family: FlowFamily, file: SingleFile) -> Path:
    dim = family.text_dim(read_header(file.path).shapes)
    fitting = [one for one in _beside(file, TEXT_ENCODERS) if dim and _encoder_dim(family, one) == dim]
    usual = family.comfyui_files.text_encoders
    by_width = dict(zip(family.released_blocks, usual, strict=False))
    expected = f"text_encoders/{by_width.get(dim or 0, usual[0])}.safetensors"
    return _choose(Message("a text encoder"), "--text-encoder-weight", fitting, usual, expected)


def _find_vae(family: FlowFamily, file: SingleFile) -> Path:
    fitting = [one for one in _beside(file, VAES) if _is_its_vae(family, one)]
    usual = family.comfyui_files.vae
    return _choose(Message("a VAE"), "--vae-weight", fitting, [usual], f"vae/{usual}.safetensors")


def find_components(family: FlowFamily, file: SingleFile) -> tuple[dict[str, Path], tuple[str, ...]]:
    """Return the file for each component's folder, and words for those that there is none for."""
    packed = {} if file.dit_only else family.packed_in(file.path)
    layout = family.layouts[0]
    ways: dict[str, tuple[Path | None, Callable[[FlowFamily, SingleFile], Path]]] = {
        layout.encoders[0]: (file.text_encoder, _find_encoder),
        layout.vae: (file.vae, _find_vae),
    }
    found = {}
    lacking = []
    for folder, (given, find) in ways.items():
        try:
            found[folder] = given or (file.path if folder in packed else find(family, file))
        except InputError as error:
            lacking.append(error.args[0])
    return found, tuple(lacking)


def _tokenizer(family: Family, file: SingleFile, fetch: bool) -> Path:
    """Return a folder that has Qwen's tokenizer.json."""
    for folder in (models.parent / COMFYUI_TOKENIZER for models in file.models_dirs):
        if (folder / "vocab.json").is_file():
            return _converted(folder)
    downloaded = folder_for(TOKENIZER_REPOSITORY, home())
    for root in filter(None, (downloaded, cached_snapshot(TOKENIZER_REPOSITORY))):
        if all((root / "tokenizer" / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
            return root.absolute() / "tokenizer"
    if not fetch:
        raise NotDownloadedError(
            "{path} has no {folder}, which the first run fetches from {default_repository}",
            path=file.path,
            folder="tokenizer",
            default_repository=TOKENIZER_REPOSITORY,
        )
    log.info("No ComfyUI beside %s has Qwen's tokenizer, so that is fetched, once.", file.path.name)
    download_component(family_of_release(TOKENIZER_REPOSITORY) or family, TOKENIZER_REPOSITORY, downloaded, "tokenizer")
    return downloaded.absolute() / "tokenizer"


def _converted(source: Path) -> Path:
    """ComfyUI's is Qwen2.5's, whose chat template would add a system prompt."""
    state = [(file.path, file.size, file.modified) for file in stamps(sorted(source.glob("*.*")))]
    target = home().absolute() / LINKED_MODELS / digest_of(state) / "tokenizer"
    if not (target / "tokenizer.json").is_file():
        from transformers import Qwen2Tokenizer

        from hydit.weights.pretrained import reading

        require_writable(target, HOME_VARIABLE)
        with TemporaryDirectory() as folder:
            with reading(source):
                tokenizer = Qwen2Tokenizer.from_pretrained(source, local_files_only=True)
                tokenizer.chat_template = CHAT_TEMPLATE
                tokenizer.save_pretrained(folder)
            for saved in sorted(Path(folder).iterdir(), key=lambda saved: saved.name == "tokenizer.json"):
                write_atomically(target / saved.name, saved.read_bytes())
    return target


def _configs(family: FlowFamily, file: SingleFile, components: Mapping[str, Path], release: str) -> dict[str, Config]:
    layout = family.layouts[0]
    readers: dict[str, Callable[[Shapes], Config]] = {
        layout.encoders[0]: lambda shapes: qwen_configs.encoder_config(shapes, family.encoder_type),
        layout.vae: family.vae_config_of,
    }
    configs = {}
    for folder, path in components.items():
        require_whole(path)
        family.require_component(folder, path)
        try:
            configs[f"{folder}/config.json"] = readers[folder](_shapes(family, folder, path))
        except (KeyError, ValueError, IndexError) as error:
            raise InputError(
                "{path} is not the {folder} that {family} takes ({error}); give its own",
                path=path,
                folder=folder,
                family=family.name,
                error=error,
            ) from error
    layers = qwen_configs.language_model_config(configs[f"{layout.encoders[0]}/config.json"])["num_hidden_layers"]
    dit = read_header(file.path).shapes
    configs |= family.release_configs(release, dit, layers)
    if blocks := family.released_blocks.get(family.text_dim(dit) or 0):  # It is of a released size, and so as deep.
        configs[f"{DIFFUSERS_DIT}/config.json"] = {**configs.get(f"{DIFFUSERS_DIT}/config.json", {}), **blocks}
    configs[MODEL_INDEX] = {"_class_name": family.stock_pipeline, **configs.get(MODEL_INDEX, {})}
    configs[SCHEDULER] = {"_class_name": "FlowMatchEulerDiscreteScheduler", **configs[SCHEDULER]}
    return configs


def _required_release(family: FlowFamily, file: SingleFile) -> str:
    release = release_of(family, file)
    releases = family.releases_like(file.path)
    if release is None:
        error = UnknownReleaseError(
            "{path} is a {family}, and nothing in it says of which release. Give --release {models}, once",
            path=file.path,
            family=family.name,
            models=" or ".join(releases),
        )
        error.path = file.path
        error.family = family
        error.releases = releases
        raise error
    require_choice(Message("the release"), release, family.models)
    return release


def folder_for_single_file(family: FlowFamily, file: SingleFile, fetch: bool) -> Path:
    """It has the file's name, and that of the release if the file does not tell it."""
    require_whole(file.path)
    family.require_runnable(file.path)
    components, lacking = find_components(family, file)
    if lacking:
        fault = Message(
            "{path} is a {family}, and lacks {what}", path=file.path, family=family.name, what=joined("; ", lacking)
        )
        remedy = Message("Give --models-dir, where ComfyUI keeps them, or download them")
        raise InputError(joined(". ", (fault, joined(": ", (remedy, family.how_to_name)))))
    release = _required_release(family, file)
    configs = _configs(family, file, components, release)
    layout = family.layouts[0]
    (vocabulary,) = layout.tokenizers
    targets = {f"{vocabulary}/{path.name}": path for path in sorted(_tokenizer(family, file, fetch).glob("[!.]*"))}
    targets |= {layout.weight_choices(folder)[0]: path for folder, path in components.items()}
    targets[f"{DIFFUSERS_DIT}/{DIFFUSERS_WEIGHTS[0]}"] = file.path

    is_told = release == _told_release(family, file.path)
    root = (
        home() / LINKED_MODELS / digest_of(targets, configs) / as_release(file.path.name, None if is_told else release)
    )
    if layout.missing(root, None, with_dit=True):
        require_writable(root, HOME_VARIABLE)
        log.info("%s goes with %s.", file.path.name, " and ".join(path.name for path in components.values()))
        for name, config in configs.items():
            write_atomically(root / name, json.dumps(config, indent=1).encode())
        for name, target in targets.items():
            link(root / name, target)
    return root
