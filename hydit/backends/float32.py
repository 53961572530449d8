"""A stage in float32 PyTorch, which backends are checked against. 8-bit layers stay quantised, since that is meant.

All but attention treats each token alone, so a block goes a few tokens at a time. Whole, it would take more memory.
"""

import itertools
from collections import UserDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydit.stages.block import Block, Ops
from hydit.stages.layers import Weights, attend
from hydit.stages.quantization import FORMATS
from hydit.stages.stage import Outputs, Stage

CHUNK_TOKENS = 1024


def float32_outputs(stage: Stage, weights: Weights, inputs: Sequence[Tensor]) -> Outputs:
    if isinstance(stage, Block):
        return stage(_Float32Weights(weights), *map(_upcast, inputs), ops=_ChunkedOps)
    if halves := stage.forms.get("split"):
        return halves.function(_run_in_chunks, attend, weights, *inputs)
    return stage(_Float32Weights(weights), *map(_upcast, inputs))


def _upcast(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in FORMATS else tensor.float()


class _Float32Weights(UserDict[str, Tensor]):
    """Only the weight that is being read takes the memory of float32."""

    def __getitem__(self, name: str) -> Tensor:
        return _upcast(self.data[name])


def _joined(chunks: Sequence[Any]) -> Any:
    """Each chunk is a tensor or a tuple of them."""
    if isinstance(chunks[0], Tensor):
        return torch.cat(list(chunks), dim=1)
    return tuple(map(_joined, zip(*chunks, strict=True)))


def _run_in_chunks(stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
    columns = [
        tensor.split(CHUNK_TOKENS, port.shape.index("seq_len")) if "seq_len" in port.shape else itertools.repeat(tensor)
        for port, tensor in zip(stage.inputs, inputs, strict=True)
    ]
    return _joined([stage(_Float32Weights(weights), *map(_upcast, chunk)) for chunk in zip(*columns, strict=False)])


class _Deferred(NamedTuple):
    operation: Callable[..., Any]
    arguments: tuple[Any, ...]


def _has_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3


def _evaluate(value: Any, tokens: slice) -> Any:
    if isinstance(value, _Deferred):
        return value.operation(*(_evaluate(argument, tokens) for argument in value.arguments))
    return value[:, tokens] if _has_tokens(value) else value


def _evaluate_in_chunks(operation: Callable[..., Any], *arguments: Any) -> Any:
    starts = range(0, next(filter(_has_tokens, arguments)).shape[1], CHUNK_TOKENS)
    deferred = _Deferred(operation, arguments)
    return _joined([_evaluate(deferred, slice(start, start + CHUNK_TOKENS)) for start in starts])


class _ChunkedOps:
    """Operations that put their work off until a tensor is asked for, and then do it for one chunk after another."""

    add_gated_norm_modulate = Ops.add_gated_norm_modulate

    def __init__(self, *fields: Any) -> None:
        self._ops = Ops(*fields)
        self.attend = self._ops.attend
        self.project_qkv = partial(_evaluate_in_chunks, self._ops.project_qkv)
        self.add_gated = partial(_evaluate_in_chunks, self._ops.add_gated)

    def __getattr__(self, name: str) -> Callable[..., _Deferred]:
        return lambda *arguments: _Deferred(getattr(self._ops, name), arguments)
