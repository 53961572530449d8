"""Digests of samples of tensors, by which calibrations, tuned presets and verdicts know a DiT."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from hydit.host.records import DIGEST_LENGTH, digest_of
from hydit.stages.layers import Weights

WHOLE_UP_TO = 2**16  # Values. A larger tensor is sampled, in RUNS evenly spaced runs of RUN_LENGTH values.
RUNS = 64
RUN_LENGTH = 64


def _samples(tensor: Tensor) -> Tensor:
    values = tensor.detach().flatten()
    if len(values) <= WHOLE_UP_TO:
        return values
    return values.unfold(0, RUN_LENGTH, (len(values) - RUN_LENGTH) // (RUNS - 1))


def tensor_digest(weights: Weights) -> str:
    """Return the digest of every tensor's name, shape and samples.

    The samples are taken in fp16, so that a model has one digest in every file format and in memory.
    """
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name]
        digest.update(f"{name} {list(tensor.shape)}".encode())
        digest.update(_samples(tensor).to("cpu", torch.float16).numpy().tobytes())
    return digest.hexdigest()[:DIGEST_LENGTH]


def norm_digest(tensors: Iterable[Tensor]) -> str:
    """Return the digest of these tensors' norms, which follow a change of even one row. A GPU sums them at once."""
    norms = [torch.linalg.vector_norm(tensor.float()) for tensor in tensors]
    return digest_of([float(norm) for norm in norms])


def format_1_tensor_digest(weights: Weights) -> str:
    """Return the digest by which a calibration of format 1 knows its DiT."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        values = weights[name].flatten()
        digest.update(values[:: len(values) // 61 + 1].to("cpu", torch.float16).numpy().tobytes())
    return digest.hexdigest()[:DIGEST_LENGTH]
