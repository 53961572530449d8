"""Loading the encoders and the VAE through transformers and diffusers, from local files only."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from hydit.errors import InputError, first_line
from hydit.model.architecture import Shapes
from hydit.weights.checkpoint import name_a_few


def _hidden_progress_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **(kwargs | {"disable": True}))


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Silences the libraries' reports of unused tensors, which the released files are full of."""
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    libraries = (diffusers_logging, transformers_logging)
    before = [library.get_verbosity() for library in libraries]
    for library in libraries:
        library.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(_hidden_progress_bar)
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Each file format has errors of its own.
        cause = first_line(error)
        raise InputError(f"cannot load {folder} ({cause}); remove the damaged file and download it again") from error
    finally:
        transformers_logging.set_tqdm_hook(hook)
        for library, verbosity in zip(libraries, before, strict=True):
            library.set_verbosity(verbosity)


def load_pretrained(model_class: Any, folder: Path, **options: Any) -> Any:
    """Both libraries would fill a missing tensor with noise and carry on."""
    with reading(folder):
        model, info = model_class.from_pretrained(folder, local_files_only=True, output_loading_info=True, **options)
    missing = info["missing_keys"]
    if missing:
        raise InputError(f"the weights in {folder} lack {name_a_few(missing)}; download them again")
    return model.eval().requires_grad_(False)


def linear_shapes(model_class: Any, folder: Path) -> Shapes:
    """The linear layers of a text encoder, from its config alone."""
    with reading(folder), torch.device("meta"):
        config = model_class.config_class.from_pretrained(folder, local_files_only=True)
        encoder = model_class(config).encoder
    shapes: Shapes = {}
    for name, module in encoder.named_modules(prefix="encoder"):
        if isinstance(module, torch.nn.Linear):
            shapes[f"{name}.weight"] = tuple(module.weight.shape)
    return shapes
