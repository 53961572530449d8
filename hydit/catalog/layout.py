"""Which files make a model, and whether they are whole. One table serves folders and hub listings."""

import json
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from hydit.errors import InputError
from hydit.host.file_index import cached_digest
from hydit.host.links import followed
from hydit.host.records import read_json
from hydit.host.stamps import Stamp, Stamped, stamp, stamps
from hydit.messages import Message

_MAX_HEADER = 100_000_000  # Of a safetensors file, by its specification.
_GGUF_PREAMBLE = 24  # Bytes: its magic number, its version and two counts.


def require_not_dangling(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(
            "{path} is a link to {target}, which is not there. If it was copied out of a cache, copy it "
            "again with `cp -L`",
            path=path,
            target=path.readlink(),
        )


def require_whole(path: Path) -> None:
    try:
        fault = _fault(path)
    except OSError as error:
        raise InputError("cannot read {path}: {strerror}", path=path, strerror=error.strerror) from error
    if fault:
        raise InputError("{path} {fault}", path=path, fault=fault)


def _fault(path: Path) -> str | None:
    with followed(path).open("rb") as file:
        start = file.read(64)
    if not start:
        return Message("is empty, so hydit cannot read it; remove it, and download it again")
    if start.startswith(b"version https://git-lfs"):
        return Message("is a Git LFS pointer, not the file itself. Run `git lfs install && git lfs pull` in that clone")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return Message(
            "is a web page, not the file that the page shows; download it from the /resolve/ link, not /blob/"
        )
    if path.with_name(f"{path.name}.aria2").exists():
        return Message("is a download that aria2 has not finished; let it finish")
    size = followed(path).stat().st_size
    if path.suffix.lower() == ".gguf" and not (is_gguf(path) and size >= _GGUF_PREAMBLE):
        return Message("does not begin as a GGUF file does; remove it, and download it again")
    if is_safetensors(path):
        expected = _safetensors_size(path)
        if size < expected:
            return Message(
                "is cut short, at {size:,} of at least {expected:,} bytes; remove it, and download it again",
                size=size,
                expected=expected,
            )
    elif start.startswith(b"PK") and not zipfile.is_zipfile(followed(path)):
        return Message("is cut short, at {size:,} bytes; remove it, and download it again", size=size)
    return None


def is_gguf(path: Path) -> bool:
    """Its first bytes tell, since a link to it may have any name."""
    with followed(path).open("rb") as file:
        return file.read(4) == b"GGUF"


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() in (".safetensors", ".sft") and not is_gguf(path)


def _safetensors_size(path: Path) -> int:
    """Return what its header promises, or 0 if it has no sound one."""
    with followed(path).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER:
            return 0
        header = file.read(length)
    if len(header) < length:
        return 8 + length
    try:
        tensors = [entry for name, entry in json.loads(header).items() if name != "__metadata__"]
        return 8 + length + max(entry["data_offsets"][1] for entry in tensors)
    except (ValueError, LookupError, TypeError, AttributeError):
        return 0


LOAD_KEYS = ("ema", "module", "distill", "merge")
CARD = "hydit.json"
MODEL_INDEX = "model_index.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin")
VARIANTS = ("fp16", "bf16")
TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
)

Choices = tuple[str, ...]
"""Files of which one is needed, the preferred first."""


def _within(folder: str, *names: str) -> Choices:
    return tuple(f"{folder}/{name}" for name in names)


def _weight_files(safetensors: str, pickled: str) -> Choices:
    """Return the names, whole or as an index of shards, and plain or as a `variant` of `save_pretrained`."""
    names = []
    for name in (safetensors, pickled):
        names += [name, f"{name}.index.json"]
    for variant in VARIANTS:
        for name in (safetensors, pickled):
            stem, suffix = name.split(".")
            names += [f"{stem}.{variant}.{suffix}", f"{name}.index.{variant}.json"]
    return tuple(names)


def variant_of(path: Path) -> str | None:
    return next((variant for variant in VARIANTS if f".{variant}." in path.name), None)


def is_index(name: str) -> bool:
    return ".index." in name and name.endswith(".json")


