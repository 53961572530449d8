"""Where the kernel can run, and the digest of its source. This imports nothing of CUDA's."""

import hashlib
from functools import cache
from pathlib import Path

import torch

from hydit.model.architecture import Architecture

HEAD_SIZE = 88
HOPPER = (9, 0)
CUBINS = "cubins"
"""Its folder within the engine folder."""


def suits(arch: Architecture, dtype: torch.dtype, device: torch.device | None) -> bool:
    if arch.head_size != HEAD_SIZE or dtype not in (torch.float16, torch.bfloat16):
        return False
    return device is not None and device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER


@cache
def kernel_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.iterdir()):
        if path.suffix in (".py", ".cu", ".cuh"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
