"""Compiling, loading and launching the kernels with the NVRTC and the bindings that PyTorch's wheels bring.

All kernels have the same tiles, which are described to the copy engine here.
"""

import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from hydit.backends.hopper import CUBINS
from hydit.errors import EngineError
from hydit.host.files import read_sealed, write_sealed
from hydit.host.installation import source_digest
from hydit.host.records import digest_of

Grid = tuple[int, int, int]


def checked(reply: Sequence[Any]) -> Any:
    """The bindings return a status, and then any result."""
    status, *results = reply
    if int(status) != 0:
        raise EngineError("a CUDA call for hydit's attention kernel failed with {status}", status=status.name)
    return results[0] if results else None


def compile_cubin(package: str, file_name: str, macros: Mapping[str, object]) -> tuple[bytes, str]:
    """Return machine code for Hopper from a file of this package, and the compiler's report. It needs no GPU."""
    options = ["--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v"]
    options += [f"--include-path={files(folder)}" for folder in (package, __package__)]
    options += [f"-D{name}={value}" for name, value in macros.items()]
    source = files(package).joinpath(file_name).read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram(source, file_name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        report = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, report))
        text = report.decode(errors="replace").rstrip("\0")
        if int(status) != 0:
            raise EngineError("NVRTC could not compile {file_name}:\n{text}", file_name=file_name, text=text)
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(engine_dir: Path, package: str, file_name: str, macros: Mapping[str, object]) -> bytes:
    digest = digest_of(source_digest(package, __package__), torch.version.cuda, file_name, macros)
    path = engine_dir / CUBINS / f"attention-{digest[:12]}"
    cubin = read_sealed(path)
    if cubin is None:
        cubin, _ = compile_cubin(package, file_name, macros)
        with suppress(OSError):  # The folder may be read-only.
            write_sealed(path, cubin)
    return cubin


def load_module(engine_dir: Path, package: str, file_name: str, macros: Mapping[str, object]) -> Any:
    """Call this within `driver_context`. The engine folder keeps what it compiles."""
    return checked(driver.cuModuleLoadData(cached_cubin(engine_dir, package, file_name, macros)))


@cache
def _primary_context(index: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))


@contextmanager
def driver_context(device: torch.device) -> Iterator[None]:
    """PyTorch's context, which a thread that has launched nothing yet would lack."""
    checked(driver.cuCtxPushCurrent(_primary_context(device.index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class Kernel:
    """One function of a module. It is made and launched within `driver_context`."""

    def __init__(self, module: Any, name: str, threads: int, shared_bytes: int = 0) -> None:
        self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
        self._threads = threads
        self._shared_bytes = shared_bytes
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def launch(self, grid: Grid, stream: torch.cuda.Stream, *arguments: Any) -> None:
        """Each argument is a ctypes value."""
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        block = (self._threads, 1, 1)
        launch = (self._shared_bytes, driver.CUstream(stream.cuda_stream), ctypes.addressof(addresses), 0)
        checked(driver.cuLaunchKernel(self._function, *grid, *block, *launch))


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
