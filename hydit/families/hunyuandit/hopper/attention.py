"""Launching `attention.cu`. Tensors are [batch, seq_len, heads, 88], and may be slices of a fused projection."""

import ctypes
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hydit.backends.hopper import nvrtc
from hydit.backends.hopper.nvrtc import (
    SPARE_BYTES,
    STRIP_QUERIES,
    THREADS,
    TILE_KEYS,
    Kernel,
    require_layout,
    tensor_map,
)
from hydit.errors import EngineError
from hydit.families.hunyuandit.hopper import HEAD_DIM
from hydit.families.hunyuandit.stages.layers import EPSILON, Epilogue, Epilogues, HeadNorm
from hydit.stages.quantization import FP8, INT8, OutputQuantization

PADDED_HEAD_DIM = 96
CHUNK_CHANNELS = 32
STAGES = 4
TILE_BYTES = TILE_KEYS * PADDED_HEAD_DIM * 2
SHARED_BYTES = 2 * STAGES * TILE_BYTES + STRIP_QUERIES * HEAD_DIM * 2 + SPARE_BYTES
RESIDENT_TILES = 3  # So many keys go to `attention_to_few_keys`, whose warps all have queries.
BLOCK_QUERIES = THREADS // 2
FEW_KEYS_SHARED_BYTES = 2 * RESIDENT_TILES * TILE_BYTES + BLOCK_QUERIES * HEAD_DIM * 2 + SPARE_BYTES
STRIPS_TO_A_BLOCK = 6  # With fewer, loading the keys counts for more.
KEY_WARPS = 4
NO_EPILOGUES = Epilogues()


class _HeadNorm(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in HeadNorm._fields)


class _Epilogue(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in Epilogue._fields)


