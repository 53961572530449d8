"""Compiling, loading and launching CUDA C++ with the NVRTC and the bindings that PyTorch's wheels bring."""

import ctypes
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from hydit.backends.hopper import CUBINS, kernel_digest
from hydit.errors import EngineError
from hydit.host.files import read_sealed, write_sealed

SOURCES = Path(__file__).parent

Grid = tuple[int, int, int]


def checked(reply: Sequence[Any]) -> Any:
    """The bindings return a status, and then any result."""
    status, *results = reply
    if int(status) != 0:
        raise EngineError("a CUDA call for hydit's attention kernel failed with {status}", status=status.name)
    return results[0] if results else None


def compile_cubin(file_name: str, macros: Mapping[str, object]) -> tuple[bytes, str]:
    """Machine code for Hopper, and the compiler's report. It needs no GPU."""
    options = ["--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v", f"--include-path={SOURCES}"]
    options += [f"-D{name}={value}" for name, value in macros.items()]
    program = checked(nvrtc.nvrtcCreateProgram((SOURCES / file_name).read_bytes(), file_name.encode(), 0, [], []))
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


def cached_cubin(path: Path, file_name: str, macros: Mapping[str, object]) -> bytes:
    cubin = read_sealed(path)
    if cubin is None:
        cubin, _ = compile_cubin(file_name, macros)
        with suppress(OSError):  # The folder may be read-only.
            write_sealed(path, cubin)
    return cubin


def load_module(engine_dir: Path, file_name: str, macros: Mapping[str, object]) -> Any:
    """Call this within `driver_context`. The engine folder keeps what it compiles."""
    recipe = hashlib.sha256(f"{kernel_digest()} {torch.version.cuda} {file_name} {macros}".encode())
    path = engine_dir / CUBINS / f"attention-{recipe.hexdigest()[:12]}"
    return checked(driver.cuModuleLoadData(cached_cubin(path, file_name, macros)))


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
