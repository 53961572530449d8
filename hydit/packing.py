"""Many tensors cut from few allocations.

One at a time, PyTorch would round away a tenth of a model's size on the GPU, and a third in pinned memory.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hydit.model.layers import Weights

ALIGNMENT = 512  # Bytes, as PyTorch's own allocations have.
PINNED_SLAB = 2**28  # PyTorch rounds pinned allocations up to a power of two.


def allocate_like(outline: Weights, device: torch.device, pinned: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Empty tensors, whose memory is taken as they are asked for. A GPU reads `pinned` host memory much faster."""
    spaces = {name: -(-like.nbytes // ALIGNMENT) * ALIGNMENT for name, like in outline.items()}
    slab, left = torch.empty(0), sum(spaces.values())
    for name, like in outline.items():
        if len(slab) < (space := spaces[name]):
            size = max(space, min(left, PINNED_SLAB)) if pinned else left
            slab = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
        yield name, slab[: like.nbytes].view(like.dtype).view(like.shape)
        slab, left = slab[space:], left - space
