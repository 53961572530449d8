"""Launching `masked_attention.cu`. The number of keys is an argument, so a new prompt compiles and plans nothing."""

import ctypes
import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from hydit.backends.hopper import HEAD_DIM, nvrtc
from hydit.backends.hopper.nvrtc import TILE_KEYS, Kernel, driver_context, load_module, require_layout, tensor_map
from hydit.stages.layers import MASKED

CHUNK_CHANNELS = 64
STAGES = 3
SHARED_BYTES = 2 * STAGES * TILE_KEYS * HEAD_DIM * 2 + nvrtc.SPARE_BYTES
MACROS = {
    "BFLOAT16": 1,
    "HEAD": HEAD_DIM,
    "PADDED_HEAD": HEAD_DIM,
    "CHUNK_CHANNELS": CHUNK_CHANNELS,
    "STAGES": STAGES,
    **nvrtc.MACROS,
}

_Maps = nvrtc.TensorMap * 2
_COUNTS = ("query_stride", "batch", "kv_heads", "group_size", "tokens", "image_tiles", "tiles", "biased_tiles")


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "out", "bias")),
        *((name, ctypes.c_float) for name in ("rate", "bias_factor")),
        *((name, ctypes.c_int) for name in _COUNTS),
    )


@cache
def _kernel(engine_dir: Path, device: torch.device) -> Kernel:
    module = load_module(engine_dir, __package__, "masked_attention.cu", MACROS)
    return Kernel(module, "masked_attention", nvrtc.THREADS, SHARED_BYTES)


def masked_attention(engine_dir: Path, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor, *prefix: Tensor) -> Tensor:
    """Do what `layers.attend` does, in bf16. Tensors may be slices of a fused projection."""
    batch, seq_len, heads, _ = q.shape
    kv_heads = k.shape[2]
    text_len = attn_mask.shape[1]
    prefix = tuple(map(Tensor.contiguous, prefix))
    require_layout(q, (batch, seq_len, heads, HEAD_DIM), torch.bfloat16)
    for tensor, keys in zip((k, v, *prefix), (seq_len, seq_len, text_len, text_len), strict=False):
        require_layout(tensor, (batch, keys, kv_heads, HEAD_DIM), torch.bfloat16)
    image_len = seq_len if prefix else seq_len - text_len
    image = (k[:, :image_len], v[:, :image_len])
    prompt = prefix or (k[:, image_len:], v[:, image_len:])

    bias = _in_whole_tiles(attn_mask.float(), image_len)
    out = q.new_empty(batch, seq_len, heads * HEAD_DIM)
    problem = _Problem(
        queries=q.data_ptr(),
        out=out.data_ptr(),
        bias=bias.data_ptr(),
        rate=math.log2(math.e) / math.sqrt(HEAD_DIM),
        bias_factor=math.sqrt(HEAD_DIM),
        query_stride=nvrtc.token_stride(q),
        batch=batch,
        kv_heads=kv_heads,
        group_size=heads // kv_heads,
        tokens=seq_len,
        image_tiles=math.ceil(image_len / TILE_KEYS),
        tiles=math.ceil(image_len / TILE_KEYS) + math.ceil(text_len / TILE_KEYS),
        biased_tiles=bias.shape[1] // TILE_KEYS,
    )
    strips = math.ceil(seq_len / nvrtc.STRIP_QUERIES) * problem.group_size
    grid = nvrtc.persistent_grid(strips, kv_heads * batch, q.device)
    with driver_context(q.device):
        maps = (_Maps(*(tensor_map(tensor, CHUNK_CHANNELS) for tensor in pair)) for pair in (image, prompt))
        _kernel(engine_dir, q.device).launch(grid, torch.cuda.current_stream(q.device), *maps, problem)
    return out


def _in_whole_tiles(attn_mask: Tensor, image_len: int) -> Tensor:
    """Hide what lies past the prompt's keys in their last tile, and before them, what lies past the image's."""
    spare = (-image_len % TILE_KEYS, -attn_mask.shape[1] % TILE_KEYS)
    if any(spare):
        attn_mask = F.pad(F.pad(attn_mask, spare, value=MASKED), (image_len % TILE_KEYS, 0))
    return attn_mask.contiguous()
