"""Reading a DiT from any of the files that it is saved in. Nothing in a file is executed."""

import argparse
import pickle
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hydit.errors import InputError
from hydit.families import family_of_tensors
from hydit.families.protocol import Family
from hydit.host.file_index import cached_digest
from hydit.host.files import Stamp
from hydit.host.records import read_json
from hydit.messages import Message, joined
from hydit.request.recipe import IDENTITY_FORMAT
from hydit.request.settings import SCHEDULE_OPTIONS
from hydit.request.table import RequestFields
from hydit.stages.layers import Weights
from hydit.stages.stage import DiT, Shapes
from hydit.weights.configs import require_settings
from hydit.weights.digests import format_1_tensor_digest, tensor_digest
from hydit.weights.layout import DIFFUSERS_WEIGHTS, is_gguf, is_safetensors, require_whole, shards
from hydit.weights.naming import LayerTable
from hydit.weights.quantized import formats_in_header, read_gguf

if TYPE_CHECKING:
    from hydit.weights.scales import Scales


@dataclass(frozen=True)
class Checkpoint(ABC):
    """A DiT's tensors on the host. A family's subclass says how they become a `DiT`, and what attaches to it."""

    arch: Any
    """The family's own record of the sizes. It has a `version`, and `step_flops(batch, tokens)`."""
    weights: Weights
    """Under the family's own names, mapped from the file, in the file's type."""
    schedule: Mapping[str, Any] = field(default_factory=dict)
    """The fields of its family's schedule that it was trained with."""
    path: Path | None = None
    """None for one that is held in memory."""
    load_key: str | None = None

    family: ClassVar[Family]
    architecture: ClassVar[Any]
    """The class of `arch`, which has `from_shapes`. Its defaults are the sizes of the releases."""
    fixed_config: ClassVar[Mapping[str, Any]]
    """The settings of diffusers' config that no tensor shows."""

    @property
    def title(self) -> str:
        return f"{self.family.name} {self.arch.version}"

    @property
    def text_sizes(self) -> Hashable:
        """Two checkpoints with the same value can share their text encoders."""
        return self.arch

    def read(self, name: str, device: torch.device) -> Tensor:
        """Return one of the weights on the device."""
        return self.weights[name].to(device)

    @abstractmethod
    def kept_on_host(self, card_bytes: float, precision: str) -> tuple[str, ...]:
        """Return the endings of the weights' names that --low-vram keeps on the host, beside a GPU of this size."""

    @abstractmethod
    def dit(self, weights: Weights) -> DiT:
        """Return the DiT that runs on these tensors, which `device_tensors` made."""

    @abstractmethod
    def meta_dit(self, dtype: torch.dtype, precision: str | None = None, sensitive: Collection[str] = ()) -> DiT:
        """Return a DiT of meta tensors. In an 8-bit `precision`, all but its `sensitive` layers are converted."""

    @abstractmethod
    def device_tensors(
        self, names: Collection[str], tensor_of: Callable[[str], Tensor], scales: "Scales | None"
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the DiT's tensors that follow from these of the checkpoint's, which `tensor_of` puts on the device."""

    @abstractmethod
    def layer_table(self, encoders: Mapping[str, Shapes]) -> LayerTable:
        """Return every name by which a LoRA may call a layer of this DiT, or of these text encoders."""

    @classmethod
    def require_config(cls, config: Mapping[str, Any], source: object) -> None:
        require_settings(source, config, cls.fixed_config, Message("use diffusers"))

    @classmethod
    def architecture_of(cls, shapes: Shapes, source: object) -> Any:
        """Return the sizes that these tensors tell, under the family's own names."""
        try:
            return cls.architecture.from_shapes(shapes)
        except (KeyError, ValueError) as error:
            cause = joined(" ", (Message("it lacks"), error)) if isinstance(error, KeyError) else error
            raise InputError("{fault}: {cause}; give a whole DiT", fault=cls.not_whole(source), cause=cause) from error

    @classmethod
    def not_whole(cls, source: object) -> Message:
        return Message("{source} is not a whole {family}", source=source, family=cls.family.name)

    # A family that takes `control` or `reference` has the next four too.

    def find_networks(self, job: RequestFields, index: Any) -> dict[str, Stamp]:
        """Return the files of the request's ControlNet and IP-Adapter, as fields of `AdapterFiles`."""
        return {}

    def read_network(self, role: str, path: Path) -> Weights:
        """Check a "controlnet" or an "ip_adapter", and return any of the DiT's own tensors that it replaces."""
        return {}

    def attach(self, dit: Any, controlnet: Path | None, ip_adapter: Path | None) -> DiT:
        """Return a DiT that shares the weights of `dit`, and runs these networks beside them."""
        return dit

    def with_reference_stages(self, dit: Any) -> DiT:
        """Return a DiT of meta tensors whose calls include those that an IP-Adapter needs."""
        return dit


def read_checkpoint(path: Path, load_key: str | None = None, expected: Family | None = None) -> Checkpoint:
    """Read a DiT of any family. `load_key` chooses between the `ema` and `module` states of a training checkpoint."""
    content = read_shards(path)
    state = _tensors(content, path, load_key)
    checkpoint = family_of_tensors(state, path, expected).checkpoint(state, str(path))
    config = path.with_name("config.json")
    if path.name in DIFFUSERS_WEIGHTS and config.is_file():
        checkpoint.require_config(read_json(config), config)
    flags = {name: getattr(content.get("args"), flag, None) for name, flag in SCHEDULE_OPTIONS.items()}
    trained = {name: value for name, value in flags.items() if value is not None}
    return replace(checkpoint, schedule={**checkpoint.schedule, **trained}, path=path, load_key=load_key)


def dit_digest(checkpoint: Checkpoint, version: int = IDENTITY_FORMAT) -> str:
    """Return the digest of the tensors that were read, so that it follows the load key and not the layout."""
    compute = partial(format_1_tensor_digest if version == 1 else tensor_digest, checkpoint.weights)
    if checkpoint.path is None:
        return compute()
    return cached_digest(f"dit {version} {checkpoint.load_key}", shards(checkpoint.path), compute)


def read_state(path: Path) -> Weights:
    """Return the tensors of any network."""
    return _tensors(read_shards(path), path, None)


def read_shards(path: Path) -> dict[str, Any]:
    content = {}
    for file in shards(path):
        content.update(read_file(file))
    return content


def _tensors(content: dict[str, Any], path: Path, load_key: str | None) -> Weights:
    nested = [key for key in ("ema", "module", "state_dict") if isinstance(content.get(key), dict)]
    if nested:
        if load_key and load_key not in nested:
            raise InputError(
                "{path} has no {load_key!r} state, only {nested}; change --load-key",
                path=path,
                load_key=load_key,
                nested=" and ".join(nested),
            )
        content = content[load_key or nested[0]]
    return {name: tensor for name, tensor in content.items() if isinstance(tensor, torch.Tensor)}


def read_file(path: Path) -> dict[str, Any]:
    require_whole(path)
    try:
        if is_gguf(path):
            return read_gguf(path)
        if is_safetensors(path):
            return load_file(path) | formats_in_header(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(
            "{path} is damaged, or holds Python objects that are unsafe to load; download it again, or save "
            "its state dict alone",
            path=path,
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(
            "cannot read {path} as a checkpoint ({error}); download it again", path=path, error=error
        ) from error
    if not isinstance(content, dict):
        raise InputError(
            "{path} holds a {name}, not a state dict; give a DiT's checkpoint", path=path, name=type(content).__name__
        )
    return content


def name_a_few(names: Iterable[str]) -> str:
    ordered = sorted(names)
    text = ", ".join(ordered[:4])
    if len(ordered) > 4:
        text += f" and {len(ordered) - 4} more"
    return text


def require_shapes(shapes: Shapes, expected: Shapes, failure: str) -> None:
    faults = {
        Message("it lacks"): expected.keys() - shapes.keys(),
        Message("it has the unknown"): shapes.keys() - expected.keys(),
        Message("it has the wrong shape for"): {
            name for name in expected.keys() & shapes.keys() if expected[name] != shapes[name]
        },
    }
    found = [joined(" ", (fault, name_a_few(names))) for fault, names in faults.items() if names]
    if found:
        raise InputError("{failure}: {found}", failure=failure, found=joined("; ", found))


def is_fused_copy(name: str) -> bool:
    """diffusers' `fuse_qkv_projections` adds these beside the layers that they copy."""
    return ".to_qkv." in name or ".to_kv." in name
