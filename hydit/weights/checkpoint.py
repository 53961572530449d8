"""Reading a DiT from any of the files that it is saved in. Nothing in a file is executed."""

import argparse
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from hydit.errors import InputError
from hydit.model.architecture import Architecture
from hydit.model.dit import DiT
from hydit.model.layers import Weights
from hydit.model.rotary import reorder_heads
from hydit.weights.keys import from_diffusers, has_diffusers_names
from hydit.weights.layout import shards

_WRAPPERS = ("module.", "_orig_mod.")  # Left by distributed training and by torch.compile.


class Checkpoint(NamedTuple):
    arch: Architecture
    weights: Weights
    """Under upstream's names, mapped from the file, in the file's type."""
    beta_end: float | None = None
    """What a training checkpoint was trained with."""

    def load(self, device: torch.device, dtype: torch.dtype) -> DiT:
        moved = ((name, tensor.to(device, dtype)) for name, tensor in self.weights.items())
        return DiT(self.arch, {name: reorder_heads(name, tensor, self.arch).contiguous() for name, tensor in moved})


def read_checkpoint(path: Path, load_key: str | None = None) -> Checkpoint:
    """`load_key` chooses between the `ema` and `module` states of a training checkpoint."""
    content: dict[str, Any] = {}
    for file in shards(path):
        content |= _read_file(file)
    state = content
    if nested := [key for key in ("ema", "module", "state_dict") if isinstance(content.get(key), dict)]:
        if load_key and load_key not in nested:
            raise InputError(f"{path} has no {load_key!r} state, only {' and '.join(nested)}; change --load-key")
        state = content[load_key or nested[0]]
    tensors = {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}
    return from_state(tensors, str(path))._replace(beta_end=getattr(content.get("args"), "beta_end", None))


def _read_file(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects that are unsafe to load; "
            "download it again, or save its state dict alone"
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(f"cannot read {path} as a checkpoint ({error}); download it again") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict; give a HunyuanDiT checkpoint")
    return content


def some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")


def from_state(state: Weights, source: str) -> Checkpoint:
    """Accept either naming, and insist on exactly the tensors that the architecture has."""
    for wrapper in _WRAPPERS:
        state = {name.replace(wrapper, ""): tensor for name, tensor in state.items()}
    if has_diffusers_names(state):
        state = from_diffusers(state)
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    try:
        arch = Architecture.from_shapes(shapes)
    except KeyError as error:
        raise InputError(f"{source} is not a HunyuanDiT: it has no tensor {error}; give a whole DiT") from error
    expected = arch.shapes()
    faults = {
        "lacks": expected.keys() - shapes.keys(),
        "has the unknown": shapes.keys() - expected.keys(),
        "has the wrong shape for": {name for name in expected.keys() & shapes.keys() if expected[name] != shapes[name]},
    }
    if found := [f"{fault} {some(names)}" for fault, names in faults.items() if names]:
        raise InputError(f"{source} is not a whole HunyuanDiT {arch.version}: it {'; it '.join(found)}")
    return Checkpoint(arch, {name: state[name] for name in expected})
