"""Whatever goes wrong inside a backend, as an error that names it and that another backend can answer."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from hydit.errors import EngineError, HyditError, first_line, is_out_of_memory


def missing_toolchain() -> str | None:
    """Triton compiles a small C module to launch its kernels. What it lacks for that, and how to get it."""
    missing = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        missing.append("a C compiler")
    if not (Path(sysconfig.get_path("include")) / "Python.h").is_file():
        missing.append("Python.h")
    if not missing:
        return None
    debian = f"apt install build-essential python{sysconfig.get_python_version()}-dev"
    return f"Triton needs {' and '.join(missing)}. Run `{debian}`, or `dnf install gcc python3-devel`"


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
        remedy = missing or "Run `hydit doctor`, or use another --infer-mode"
        raise EngineError(f"{name} failed: {type(error).__name__}: {first_line(error)}\n{remedy}") from error
