"""ComfyUI's single file, which holds the DiT, both encoders, the VAE and mT5's SentencePiece model, but no configs.

It is read as a diffusers folder of configs and of links to the file, so that no weights are copied.
"""

import json
import logging
from pathlib import Path
from typing import Any

from safetensors import safe_open

from hydit.catalog.family import SingleFile
from hydit.catalog.layout import (
    DIFFUSERS_WEIGHTS,
    ENCODER_WEIGHTS,
    Layout,
    Shapes,
    count_matches,
    is_safetensors,
    require_whole,
    under,
)
from hydit.errors import InputError
from hydit.families.hunyuandit import (
    BERT_FOLDER,
    DEFAULT_REPOSITORY,
    DIFFUSERS,
    FAMILY,
    T5_FOLDER,
    T5_TOKENIZER_FOLDER,
    UPSTREAM,
)
from hydit.host.files import HOME_VARIABLE, home, require_writable, write_atomically
from hydit.host.links import LINKED_MODELS, link
from hydit.host.records import digest_of
from hydit.host.stamps import stamp
from hydit.models.folders import models_dir_of
from hydit.models.single_files import family_of_dit
from hydit.weights.download import NotDownloadedError, download_component, folder_for

log = logging.getLogger(__name__)

SENTENCEPIECE = "text_encoders.mt5xl.spiece_model"


def t5_config(shapes: Shapes) -> dict[str, Any]:
    vocabulary, width = shapes["shared.weight"]
    attention = "encoder.block.0.layer.0.SelfAttention"
    buckets, heads = shapes[f"{attention}.relative_attention_bias.weight"]
    return {
        "model_type": "t5",
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": shapes[f"{attention}.q.weight"][0] // heads,
        "d_ff": shapes["encoder.block.0.layer.1.DenseReluDense.wi_0.weight"][0],
        "num_layers": count_matches(shapes, r"encoder\.block\.\d+\.layer\.0\.layer_norm\.weight"),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def bert_config(shapes: Shapes, head_dim: int) -> dict[str, Any]:
    """No shape tells its head size."""
    vocabulary, width = shapes["embeddings.word_embeddings.weight"]
    return {
        "model_type": "bert",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shapes["encoder.layer.0.intermediate.dense.weight"][0],
        "num_hidden_layers": count_matches(shapes, r"encoder\.layer\.\d+\.intermediate\.dense\.weight"),
        "num_attention_heads": width // head_dim,
        "max_position_embeddings": shapes["embeddings.position_embeddings.weight"][0],
        "type_vocab_size": shapes["embeddings.token_type_embeddings.weight"][0],
    }


def vae_config(shapes: Shapes) -> dict[str, Any]:
    """What no shape tells is as in SDXL's VAE."""
    return {
        **FAMILY.vae.config_of_shapes(shapes),
        "act_fn": "silu",
        "out_channels": 3,
        "scaling_factor": 0.13025,
        "force_upcast": True,  # Nothing says whether these are the weights that survive fp16.
    }


RELEASED_HEAD_DIM = 64  # Of both encoders.


def lacks(file: SingleFile) -> tuple[str, ...]:
    """Return the components that neither the file nor the default model on disk has."""
    default = folder_for(DEFAULT_REPOSITORY, home())
    return tuple(
        folder
        for folder, upstream_folder in zip(_components(DIFFUSERS), _components(UPSTREAM), strict=True)
        if folder in FAMILY.packed.keys() - FAMILY.packed_in(file.path).keys()
        and not (_is_complete(UPSTREAM, home(), upstream_folder) or _is_complete(DIFFUSERS, default, folder))
    )


def folder_for_single_file(file: SingleFile, fetch: bool) -> Path:
    """It has the file's name. What the file lacks is linked from the default model, and only that is fetched."""
    path = file.path
    require_whole(path)
    if not (is_safetensors(path) and (FAMILY.packed_in(path) or (models_dir_of(path) and family_of_dit(path)))):
        raise InputError(
            "--model-root {path} is a file with no text encoders or VAE in it. A DiT alone goes to --dit-weight",
            path=path,
        )
    path = path.absolute()
    root = home() / LINKED_MODELS / digest_of(stamp(path)) / path.name
    if DIFFUSERS.missing(root, None, with_dit=True):
        require_writable(root, HOME_VARIABLE)
        try:
            _describe(path, root)
        except (KeyError, ValueError, ZeroDivisionError) as error:
            raise InputError(
                "{path} lacks part of an encoder or of the VAE ({error}); give a whole file", path=path, error=error
            ) from error
        _borrow_the_rest(root, path, fetch)
    return root


def _describe(path: Path, root: Path) -> None:
    with safe_open(path, "numpy") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        if SENTENCEPIECE in shapes:
            write_atomically(root / T5_TOKENIZER_FOLDER / "spiece.model", file.get_tensor(SENTENCEPIECE).tobytes())
    bert, t5, vae = (under(prefix, shapes) for prefix in FAMILY.packed.values())

    def add(folder: str, config: dict[str, Any], weights: str) -> None:
        write_atomically(root / folder / "config.json", json.dumps(config, indent=1).encode())
        link(root / folder / weights, path)

    head_dim = RELEASED_HEAD_DIM
    if t5:
        config = t5_config(t5)
        head_dim = config["d_kv"]
        add(T5_FOLDER, config, ENCODER_WEIGHTS[0])
    if bert:
        add(BERT_FOLDER, bert_config(bert, head_dim), ENCODER_WEIGHTS[0])
    if vae:
        add(DIFFUSERS.vae, vae_config(vae), DIFFUSERS_WEIGHTS[0])
    link(root / DIFFUSERS.dit / DIFFUSERS_WEIGHTS[0], path)


def _borrow_the_rest(root: Path, path: Path, fetch: bool) -> None:
    lacking = {file.relative_to(root).parts[0] for file in DIFFUSERS.missing(root, None, with_dit=True)}
    for folder, upstream_folder in zip(_components(DIFFUSERS), _components(UPSTREAM), strict=True):
        if folder in lacking:
            is_at_home = _is_complete(UPSTREAM, home(), upstream_folder)
            link(root / folder, home() / upstream_folder if is_at_home else _default_component(folder, path, fetch))


def _components(layout: Layout) -> tuple[str, ...]:
    return *layout.encoders, *layout.tokenizers, layout.vae


def _is_complete(layout: Layout, root: Path, folder: str) -> bool:
    return all(file.parent != root / folder for file in layout.missing(root, None, with_dit=False))


def _default_component(folder: str, path: Path, fetch: bool) -> Path:
    default = folder_for(DEFAULT_REPOSITORY, home())
    if not _is_complete(DIFFUSERS, default, folder):
        if not fetch:
            raise NotDownloadedError(
                "{path} has no {folder}, which the first run fetches from {default_repository}",
                path=path,
                folder=folder,
                default_repository=DEFAULT_REPOSITORY,
            )
        log.info("%s has no %s, so that of the default model is fetched.", path.name, folder)
        download_component(FAMILY, DEFAULT_REPOSITORY, default, folder)
    return default / folder