ENCODER_WEIGHTS = _weight_files("model.safetensors", "pytorch_model.bin")
DIFFUSERS_WEIGHTS = _weight_files("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

TRAINING_NAMES = ("pytorch_model_{}.pt", "pytorch_model_{}.safetensors")
"""The braces take one of LOAD_KEYS."""
SCHEDULER = "scheduler/scheduler_config.json"
DIFFUSERS_DIT = "transformer"

LORAS = "t2i/lora"
CONTROLNETS = "t2i/controlnet"
IP_ADAPTER = "t2i/ip_adapter"
CHECKPOINTS = "t2i/checkpoints"
"""These four lie in hydit's home, or in a model's folder."""


def _with_load_key(names: Choices, load_key: str | None) -> Choices:
    keys = [load_key] if load_key else LOAD_KEYS
    return tuple(dict.fromkeys(name.format(key) for key in keys for name in names))


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The folder of each component, relative to the model's root. The defaults are those of diffusers."""

    dit: str = DIFFUSERS_DIT
    dit_names: Choices = DIFFUSERS_WEIGHTS
    encoders: tuple[str, ...]
    tokenizers: Mapping[str, str]
    """For each encoder: its tokenizer's folder, and the vocabulary that is preferred to tokenizer.json there."""
    vae: str = "vae"
    optional: tuple[str, ...] = (MODEL_INDEX, f"{DIFFUSERS_DIT}/config.json", SCHEDULER, "LICENSE*")
    required: tuple[str, ...] = ()
    """Further files that decide the picture."""
    without_weights: tuple[str, ...] = ()
    """The folders whose weights come from files of the user's, so that their configs are enough."""

    @property
    def is_diffusers(self) -> bool:
        return self.dit == DIFFUSERS_DIT

    def dit_choices(self, load_key: str | None) -> Choices:
        return _within(self.dit, *_with_load_key(self.dit_names, load_key))

    def weight_choices(self, folder: str) -> Choices:
        """Return the names that the weights of a text encoder, or of the VAE, may have."""
        return _within(folder, *(DIFFUSERS_WEIGHTS if folder == self.vae else ENCODER_WEIGHTS))

    def needs(self, load_key: str | None, with_dit: bool) -> Iterator[Choices]:
        if with_dit:
            yield self.dit_choices(load_key)
        for folder in (*self.encoders, self.vae):
            yield _within(folder, "config.json")
            if folder not in self.without_weights:
                yield self.weight_choices(folder)
        yield from ((name,) for name in self.required)
        for folder, vocabulary in self.tokenizers.items():
            yield _within(folder, vocabulary, "tokenizer.json")

    def missing(self, root: Path, load_key: str | None, with_dit: bool) -> list[Path]:
        return [path for path in self.files(root, load_key, with_dit) if not followed(path).is_file()]

    def files(self, root: Path, load_key: str | None, with_dit: bool) -> list[Path]:
        """Return the files that are read, with the shards of each index.

        Where there is no choice present, the preferred one.
        """
        paths: list[Path] = []
        for choices in self.needs(load_key, with_dit):
            found = first_file(root, choices)
            paths += dict.fromkeys([found, *shards(found)]) if found else [root / choices[0]]
        return paths

    def tokenizer_settings(self, root: Path) -> list[Path]:
        paths = (root / folder / name for folder in self.tokenizers for name in TOKENIZER_SETTINGS)
        return list(filter(Path.is_file, paths))

    def pick(self, listing: Collection[str], load_key: str | None, with_dit: bool) -> list[str]:
        """Return the files to fetch out of a repository: each weight in one format only."""
        patterns = [*self.optional]
        for folder in self.tokenizers:
            patterns += _within(folder, *TOKENIZER_SETTINGS)
        for choices in self.needs(load_key, with_dit):
            chosen = next((name for name in choices if name in listing), choices[0])
            patterns.append(chosen)
            if is_index(chosen):
                stem, suffix = chosen.partition(".index.")[0].rsplit(".", 1)
                variant = variant_of(Path(chosen))
                patterns.append(f"{stem}.{variant}-*-of-*.{suffix}" if variant else f"{stem}-*-of-*.{suffix}")
        return sorted(name for name in listing if any(fnmatch(name, pattern) for pattern in patterns))


def layout_of(root: Path, layouts: Sequence[Layout]) -> Layout | None:
    """Return the first of `layouts` that has a component in this folder."""
    for layout in layouts:
        if any((root / folder).is_dir() for folder in (layout.dit, *layout.encoders, layout.vae)):
            return layout
    return None


def first_file(root: Path, choices: Choices) -> Path | None:
    return next((root / name for name in choices if (root / name).is_file()), None)


def weight_map(index: Path) -> dict[str, Path]:
    """Return the shard of each tensor."""
    require_whole(index)
    named = read_json(index).get("weight_map")
    names = named.values() if isinstance(named, dict) else ()
    if not names or not all(isinstance(name, str) and name.endswith(WEIGHT_SUFFIXES) for name in names):
        raise InputError("{index} does not name a shard for each tensor; download it again", index=index)
    assert isinstance(named, dict)
    paths = {name: index.parent / Path(name).name for name in set(names)}
    return {tensor: paths[name] for tensor, name in named.items()}


def shards(path: Path) -> list[Path]:
    """Return the files that an index names, or else the file itself."""
    return sorted(set(weight_map(path).values())) if is_index(path.name) else [path]


def config_of(path: Path) -> Path | None:
    """Return the config that diffusers saved beside these weights."""
    config = path.with_name("config.json")
    return config if path.name in DIFFUSERS_WEIGHTS and config.is_file() else None


def network_files(path: Path) -> list[Path]:
    """Return every file that is read for a network: its weights, or their index and shards, and any config."""
    files = [path, *shards(path), config_of(path)] if path.is_file() else []
    return list(dict.fromkeys(filter(None, files)))


def stamped_network(path: Path) -> Stamped:
    return Stamped(path.absolute(), stamps(network_files(path)))


def find_dit(path: Path, load_key: str | None, layouts: Sequence[Layout]) -> Path:
    """`path` if it is a file, or else the DiT in that folder."""
    if path.is_file():
        return path
    require_not_dangling(path)
    if not path.is_dir():
        raise InputError(
            "there is no DiT at {path}; give a .pt or .safetensors file, or a folder that holds one", path=path
        )
    training = tuple(sorted(file.name for file in path.glob("*_model_states.pt")))
    choices = _with_load_key(TRAINING_NAMES, load_key) + training + DIFFUSERS_WEIGHTS
    found = first_file(path, (*choices, *(name for layout in layouts for name in layout.dit_choices(load_key))))
    if found:
        return found
    raise InputError(
        "{path} holds no {choices}, *_model_states.pt or {diffusers_weights}; name the file itself",
        path=path,
        choices=choices[0],
        diffusers_weights=DIFFUSERS_WEIGHTS[0],
    )


Shapes = Mapping[str, Sequence[int]]


class Header(NamedTuple):
    shapes: Shapes = MappingProxyType({})
    """An index tells none, and has an empty one for each tensor."""
    metadata: Mapping[str, str] = MappingProxyType({})
    """What the file says of itself. Of a GGUF file, that is its `general` texts."""

    @property
    def tensor_names(self) -> Collection[str]:
        return self.shapes.keys()


def read_header(path: Path) -> Header:
    """Return the header of a safetensors file, a GGUF file or an index. Any other file's is empty."""
    return _read_header(stamp(path)) if followed(path).is_file() else Header()


@lru_cache(maxsize=256)
def _read_header(file: Stamp) -> Header:
    from safetensors import safe_open

    try:
        if is_index(file.path.name):
            return Header(dict.fromkeys(weight_map(file.path), ()))
        if is_gguf(file.path):  # Its reader takes seconds over a vocabulary.
            path = followed(file.path)
            return Header(*json.loads(cached_digest("gguf header", [path], lambda: json.dumps(_gguf_header(path)))))
        with safe_open(followed(file.path), "numpy") as opened:
            shapes = {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
            return Header(shapes, opened.metadata() or {})
    except InputError:
        raise
    except Exception:  # Each format has errors of its own. Whoever reads the tensors says what is wrong.
        return Header()


def _gguf_header(path: Path) -> Header:
    from gguf import GGUFReader

    reader = GGUFReader(path)
    general = {name: str(one.contents()) for name, one in reader.fields.items() if name.startswith("general.")}
    return Header({tensor.name: tensor.shape[::-1].tolist() for tensor in reader.tensors}, general)


def tensor_names(path: Path) -> Collection[str]:
    return read_header(path).tensor_names


Value = TypeVar("Value")


def under(prefix: str, named: Mapping[str, Value]) -> dict[str, Value]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def count_matches(names: Collection[str], pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in names)


def has_ldm_names(vae: Collection[str]) -> bool:
    """ComfyUI saves a VAE under the names of latent diffusion's code, and reads diffusers' too."""
    return "encoder.down.0.block.0.conv1.weight" in vae