class _Problem(ctypes.Structure):
    _fields_ = (
        ("queries", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("output_scale", ctypes.c_void_p),
        ("query_epilogue", _Epilogue),
        ("value_epilogue", _Epilogue),
        ("output_factor", ctypes.c_float),
        ("rate", ctypes.c_float),
        ("query_stride", ctypes.c_int),
        ("batch", ctypes.c_int),
        ("heads", ctypes.c_int),
        ("tokens", ctypes.c_int),
        ("keys", ctypes.c_int),
    )


class _Kernels(NamedTuple):
    attention: Kernel
    attention_to_few_keys: Kernel
    prepare_keys: Kernel


def macros(dtype: torch.dtype, output_dtype: torch.dtype) -> dict[str, object]:
    return {
        "BFLOAT16": int(dtype == torch.bfloat16),
        "OUTPUT_FP8": int(output_dtype == FP8.dtype),
        "OUTPUT_INT8": int(output_dtype == INT8.dtype),
        "EPSILON": f"{EPSILON}f",
        "HEAD": HEAD_DIM,
        "PADDED_HEAD": PADDED_HEAD_DIM,
        "CHUNK_CHANNELS": CHUNK_CHANNELS,
        "STAGES": STAGES,
        "RESIDENT_TILES": RESIDENT_TILES,
        **nvrtc.MACROS,
    }


def attend(
    engine_dir: Path,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_norm: HeadNorm,
    key_norm: HeadNorm | None = None,
    quantization: OutputQuantization | None = None,
    epilogues: Epilogues = NO_EPILOGUES,
) -> Tensor:
    """The text's keys have no `key_norm`: they are normalised once for a prompt."""
    quantization = quantization or OutputQuantization(q.dtype)
    batch, seq_len, heads, _ = q.shape
    require_layout(q, (batch, seq_len, heads, HEAD_DIM), q.dtype)
    for tensor in (k, v):
        require_layout(tensor, (batch, k.shape[1], heads, HEAD_DIM), q.dtype)
    scale = None if quantization.scale is None else quantization.scale.to(q.dtype)
    out = torch.empty(batch, seq_len, heads * HEAD_DIM, dtype=quantization.dtype, device=q.device)
    problem = _Problem(
        queries=q.data_ptr(),
        out=out.data_ptr(),
        output_scale=None if scale is None else scale.data_ptr(),
        query_epilogue=_epilogue_addresses(epilogues.query, q),
        value_epilogue=_epilogue_addresses(epilogues.value, v),
        output_factor=1 / quantization.step,
        rate=math.log2(math.e) / math.sqrt(HEAD_DIM),
        query_stride=nvrtc.token_stride(q),
        batch=batch,
        heads=heads,
        tokens=seq_len,
        keys=k.shape[1],
    )
    stream = torch.cuda.current_stream(q.device)
    with nvrtc.driver_context(q.device):
        kernels = _kernels(engine_dir, q.device, q.dtype, out.dtype)
        k = _prepared_keys(kernels.prepare_keys, k, epilogues.key, key_norm)
        arguments = (
            tensor_map(k, CHUNK_CHANNELS),
            tensor_map(v, CHUNK_CHANNELS),
            problem,
            _addresses(query_norm, q),
        )
        if k.shape[1] <= RESIDENT_TILES * TILE_KEYS:
            kernels.attention_to_few_keys.launch(_grid_for_few_keys(q), stream, *arguments)
        else:
            grid = nvrtc.persistent_grid(math.ceil(seq_len / STRIP_QUERIES), heads * batch, q.device)
            kernels.attention.launch(grid, stream, *arguments)
    return out


@cache  # For good, since CUDA graphs hold their addresses.
def _kernels(engine_dir: Path, device: torch.device, dtype: torch.dtype, output_dtype: torch.dtype) -> _Kernels:
    module = nvrtc.load_module(engine_dir, __package__, "attention.cu", macros(dtype, output_dtype))
    return _Kernels(
        Kernel(module, "attention", THREADS, SHARED_BYTES),
        Kernel(module, "attention_to_few_keys", THREADS, FEW_KEYS_SHARED_BYTES),
        Kernel(module, "prepare_keys", 32 * KEY_WARPS),
    )


def _grid_for_few_keys(q: Tensor) -> nvrtc.Grid:
    batch, seq_len, heads, _ = q.shape
    strips = math.ceil(seq_len / BLOCK_QUERIES)
    to_fill_the_gpu = min(strips, nvrtc.multiprocessors(q.device) // (heads * batch))
    return max(math.ceil(strips / STRIPS_TO_A_BLOCK), to_fill_the_gpu), heads, batch


def _address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> int:
    if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, device) or not tensor.is_contiguous():
        raise EngineError(
            "hydit's attention kernel needs a contiguous {dtype}{shape} for a norm or an epilogue",
            dtype=dtype,
            shape=list(shape),
        )
    return tensor.data_ptr()


def _addresses(norm: HeadNorm, x: Tensor) -> _HeadNorm:
    affine = (_address(tensor, x.dtype, (HEAD_DIM,), x.device) for tensor in (norm.weight, norm.bias))
    table_shape = (x.shape[1], HEAD_DIM // 2)
    tables = (_address(tensor, torch.float32, table_shape, x.device) for tensor in (norm.cos, norm.sin))
    return _HeadNorm(*affine, *tables)


def _epilogue_addresses(epilogue: Epilogue | None, x: Tensor) -> _Epilogue:
    if epilogue is None:
        return _Epilogue()
    shape = (x.shape[2] * HEAD_DIM,)
    return _Epilogue(*(None if tensor is None else _address(tensor, x.dtype, shape, x.device) for tensor in epilogue))


def _prepared_keys(kernel: Kernel, k: Tensor, epilogue: Epilogue | None, norm: HeadNorm | None) -> Tensor:
    batch, seq_len, heads, _ = k.shape
    padded = k.new_empty(batch, seq_len, heads, PADDED_HEAD_DIM)
    pointers = map(ctypes.c_void_p, (k.data_ptr(), padded.data_ptr()))
    operations = (_epilogue_addresses(epilogue, k), _addresses(norm, k) if norm else _HeadNorm())
    sizes = map(ctypes.c_int, (nvrtc.token_stride(k), batch, seq_len, heads))
    grid = (math.ceil(batch * seq_len / KEY_WARPS), 1, 1)
    kernel.launch(grid, torch.cuda.current_stream(k.device), *pointers, *operations, *sizes)
    return padded
