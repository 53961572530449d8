"""Loading the encoders and the VAE through transformers and diffusers, from local files only."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from hydit.errors import InputError, first_line
from hydit.host.records import read_json
from hydit.model.architecture import Shapes
from hydit.weights.checkpoint import name_a_few, read_file
from hydit.weights.layout import DIFFUSERS_WEIGHTS, ENCODER_WEIGHTS, first_file, variant_of
from hydit.weights.single_file import BERT_PREFIX, T5_PREFIX, VAE_PREFIX, has_ldm_names, packed_shapes, under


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
    file = first_file(folder, ENCODER_WEIGHTS + DIFFUSERS_WEIGHTS)
    with reading(folder):
        if file and packed_shapes(file):
            model, missing = _load_packed(model_class, file, **options)
        else:
            variant = variant_of(file) if file else None
            options |= {"variant": variant, "local_files_only": True, "output_loading_info": True}
            model, info = model_class.from_pretrained(folder, **options)
            missing = info["missing_keys"]
    if missing:
        raise InputError(f"the weights in {folder} lack {name_a_few(missing)}; download them again")
    return model.eval().requires_grad_(False)


def _load_packed(model_class: Any, file: Path, **options: Any) -> tuple[Any, Iterable[str]]:
    """One component of ComfyUI's single file, and the tensors that it lacks."""
    state = read_file(file)
    config = read_json(file.with_name("config.json"))
    if "model_type" in config:
        tensors = under(BERT_PREFIX if config["model_type"] == "bert" else T5_PREFIX, state)
        model, info = model_class.from_pretrained(None, state_dict=tensors, output_loading_info=True, **options)
        return model, info["missing_keys"]

    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    tensors = under(VAE_PREFIX, state)
    if has_ldm_names(tensors):
        tensors = convert_ldm_vae_checkpoint(tensors, config)
    model = model_class.from_config(config)
    return model, model.load_state_dict(tensors, strict=False).missing_keys


def encoder_shapes(model_class: Any, folder: Path) -> Shapes:
    """The tensors in the layers of a text encoder, from its config alone."""
    with reading(folder), torch.device("meta"):
        config = model_class.config_class.from_pretrained(folder, local_files_only=True)
        encoder = model_class(config).encoder
    parameters = encoder.named_parameters(prefix="encoder")
    return {name: tuple(tensor.shape) for name, tensor in parameters if "embed_tokens" not in name}
