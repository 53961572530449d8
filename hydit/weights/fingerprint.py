"""Telling sets of weights apart without reading them whole."""

import hashlib

import torch

from hydit.model.layers import Weights


def fingerprint_of(weights: Weights) -> str:
    """From evenly spaced samples of every tensor, in fp16, so that it is quick and the same in every layout."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        values = weights[name].flatten()
        samples = values[:: len(values) // 61 + 1]
        digest.update(samples.to("cpu", torch.float16).numpy().tobytes())
    return digest.hexdigest()[:16]
