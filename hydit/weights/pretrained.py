"""Loading the encoders and the VAE through transformers and diffusers, from local files only."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from hydit.catalog import family_of_folder
from hydit.catalog.configs import require_unquantized
from hydit.catalog.layout import (
    DIFFUSERS_WEIGHTS,
    ENCODER_WEIGHTS,
    first_file,
    has_ldm_names,
    shards,
    under,
    variant_of,
)
from hydit.errors import InputError, first_line
from hydit.host.links import LINKED_MODELS, followed, real_path
from hydit.host.records import read_json
from hydit.stages.layers import Weights
from hydit.stages.stage import Shapes
from hydit.weights.checkpoint import name_a_few, read_shards
from hydit.weights.quantized import Dequantized
from hydit.weights.wan_vae import from_wan_names, has_wan_names


def _hidden_progress_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **(kwargs | {"disable": True}))


@contextmanager
def reading(source: Path) -> Iterator[None]:
    """Silence the libraries' reports of unused tensors, which the released files are full of."""
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    libraries = (diffusers_logging, transformers_logging)
    before = [library.get_verbosity() for library in libraries]
    for library in libraries:
        library.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(_hidden_progress_bar)
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception as error:  # Each file format has errors of its own.
        raise InputError(
            "cannot load {source} ({cause}); give the model's own files", source=source, cause=first_line(error)
        ) from error
    finally:
        transformers_logging.set_tqdm_hook(hook)
        for library, verbosity in zip(libraries, before, strict=True):
            library.set_verbosity(verbosity)


def require_plain_folder(folder: Path) -> None:
    """Refuse a component whose folder changes its weights in a way that hydit would not follow."""
    require_unquantized(folder)
    if (folder / "adapter_config.json").is_file():
        raise InputError(
            "{folder} holds a PEFT adapter beside its weights; move it out, and give it to --lora", folder=folder
        )


def load_pretrained(model_class: Any, folder: Path, **options: Any) -> Any:
    """Load a model whole. Both libraries would fill a missing tensor with noise, and drop a spare one."""
    file = first_file(folder, ENCODER_WEIGHTS + DIFFUSERS_WEIGHTS)
    if file is None:
        raise InputError("the weights in {folder} are no longer there; put them back", folder=folder)
    require_plain_folder(folder)
    config = read_json(folder / "config.json")
    state = _own_tensors(file)
    source = real_path(file) if LINKED_MODELS in folder.parts else folder  # The user knows it by that.
    options["ignore_mismatched_sizes"] = True  # They are named below.
    with reading(source):
        if state is not None:
            model, info = _from_state(model_class, config, state, **options)
        else:
            options |= {"variant": variant_of(file), "local_files_only": True, "output_loading_info": True}
            model, info = model_class.from_pretrained(folder, **options)
    for name, stored, wanted in sorted(info["mismatched_keys"]):
        raise InputError(
            "{source} has {name} as {stored}, and the model takes {wanted}; give the model's own",
            source=source,
            name=name,
            stored="x".join(map(str, stored)),
            wanted="x".join(map(str, wanted)),
        )
    if info["missing_keys"]:
        raise InputError(
            "the weights in {source} lack {missing}; give the model's own",
            source=source,
            missing=name_a_few(info["missing_keys"]),
        )
    unused = _within_layers(model, info["unexpected_keys"])
    if unused:
        raise InputError(
            "the weights in {source} have {unused}, for which the model's config has no place",
            source=source,
            unused=name_a_few(unused),
        )
    return model.eval().requires_grad_(False)


def _own_tensors(file: Path) -> Weights | None:
    """Return the tensors of a file that the libraries would misread: one of ComfyUI's, a quantised one, or a link."""
    prefix = family_of_folder(file.parent.parent).packed_in(file).get(file.parent.name, "")
    state = under(prefix, read_shards(file))
    tensors = Dequantized({name: value for name, value in state.items() if isinstance(value, torch.Tensor)}, file)
    is_comfyuis = prefix or has_ldm_names(state) or has_wan_names(state)
    is_link = any(followed(shard) != shard for shard in shards(file))
    return dict(tensors) if is_comfyuis or is_link or tensors.is_quantized else None


def _from_state(model_class: Any, config: dict[str, Any], state: Weights, /, **options: Any) -> tuple[Any, Any]:
    if "model_type" in config:
        if options.get("dtype") == "auto" and any(tensor.element_size() == 1 for tensor in state.values()):
            options["dtype"] = torch.float16
        return model_class.from_pretrained(None, state_dict=state, output_loading_info=True, **options)

    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    if has_ldm_names(state):
        # FLUX.2's has these two convolutions within its halves, and a batch norm that the converter would drop.
        state = {re.sub(r"^(en|de)coder\.(?=(post_)?quant_conv)", "", name): one for name, one in state.items()}
        state = convert_ldm_vae_checkpoint(state, config) | {name: state[name] for name in state if name[:3] == "bn."}
    elif has_wan_names(state):
        state = from_wan_names(state)
    model = model_class.from_config(config)
    fitting = {}
    mismatched = []
    wanted = model.state_dict()
    for name, tensor in state.items():
        own = wanted.get(name, tensor)
        if (tensor.ndim, own.ndim) == (5, 4):  # A causal kernel meets a single frame with its last plane.
            tensor = tensor[:, :, -1]
        if tensor.shape == own.shape:
            fitting[name] = tensor
        else:
            mismatched.append((name, tensor.shape, own.shape))
    return model, model.load_state_dict(fitting, strict=False)._asdict() | {"mismatched_keys": mismatched}


def _within_layers(model: Any, names: Iterable[str]) -> list[str]:
    """Released files also hold whole parts that no picture needs, such as T5's decoder. Those are left out."""
    parts = tuple(f"{name}." for name, _ in model.named_children())
    buffers = dict(model.named_buffers())
    own_names = (name.removeprefix("bert.") for name in names)
    return [name for name in own_names if name.startswith(parts) and name not in buffers]


def encoder_shapes(class_name: str, folder: Path) -> Shapes:
    """Return the shapes in the layers of one of transformers' text encoders, from its config alone."""
    import transformers

    model_class = getattr(transformers, class_name)
    with reading(folder), torch.device("meta"):
        config = model_class.config_class.from_pretrained(folder, local_files_only=True)
        return layer_shapes(model_class(config))


def layer_shapes(model: Any) -> Shapes:
    """Of a BERT or a T5, LoRAs reach only the part called `encoder`."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    in_encoder = {name: shape for name, shape in shapes.items() if name.startswith("encoder.")}
    return {name: shape for name, shape in in_encoder.items() if "embed_tokens" not in name} or shapes
