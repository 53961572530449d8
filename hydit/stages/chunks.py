"""A block's operations, a few tokens at a time. All but attention treats each token alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Deferred(NamedTuple):
    operation: Callable[..., Any]
    arguments: tuple[Any, ...]


def _has_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3


def _evaluate(value: Any, tokens: slice) -> Any:
    if isinstance(value, _Deferred):
        return value.operation(*(_evaluate(argument, tokens) for argument in value.arguments))
    if isinstance(value, tuple) and hasattr(value, "_make"):  # A modulation may differ between tokens.
        return value._make(_evaluate(field, tokens) for field in value)
    return value[:, tokens].contiguous() if _has_tokens(value) else value


def _evaluate_in_chunks(chunk: int, operation: Callable[..., Any], *arguments: Any) -> Any:
    """The operation returns a tensor, or a tuple of them."""
    seq_len = next(filter(_has_tokens, arguments)).shape[1]
    wholes: list[Tensor] = []
    for start in range(0, seq_len, chunk):
        tokens = slice(start, start + chunk)
        result = _evaluate(_Deferred(operation, arguments), tokens)
        parts = [result] if isinstance(result, Tensor) else result
        wholes = wholes or [part.new_empty(len(part), seq_len, *part.shape[2:]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[:, tokens] = part
    return wholes[0] if isinstance(result, Tensor) else tuple(wholes)


def joined_streams(streams: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """Each stream has the same kinds of tensors. Return one of each kind, with the tokens of all streams."""
    return tuple(torch.cat(parts, dim=1) for parts in zip(*streams, strict=True))


class ChunkedOps:
    """It puts the work of `ops` off until a tensor is asked for, and then does it for one chunk after another."""

    def __init__(self, ops: Any, chunk: int) -> None:
        self._ops = ops
        self.attend = ops.attend
        self.project_qkv = partial(_evaluate_in_chunks, chunk, ops.project_qkv)
        self.add_gated = partial(_evaluate_in_chunks, chunk, ops.add_gated)

    def project_joined_qkv(self, streams: Sequence[Sequence[Any]]) -> tuple[Tensor, ...]:
        return joined_streams([self.project_qkv(*stream) for stream in streams])

    def add_gated_norm_modulate(
        self, x: Tensor, branch: Any, gate: Any, norm: Any, modulation: Any, branch_norm: Any = None
    ) -> tuple[Tensor, _Deferred]:
        x = self.add_gated(x, branch, gate, branch_norm)
        return x, self.norm_modulate(x, norm, modulation)

    def __getattr__(self, name: str) -> Callable[..., _Deferred]:
        return lambda *arguments: _Deferred(getattr(self._ops, name), arguments)
