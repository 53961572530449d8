"""Launching `masked_attention.cu`. The number of keys is an argument, so a new prompt compiles and plans nothing."""

import ctypes
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.backends.hopper import MASKED_HEAD_SIZE, nvrtc
from hydit.backends.hopper.nvrtc import TILE_KEYS, Kernel, driver_context, load_module, require_layout, tensor_map
from hydit.stages.layers import HIDDEN

CHUNK_CHANNELS = 64
STAGES = 3
SHARED_BYTES = 2 * STAGES * TILE_KEYS * MASKED_HEAD_SIZE * 2 + nvrtc.SPARE_BYTES
MACROS = {
    "BFLOAT16": 1,
    "HEAD": MASKED_HEAD_SIZE,
    "PADDED_HEAD": MASKED_HEAD_SIZE,
    "CHUNK_CHANNELS": CHUNK_CHANNELS,
    "STAGES": STAGES,
    **nvrtc.MACROS,
}

_Maps = nvrtc.TensorMap * 2
_COUNTS = ("query_stride", "batch", "key_heads", "sharers", "tokens", "picture_tiles", "tiles", "biased_tiles")


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "out", "bias")),
        *((name, ctypes.c_float) for name in ("rate", "bias_factor")),
        *((name, ctypes.c_int) for name in _COUNTS),
    )


_loaded: dict[torch.device, Kernel] = {}


def masked_attention(engine_dir: Path, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor, *prefix: Tensor) -> Tensor:
    """Do what `layers.attend` does, in bf16. Tensors may be slices of a fused projection."""
    batch, tokens, heads, _ = q.shape
    key_heads = k.shape[2]
    length = key_bias.shape[1]
    prefix = tuple(map(Tensor.contiguous, prefix))
    require_layout(q, (batch, tokens, heads, MASKED_HEAD_SIZE), torch.bfloat16)
    for tensor, keys in zip((k, v, *prefix), (tokens, tokens, length, length), strict=False):
        require_layout(tensor, (batch, keys, key_heads, MASKED_HEAD_SIZE), torch.bfloat16)
    own = tokens if prefix else tokens - length
    picture = (k[:, :own], v[:, :own])
    prompt = prefix or (k[:, own:], v[:, own:])

    bias = _in_whole_tiles(key_bias.float(), own)
    out = q.new_empty(batch, tokens, heads * MASKED_HEAD_SIZE)
    problem = _Problem(
        queries=q.data_ptr(),
        out=out.data_ptr(),
        bias=bias.data_ptr(),
        rate=math.log2(math.e) / math.sqrt(MASKED_HEAD_SIZE),
        bias_factor=math.sqrt(MASKED_HEAD_SIZE),
        query_stride=nvrtc.token_stride(q),
        batch=batch,
        key_heads=key_heads,
        sharers=heads // key_heads,
        tokens=tokens,
        picture_tiles=math.ceil(own / TILE_KEYS),
        tiles=math.ceil(own / TILE_KEYS) + math.ceil(length / TILE_KEYS),
        biased_tiles=bias.shape[1] // TILE_KEYS,
    )
    strips = math.ceil(tokens / nvrtc.STRIP_QUERIES) * problem.sharers
    grid = nvrtc.persistent_grid(strips, key_heads * batch, q.device)
    with driver_context(q.device):
        if q.device not in _loaded:
            module = load_module(engine_dir, "masked_attention.cu", MACROS)
            _loaded[q.device] = Kernel(module, "masked_attention", nvrtc.THREADS, SHARED_BYTES)
        maps = (_Maps(*(tensor_map(tensor, CHUNK_CHANNELS) for tensor in pair)) for pair in (picture, prompt))
        _loaded[q.device].launch(grid, torch.cuda.current_stream(q.device), *maps, problem)
    return out


def _in_whole_tiles(key_bias: Tensor, picture_keys: int) -> Tensor:
    """Hide what lies past the prompt's keys in their last tile, and before them, what lies past the picture's."""
    spare = (-picture_keys % TILE_KEYS, -key_bias.shape[1] % TILE_KEYS)
    if any(spare):
        key_bias = F.pad(F.pad(key_bias, spare, value=HIDDEN), (picture_keys % TILE_KEYS, 0))
    return key_bias.contiguous()
