"""A DiT of meta tensors, as some settings would load it. Engines are built from that alone."""

import torch

from hydit.model.architecture import Architecture
from hydit.model.dit import DiT
from hydit.model.eight_bit import BY_NAME
from hydit.model.precision import DTYPES
from hydit.request.settings import Settings
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.quantize import convert_meta_dit
from hydit.weights.scales import stored_scales


def meta_dit(settings: Settings, checkpoint: Checkpoint | None, precision: str) -> DiT:
    """With no `checkpoint`, that of the released models."""
    arch = checkpoint.arch if checkpoint else Architecture()
    dit = DiT.meta(arch, DTYPES.get(precision, torch.float16))
    if precision not in BY_NAME:
        return dit
    # Before calibration no sublayer is known to stay in 16 bits, and the first run builds any engines for those.
    scales = stored_scales(settings, checkpoint, precision) if checkpoint else None
    return convert_meta_dit(dit, scales.sensitive if scales else [], BY_NAME[precision])
