"""What the two kernels have in common: their tiles, and how those are described to the copy engine."""

import ctypes
import math

import torch
from cuda.bindings import driver
from torch import Tensor

from hydit.backends.hopper.nvrtc import Grid, checked
from hydit.errors import EngineError

STRIP_QUERIES = 128
TILE_KEYS = 128
CLUSTER_BLOCKS = 2
THREADS = 384
MACROS = {"STRIP_QUERIES": STRIP_QUERIES, "TILE_KEYS": TILE_KEYS, "CLUSTER_BLOCKS": CLUSTER_BLOCKS, "THREADS": THREADS}
SPARE_BYTES = 2048  # Of shared memory, for alignment and the barriers.
TMA_ALIGNMENT = 16  # Bytes.

TensorMap = ctypes.c_uint64 * 16


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def persistent_grid(strips: int, heads: int, device: torch.device) -> Grid:
    """Return a grid of whole clusters, for so many heads of keys that each serve so many strips of queries."""
    clusters = math.ceil(strips / CLUSTER_BLOCKS) * heads
    return min(clusters, multiprocessors(device) // CLUSTER_BLOCKS) * CLUSTER_BLOCKS, 1, 1


def token_stride(tensor: Tensor) -> int:
    """PyTorch reports any stride for an axis of one."""
    return tensor.stride(1) if tensor.shape[1] > 1 else tensor.stride(0)


def require_layout(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """The kernel sees only addresses, and would read a wrong tensor as a right one."""
    stride = token_stride(tensor)
    wanted = (shape[1] * stride, stride, shape[3], 1)
    strides = zip(tensor.shape, tensor.stride(), wanted, strict=True)
    is_laid_out = all(size == 1 or actual == expected for size, actual, expected in strides)
    is_aligned = tensor.data_ptr() % TMA_ALIGNMENT == 0 and stride * tensor.element_size() % TMA_ALIGNMENT == 0
    is_right_type = tensor.dtype == dtype and dtype in (torch.float16, torch.bfloat16)
    if not (tensor.shape == shape and is_right_type and is_laid_out and is_aligned):
        given = f"{tensor.dtype}{list(tensor.shape)} with strides {list(tensor.stride())}"
        raise EngineError("hydit's attention kernel cannot take {given}", given=given)


def tensor_map(tensor: Tensor, chunk_channels: int) -> ctypes.Array[ctypes.c_uint64]:
    """A chunk is as wide as its swizzle. TMA counts axes from the innermost."""
    batch, keys, heads, channels = tensor.shape
    strides = (channels, token_stride(tensor), tensor.stride(0) if batch > 1 else keys * token_stride(tensor))
    box = (chunk_channels, 1, TILE_KEYS // CLUSTER_BLOCKS, 1)
    reply = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4,
        tensor.data_ptr(),
        [driver.cuuint64_t(size) for size in (channels, heads, keys, batch)],
        [driver.cuuint64_t(stride * tensor.element_size()) for stride in strides],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1) for _ in box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{chunk_channels * tensor.element_size()}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encoded = checked(reply)
    return TensorMap.from_buffer_copy(ctypes.string_at(encoded.getPtr(), ctypes.sizeof(TensorMap)))
