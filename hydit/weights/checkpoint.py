"""Reading a DiT from any of the files that it is saved in. Nothing in a file is executed."""

import argparse
import pickle
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from hydit.catalog import family_of_tensors, layout
from hydit.catalog.configs import require_settings
from hydit.catalog.family import Family
from hydit.errors import InputError
from hydit.host.file_index import keep_digest, known_digest
from hydit.host.links import LINKED_MODELS, followed, real_path
from hydit.host.records import read_json
from hydit.host.stamps import Stamped
from hydit.messages import Message, joined
from hydit.request.settings import EIGHT_BIT_PRECISIONS, SCHEDULE_OPTIONS, Settings
from hydit.request.table import RequestFields
from hydit.stages.layers import Weights
from hydit.stages.stage import DiT, Shapes
from hydit.weights.digests import format_1_tensor_digest, tensor_digest
from hydit.weights.naming import LayerTable
from hydit.weights.quantized import COMFY_FORMAT, formats_in_header, read_gguf

_ONE_OF_SEVERAL = re.compile(r"-[0-9]{5}-of-(?!00001)[0-9]{5}(\.|$)")


@dataclass(frozen=True)
class Checkpoint(ABC):
    """A DiT's tensors on the host. A family's subclass says how they become a `DiT`, and what attaches to it."""

    arch: Any
    """The family's own record of the sizes. It has a `version`, and `step_flops(batch, tokens)`."""
    weights: Weights
    """Under the family's own names, mapped from the file, in the file's type."""
    schedule: Mapping[str, Any] = field(default_factory=dict)
    """The fields of its family's schedule that it was trained with."""
    source: Stamped | None = None
    """None for one that is held in memory."""
    load_key: str | None = None
    """The state that it is, in a training checkpoint."""
    quantization: str | None = None
    """The 8-bit precision that its blocks get on their way to the device."""

    family: ClassVar[Family]
    architecture: ClassVar[Any]
    """The class of `arch`, which has `from_shapes`. Its defaults are the sizes of the releases."""
    fixed_config: ClassVar[Mapping[str, Any]]
    """The settings of diffusers' config that no tensor shows."""
    block_counts: ClassVar[Mapping[str, str]]
    """For each of that config's numbers of blocks, the field of `arch` that has it."""

    @property
    def title(self) -> str:
        return f"{self.family.name} {self.arch.version}"

    @property
    def text_sizes(self) -> Hashable:
        """Two checkpoints with the same value can share their text encoders."""
        return self.arch

    @property
    def quantization_key(self) -> object:
        """All that decides the quantised tensors, beside the weights."""
        return self.quantization

    @property
    def needs_calibration(self) -> bool:
        return False

    @property
    def stored_precision(self) -> str | None:
        """The 8-bit precision that choosing this file opts in to."""
        return None

    @property
    def late_names(self) -> frozenset[str]:
        """The tensors that no step reads, and that stay here. The DiT reads them when it needs them."""
        return frozenset()

    def configured(self, config: Mapping[str, Any]) -> Self:
        """Return it with those settings of diffusers' config that no tensor shows, and that may differ."""
        return self

    def quantized(self, precision: str, settings: Settings | None = None) -> Self:
        """Return it as it loads in this precision. A family that calibrates finds its stored scales by `settings`."""
        return replace(self, quantization=precision if precision in EIGHT_BIT_PRECISIONS else None)

    def read(self, name: str, device: torch.device) -> Tensor:
        """Return one of the weights on the device."""
        return self.weights[name].to(device)

    @abstractmethod
    def dit(self, weights: Weights) -> DiT:
        """Return the DiT that runs on these tensors, which `device_tensors` made."""

    @abstractmethod
    def meta_dit(self, dtype: torch.dtype) -> DiT:
        """Return a DiT of meta tensors, with the shapes and types that it has on the device."""

    @abstractmethod
    def device_tensors(
        self, names: Collection[str], tensor_of: Callable[[str], Tensor], changed: Collection[str], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the DiT's tensors that follow from these of the checkpoint's, which `tensor_of` puts on the device.

        It gives those that are `changed` other values than the checkpoint has.
        """

    @abstractmethod
    def layer_table(self, encoders: Mapping[str, Shapes]) -> LayerTable:
        """Return every name by which a LoRA may call a layer of this DiT, or of these text encoders."""

    @classmethod
    def require_config(cls, config: Mapping[str, Any], source: object) -> None:
        require_settings(source, config, cls.fixed_config, Message("use diffusers"))

    def require_blocks(self, config: Path, source: Path) -> None:
        """Refuse a DiT that has fewer blocks than this config. Its tensors alone would make a whole, smaller one."""
        stated = read_json(config)
        for key, name in self.block_counts.items():
            count = getattr(self.arch, name)
            if isinstance(stated.get(key), int) and count < stated[key]:
                raise InputError(
                    "{fault}: it has {count} blocks where {key} in {config} is {stated}. Give a whole one, or if it "
                    "is pruned, give it a folder with its own config.json",
                    fault=self.not_whole(source),
                    count=count,
                    key=key,
                    config=config,
                    stated=stated[key],
                )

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

    def find_networks(self, job: RequestFields, index: Any) -> dict[str, Stamped]:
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
    source = layout.stamped_network(path)
    content = read_shards(path)
    state_key = _state_key(content, path, load_key)
    state = _tensors(content, state_key)
    checkpoint: Checkpoint = family_of_tensors(state, path, expected).checkpoint(state, str(path))
    if config := layout.config_of(path):
        checkpoint.require_config(read_json(config), config)
        checkpoint.require_blocks(config, path)
        checkpoint = checkpoint.configured(read_json(config))
    flags = {name: getattr(content.get("args"), flag, None) for name, flag in SCHEDULE_OPTIONS.items()}
    trained = {name: value for name, value in flags.items() if value is not None}
    return replace(checkpoint, schedule={**checkpoint.schedule, **trained}, source=source, load_key=state_key)


def dit_digest(checkpoint: Checkpoint, version: int = 2) -> str:
    """Return the digest of samples of the tensors, which is alike in every file format. Calibrations go by it."""
    compute = partial(format_1_tensor_digest if version == 1 else tensor_digest, checkpoint.weights)
    if checkpoint.source is None:
        return compute()
    role = f"dit {version} {checkpoint.load_key}"
    files = checkpoint.source.stamps
    return known_digest(role, files) or keep_digest(role, files, compute())


def read_state(path: Path) -> Weights:
    """Return the tensors of any network."""
    content = read_shards(path)
    return _tensors(content, _state_key(content, path, None))


def read_shards(path: Path) -> dict[str, Any]:
    """Read a file, or the shards of an index. Those must hold each tensor once, where the index says."""
    if not layout.is_index(path.name):
        if _ONE_OF_SEVERAL.search(path.stem):
            raise InputError("{path} is one shard of several; give the folder that holds them all", path=path)
        return read_file(path)
    content: dict[str, Any] = {}
    places = layout.weight_map(path)
    for shard in layout.shards(path):
        held = read_file(shard)
        if absent := {name for name, place in places.items() if place == shard} - held.keys():
            fault = Message("{shard} lacks {names}, which its index puts there", shard=shard, names=name_a_few(absent))
            raise InputError("{fault}; download the model again", fault=fault)
        if twice := [name for name in held.keys() & content.keys() if not name.endswith(COMFY_FORMAT)]:
            fault = Message("{shard} has {names}, and so has another shard", shard=shard, names=name_a_few(twice))
            raise InputError("{fault}; download the model again", fault=fault)
        content |= held
    return content


def _state_key(content: dict[str, Any], path: Path, load_key: str | None) -> str | None:
    """Return the key of the state to take, or None if the file is a plain state dict."""
    nested = [key for key in ("ema", "module", "state_dict") if isinstance(content.get(key), dict)]
    if not nested:
        return None
    if load_key and load_key not in nested:
        raise InputError(
            "{path} has no {load_key!r} state, only {nested}; change --load-key",
            path=path,
            load_key=load_key,
            nested=" and ".join(nested),
        )
    return load_key or nested[0]


def _tensors(content: dict[str, Any], state_key: str | None) -> Weights:
    state = content[state_key] if state_key else content
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}


def read_file(path: Path) -> dict[str, Any]:
    layout.require_whole(path)
    file = followed(path)
    try:
        if layout.is_gguf(path):
            return read_gguf(file)
        if layout.is_safetensors(path):
            return load_file(file) | formats_in_header(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise InputError(
            "{path} is no plain state dict, and hydit loads no other Python objects, which can be unsafe; save its "
            "tensors alone, or give its .safetensors file",
            path=path,
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Each file format has errors of its own.
        raise InputError(
            "cannot read {path} as a checkpoint ({error}); give another file",
            path=real_path(path) if LINKED_MODELS in path.parts else path,
            error=error,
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
