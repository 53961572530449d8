"""The eager backend, which the others extend and are compared with, and what a backend's failure becomes."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from hydit.components.tiled_decoder import decode_leanly
from hydit.components.vae import Decoder, VaeDecoder
from hydit.errors import EngineError, HyditError, first_line, is_out_of_memory
from hydit.host.installation import source_digest
from hydit.host.system import IS_WINDOWS
from hydit.messages import Message, warn
from hydit.request.sizes import Size
from hydit.stages.block import run_in_chunks
from hydit.stages.stage import DiT, Runner, StepShape


class Variant(NamedTuple):
    """One of the implementations that a backend has for a shape."""

    backend: "Backend"
    title: str
    code: str
    """A digest of the source that decides its arithmetic."""
    load: Callable[[], Runner]
    has_int8_attention: bool = False


class Backend:
    name = "torch"
    graphs = False
    """Whether a step should be captured as a CUDA graph."""

    def __init__(self) -> None:
        self.library = f"PyTorch {torch.__version__}"
        self.notes: dict[StepShape, str] = {}
        """The choices made for each shape that has run."""

    def code(self, dit: DiT) -> str:
        """Return a digest of the source that decides how it runs this DiT."""
        return ""

    def runner(self, dit: DiT, shape: StepShape) -> Runner:
        """Do the one-time work for this shape."""
        return next(self.variants(dit, shape)).load()

    def variants(self, dit: DiT, shape: StepShape) -> Iterator[Variant]:
        """Yield the variants, fastest first.

        The next takes over if one fails to load, or is wrong on the user's weights.
        """
        yield Variant(self, self.name, "", lambda: partial(run_in_chunks, shape.chunk))

    def prefetch(self, dit: DiT, shape: StepShape) -> None:
        """Start a shape's one-time work in the background."""

    def prefetch_decoder(self, vae: VaeDecoder, size: Size) -> None:
        """Start a size's one-time work in the background."""

    def decoder(self, vae: VaeDecoder, size: Size) -> Decoder:
        """Do the one-time work for this size."""
        return partial(decode_leanly, vae)

    def runner_bytes(self, dit: DiT, shapes: Collection[StepShape], keeps_others: bool) -> float:
        """Return how much more of the GPU these shapes' runners will take, beside its others or in their place."""
        return 0

    def keep_free(self, size: float) -> None:
        """Leave so many bytes of the GPU's free memory to the job. Until it is told, it builds without the GPU."""

    def record_use(self, batches: list[int], size: Size) -> None:
        """Note a request's shapes. It is called on another thread, while the request is sampled."""


def fused_code(dit: DiT) -> str:
    """Return a digest of the source of all kernels that may run this DiT."""
    return source_digest(f"{__package__}.fused", f"{__package__}.hopper", "hydit.stages", *dit.kernel_modules)


def missing_toolchain() -> str | None:
    """Triton compiles a small C module to launch its kernels. What it lacks for that, and how to get it."""
    has_header = (Path(sysconfig.get_path("include")) / "Python.h").is_file()
    if IS_WINDOWS:  # triton-windows brings a compiler. An embedded Python, such as ComfyUI's, lacks the rest.
        if has_header and any(Path(sys.base_prefix).glob("libs/python3*.lib")):
            return None
        return Message(
            "Triton needs Python's folders include and libs. Copy them from any Python {version} into {folder}",
            version=sysconfig.get_python_version(),
            folder=Path(sys.base_prefix),
        )
    missing: list[str] = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        missing.append(Message("a C compiler"))
    if not has_header:
        missing.append("Python.h")
    if not missing:
        return None
    debian = f"apt install build-essential python{sysconfig.get_python_version()}-dev"
    return Message(
        "Triton needs {missing}. Run `{debian}`, or `dnf install gcc python3-devel`",
        missing=" and ".join(missing),
        debian=debian,
    )


def can_run_triton() -> bool:
    return find_spec("triton") is not None and not missing_toolchain()


@contextmanager
def backend_failures(name: str) -> Iterator[None]:
    """Running out of memory is never the backend's failure, and stays PyTorch's error in whatever words it came."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(str(error)) from error
        if isinstance(error, HyditError) or name == "torch":
            raise
        missing = missing_toolchain() if name == "fa" else None
        remedy = missing or Message("Run `hydit doctor`, or use another --infer-mode")
        raise EngineError(
            "{name} failed: {kind}: {cause}\n{remedy}",
            name=name,
            kind=type(error).__name__,
            cause=first_line(error),
            remedy=remedy,
        ) from error


@contextmanager
def ruling_out(title: str) -> Iterator[None]:
    """Turn the failure of one of several ways to run into a warning, so that the next gets its turn."""
    try:
        with backend_failures(title):
            yield
    except HyditError as error:
        warn("{title} is ruled out: {error}", title=title, error=error)
