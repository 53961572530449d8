"""Launching `attention.cu`. Tensors are [batch, tokens, heads, 88], and may be slices of a fused projection."""

import ctypes
import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from hydit.backends.hopper import CUBINS, HEAD_SIZE, kernel_digest
from hydit.backends.hopper.nvrtc import Grid, Kernel, cached_cubin, checked, driver_context
from hydit.errors import EngineError
from hydit.stages.eight_bit import FP8, INT8, OutputQuantization
from hydit.stages.layers import EPSILON, NO_EPILOGUES, Epilogue, Epilogues, HeadNorm

PADDED_HEAD_SIZE = 96
STRIP_QUERIES = 128
TILE_KEYS = 128
CHUNK_CHANNELS = 32  # The width of the 64-byte swizzle.
STAGES = 4
CLUSTER_BLOCKS = 2
THREADS = 384
RING_BYTES = STAGES * TILE_KEYS * PADDED_HEAD_SIZE * 2
SHARED_BYTES = 2 * RING_BYTES + STRIP_QUERIES * HEAD_SIZE * 2 + 2048  # With room for alignment and the barriers.
RESIDENT_TILES = 3  # So many keys go to `attention_to_few_keys`, whose warps all have queries.
BLOCK_QUERIES = THREADS // 2
FEW_KEYS_SHARED_BYTES = (2 * RESIDENT_TILES * TILE_KEYS * PADDED_HEAD_SIZE + BLOCK_QUERIES * HEAD_SIZE) * 2 + 2048
STRIPS_TO_A_BLOCK = 6  # With fewer, loading the keys counts for more.
KEY_WARPS = 4
TMA_ALIGNMENT = 16  # Bytes.

_TensorMap = ctypes.c_uint64 * 16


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


_loaded: dict[tuple[torch.device, torch.dtype, torch.dtype], _Kernels] = {}
"""For good, since CUDA graphs hold their addresses."""


def macros(dtype: torch.dtype, output_dtype: torch.dtype) -> dict[str, object]:
    return {
        "BFLOAT16": int(dtype == torch.bfloat16),
        "OUTPUT_FP8": int(output_dtype == FP8.dtype),
        "OUTPUT_INT8": int(output_dtype == INT8.dtype),
        "EPSILON": f"{EPSILON}f",
        "STRIP_QUERIES": STRIP_QUERIES,
        "TILE_KEYS": TILE_KEYS,
        "CHUNK_CHANNELS": CHUNK_CHANNELS,
        "STAGES": STAGES,
        "RESIDENT_TILES": RESIDENT_TILES,
        "CLUSTER_BLOCKS": CLUSTER_BLOCKS,
        "THREADS": THREADS,
    }


class HopperAttention:
    """A `NormedAttention`. The engine folder keeps what it compiles."""

    def __init__(self, engine_dir: Path) -> None:
        self._folder = engine_dir / CUBINS

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        query_norm: HeadNorm,
        key_norm: HeadNorm | None = None,
        quantization: OutputQuantization | None = None,
        epilogues: Epilogues = NO_EPILOGUES,
    ) -> Tensor:
        quantization = quantization or OutputQuantization(q.dtype)
        batch, tokens, heads, _ = q.shape
        _require_layout(q, q.shape, q.dtype)
        for tensor in (k, v):
            _require_layout(tensor, (batch, k.shape[1], heads, HEAD_SIZE), q.dtype)
        scale = None if quantization.scale is None else quantization.scale.to(q.dtype)
        out = torch.empty(batch, tokens, heads * HEAD_SIZE, dtype=quantization.dtype, device=q.device)
        problem = _Problem(
            queries=q.data_ptr(),
            out=out.data_ptr(),
            output_scale=None if scale is None else scale.data_ptr(),
            query_epilogue=_epilogue_addresses(epilogues.query, q),
            value_epilogue=_epilogue_addresses(epilogues.value, v),
            output_factor=1 / quantization.step,
            rate=math.log2(math.e) / math.sqrt(HEAD_SIZE),
            query_stride=_token_stride(q),
            batch=batch,
            heads=heads,
            tokens=tokens,
            keys=k.shape[1],
        )
        stream = torch.cuda.current_stream(q.device)
        with driver_context(q.device):
            kernels = self._kernels(q.device, q.dtype, out.dtype)
            k = _prepared_keys(kernels.prepare_keys, k, epilogues.key, key_norm)
            arguments = (_tensor_map(k), _tensor_map(v), problem, _addresses(query_norm, q))
            if k.shape[1] <= RESIDENT_TILES * TILE_KEYS:
                kernels.attention_to_few_keys.launch(_grid_for_few_keys(q), stream, *arguments)
            else:
                kernels.attention.launch(_grid(q), stream, *arguments)
        return out

    def _kernels(self, device: torch.device, dtype: torch.dtype, output_dtype: torch.dtype) -> _Kernels:
        key = (device, dtype, output_dtype)
        if key not in _loaded:
            recipe = f"{kernel_digest()} {torch.version.cuda} {dtype} {output_dtype}"
            path = self._folder / f"attention-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
            module = checked(driver.cuModuleLoadData(cached_cubin(path, "attention.cu", macros(dtype, output_dtype))))
            _loaded[key] = _Kernels(
                Kernel(module, "attention", THREADS, SHARED_BYTES),
                Kernel(module, "attention_to_few_keys", THREADS, FEW_KEYS_SHARED_BYTES),
                Kernel(module, "prepare_keys", 32 * KEY_WARPS),
            )
        return _loaded[key]


