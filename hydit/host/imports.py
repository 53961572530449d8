"""Spending less of a start on importing libraries."""

import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")

UNUSED_PACKAGES = ("pandas", "peft", "scipy", "sklearn", "timm", "torchaudio", "torchvision")
"""transformers, diffusers and PyTorch's exporter import these if they are installed. hydit needs none."""
SWITCH_SECONDS = 2e-4  # At Python's 5 ms, each of a loader's thousands of calls would wait that long for its turn.


def hide_unused_packages() -> None:
    """For a process that is hydit's alone: to the libraries, they are then not installed."""
    for name in UNUSED_PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Importing the libraries makes many objects and no garbage, and the collector would keep searching them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # With `unfreeze`, this makes them all old, without the search that would come next.
        gc.unfreeze()
        if was_enabled:
            gc.enable()


def are_model_libraries_imported() -> bool:
    return "transformers.modeling_utils" in sys.modules


def import_text_encoders() -> None:
    with without_garbage_collection():
        from transformers import BertModel, T5EncoderModel  # noqa: F401


def import_vae() -> None:
    with without_garbage_collection():
        from diffusers import AutoencoderKL  # noqa: F401


@contextmanager
def beside_imports(work: Callable[[], Result]) -> Iterator[Future[Result]]:
    """`work` runs on another thread. It must import nothing, since two threads could each get half of a package."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work)
            result.add_done_callback(lambda _: sys.setswitchinterval(usual))
            yield result
    finally:
        sys.setswitchinterval(usual)
