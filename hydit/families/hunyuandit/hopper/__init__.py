"""HunyuanDiT's own attention kernel for Hopper GPUs, which beats PyTorch's kernels there."""

from pathlib import Path
from typing import Any

from torch import Tensor

HEAD_DIM = 88


def hopper_attention(engine_dir: Path, *arguments: Any, **options: Any) -> Tensor:
    from hydit.families.hunyuandit.hopper.attention import attend  # It needs CUDA's bindings.

    return attend(engine_dir, *arguments, **options)