def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _grid(q: Tensor) -> Grid:
    batch, tokens, heads, _ = q.shape
    jobs = math.ceil(tokens / (STRIP_QUERIES * CLUSTER_BLOCKS)) * heads * batch
    return min(jobs, _multiprocessors(q.device) // CLUSTER_BLOCKS) * CLUSTER_BLOCKS, 1, 1


def _grid_for_few_keys(q: Tensor) -> Grid:
    batch, tokens, heads, _ = q.shape
    strips = math.ceil(tokens / BLOCK_QUERIES)
    to_fill_the_gpu = min(strips, _multiprocessors(q.device) // (heads * batch))
    return max(math.ceil(strips / STRIPS_TO_A_BLOCK), to_fill_the_gpu), heads, batch


def _token_stride(tensor: Tensor) -> int:
    """PyTorch reports any stride for an axis of one."""
    return tensor.stride(1) if tensor.shape[1] > 1 else tensor.stride(0)


def _require_layout(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """The kernel sees only addresses, and would read a wrong tensor as a right one."""
    stride = _token_stride(tensor)
    wanted = (shape[1] * stride, stride, HEAD_SIZE, 1)
    strides = zip(tensor.shape, tensor.stride(), wanted, strict=True)
    is_laid_out = all(size == 1 or actual == expected for size, actual, expected in strides)
    is_aligned = tensor.data_ptr() % TMA_ALIGNMENT == 0 and stride * tensor.element_size() % TMA_ALIGNMENT == 0
    is_right_type = tensor.dtype == dtype and dtype in (torch.float16, torch.bfloat16)
    if not (tensor.shape == shape and shape[3] == HEAD_SIZE and is_right_type and is_laid_out and is_aligned):
        given = f"{tensor.dtype}{list(tensor.shape)} with strides {list(tensor.stride())}"
        raise EngineError("hydit's attention kernel cannot take {given}", given=given)


def _address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> int:
    if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, device) or not tensor.is_contiguous():
        raise EngineError(
            "hydit's attention kernel needs a contiguous {dtype}{shape} for a norm or an epilogue",
            dtype=dtype,
            shape=list(shape),
        )
    return tensor.data_ptr()


def _addresses(norm: HeadNorm, x: Tensor) -> _HeadNorm:
    affine = (_address(tensor, x.dtype, (HEAD_SIZE,), x.device) for tensor in (norm.weight, norm.bias))
    table_shape = (x.shape[1], HEAD_SIZE // 2)
    tables = (_address(tensor, torch.float32, table_shape, x.device) for tensor in (norm.cos, norm.sin))
    return _HeadNorm(*affine, *tables)


def _epilogue_addresses(epilogue: Epilogue | None, x: Tensor) -> _Epilogue:
    if epilogue is None:
        return _Epilogue()
    shape = (x.shape[2] * HEAD_SIZE,)
    return _Epilogue(*(None if tensor is None else _address(tensor, x.dtype, shape, x.device) for tensor in epilogue))


def _prepared_keys(kernel: Kernel, k: Tensor, epilogue: Epilogue | None, norm: HeadNorm | None) -> Tensor:
    batch, tokens, heads, _ = k.shape
    padded = k.new_empty(batch, tokens, heads, PADDED_HEAD_SIZE)
    pointers = map(ctypes.c_void_p, (k.data_ptr(), padded.data_ptr()))
    operations = (_epilogue_addresses(epilogue, k), _addresses(norm, k) if norm else _HeadNorm())
    sizes = map(ctypes.c_int, (_token_stride(k), batch, tokens, heads))
    grid = (math.ceil(batch * tokens / KEY_WARPS), 1, 1)
    kernel.launch(grid, torch.cuda.current_stream(k.device), *pointers, *operations, *sizes)
    return padded


def _tensor_map(tensor: Tensor) -> Any:
    """TMA counts axes from the innermost."""
    batch, keys, heads, channels = tensor.shape
    strides = (channels, _token_stride(tensor), keys * _token_stride(tensor))
    box = (CHUNK_CHANNELS, 1, TILE_KEYS // CLUSTER_BLOCKS, 1)
    reply = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4,
        tensor.data_ptr(),
        [driver.cuuint64_t(size) for size in (channels, heads, keys, batch)],
        [driver.cuuint64_t(stride * tensor.element_size()) for stride in strides],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1) for _ in box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encoded = checked(reply)
    return _TensorMap.from_buffer_copy(ctypes.string_at(encoded.getPtr(), ctypes.sizeof(_TensorMap)))
