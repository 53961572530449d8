"""The name, shape and type of each tensor that goes into a stage or comes out of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from hydit.model.architecture import IP_ADAPTER_TOKENS, LATENT_CHANNELS, PATCH, Architecture
from hydit.model.layers import Weights

Sizes = Mapping[str, int]
"""A value for each of DIMENSIONS."""

_FLOAT32 = ("timestep", "cos", "sin")
UNBATCHED = ("cos", "sin")


@dataclass(frozen=True)
class Port:
    name: str
    shape: tuple[int | str, ...]
    dtype: torch.dtype

    def at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name} {dtype}[{', '.join(map(str, self.shape))}]"


def weight_ports(weights: Weights) -> tuple[Port, ...]:
    return tuple(Port(name, tuple(weights[name].shape), weights[name].dtype) for name in sorted(weights))


def activation_ports(names: Iterable[str], arch: Architecture, dtype: torch.dtype) -> tuple[Port, ...]:
    shapes = _activation_shapes(arch)
    return tuple(Port(name, shapes[name], torch.float32 if name in _FLOAT32 else dtype) for name in names)


def token_chunks(names: Iterable[str], tensors: Sequence[Tensor], length: int) -> Iterator[tuple[Tensor, ...]]:
    """The activations of `length` tokens at a time. Those that have no axis of tokens come whole each time."""
    shapes = _activation_shapes(Architecture())
    columns = []
    for name, tensor in zip(names, tensors, strict=True):
        has_tokens = "tokens" in shapes[name]
        columns.append(tensor.split(length, shapes[name].index("tokens")) if has_tokens else repeat(tensor))
    return zip(*columns, strict=False)


def _activation_shapes(arch: Architecture) -> dict[str, tuple[int | str, ...]]:
    heads = (arch.heads, arch.head_size)
    return {
        "timestep": ("batch",),
        "patches": ("batch", "tokens", PATCH**2 * LATENT_CHANNELS),
        "prediction": ("batch", "tokens", PATCH**2 * arch.out_channels),
        **dict.fromkeys(("extra", "c"), ("batch", arch.width)),
        **dict.fromkeys(("x", "y", "skip", "attended", "query"), ("batch", "tokens", arch.width)),
        "qkv": ("batch", "tokens", 3 * arch.width),
        **dict.fromkeys(("q", "k", "v"), ("batch", "tokens", *heads)),
        **dict.fromkeys(("text_k", "text_v"), ("batch", arch.text_length, *heads)),
        **dict.fromkeys(("ip_k", "ip_v"), ("batch", IP_ADAPTER_TOKENS, *heads)),
        **dict.fromkeys(("cos", "sin"), ("tokens", arch.head_size // 2)),
    }
