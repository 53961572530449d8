"""The identity of what made a picture, which is a digest for each part and each adapter, and finding those files again.

Pictures and batches record all of it, as `contents`, and verdicts are stored under the parts that they judged. The
file index has the places. A digest is of every byte of its files. Older records have those of `older_digests`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydit.catalog.layout import MODEL_INDEX, read_header, shards
from hydit.errors import InputError
from hydit.host.file_index import places_of, recall, remember, remember_places
from hydit.host.files import home
from hydit.host.hashing import content_digest
from hydit.host.records import digest_of, read_json
from hydit.models import older_digests
from hydit.models.adapters import AdapterFiles
from hydit.models.checkpoints import CheckpointIndex
from hydit.models.folders import ModelsDirs
from hydit.models.locate import DEMOS, ModelFiles, locate
from hydit.models.loras import find_lora, lora_names, recorded_as
from hydit.request.kinds import Lora
from hydit.request.recipe import IDENTITY_FORMAT, Difference, Identity, Recipe, format_of
from hydit.weights.lora import lora_files, recorded_path


def model_identity(files: ModelFiles, scales: str | Path | None = None, version: int = IDENTITY_FORMAT) -> Identity:
    """Return the identity of all that every picture of a pipeline depends on. `scales` is a calibration file."""
    calibration = [Path(scales)] if scales and Path(scales).is_file() else []
    if version < IDENTITY_FORMAT:
        return older_digests.model_identity(files, calibration, version)
    parts = files.parts()
    is_training_checkpoint = not read_header(files.dit).tensor_names
    state = files.read_checkpoint().load_key if is_training_checkpoint else None
    identity = {
        "format": IDENTITY_FORMAT,
        "dit": digest_of(content_digest(shards(files.dit)), state),
        "text_encoders": content_digest(parts.text_encoders),
        "vae": content_digest(parts.vae),
        "configs": digest_of(older_digests.configs_digest(files), _pipeline_settings(files)),
    }
    return identity | ({"scales": content_digest(calibration)} if calibration else {})


def _pipeline_settings(files: ModelFiles) -> dict[str, Any]:
    """Return what a family may read in model_index.json, such as which of the encoder's layers to take."""
    index = files.root / MODEL_INDEX
    settings = read_json(index) if MODEL_INDEX in files.layout.required else {}
    return {name: value for name, value in settings.items() if not name.startswith("_")}


def adapter_identity(found: AdapterFiles, version: int = IDENTITY_FORMAT) -> Identity:
    """Return the identity of the adapters that a request uses."""
    identity: Identity = {}
    if found.loras:
        identity["loras"] = [lora_digest(file.path, version) for file, _ in found.loras]
    if found.controlnet:
        identity["controlnet"] = _networks_digest([found.controlnet.path], version)
    if found.ip_adapter and found.image_encoder:
        identity["ip_adapter"] = _networks_digest([found.ip_adapter.path, found.image_encoder.path], version)
    return identity


def lora_digest(path: Path, version: int = IDENTITY_FORMAT) -> str:
    if version < IDENTITY_FORMAT:
        return older_digests.lora_digest(lora_files(path), version)
    return content_digest(lora_files(path))


def _networks_digest(networks: Sequence[Path], version: int) -> str:
    if version < IDENTITY_FORMAT:
        return older_digests.networks_digest(networks, version)
    return content_digest(shard for network in networks for shard in shards(network))


def remember_model(files: ModelFiles, identity: Identity, scales: str | Path | None) -> None:
    """Note where a model lies, under its DiT's digest and under its name."""
    place = [str(files.root), None if files.own_dit else str(files.dit), files.load_key]
    remember(f"model {identity['dit']}", place)
    remember(f"model {files.name}", place)
    remember_places(identity, {"scales": scales})


def remember_adapters(found: AdapterFiles, identity: Identity) -> None:
    for (file, _), digest in zip(found.loras, identity.get("loras", ()), strict=True):
        remember_places({"lora": digest}, {"lora": recorded_path(file.path)})
    controlnet = found.controlnet and found.controlnet.path
    remember_places(
        identity, {"controlnet": controlnet, "ip_adapter": found.ip_adapter and found.ip_adapter.path.parent}
    )


def find_model(
    recipe: Recipe, scales: str | Path | None, models_dirs: ModelsDirs = ()
) -> tuple[ModelFiles | None, list[Difference]]:
    """Return the model on disk that is nearest to the picture's, and how it differs. Nothing is downloaded."""
    nearest: tuple[ModelFiles | None, list[Difference]] = (None, [Difference("model", recipe.setup.model)])
    for files in _candidates(recipe, models_dirs):
        with suppress(InputError):
            identity = model_identity(files, scales, format_of(recipe.setup.identity))
            differences = recipe.model_differences(files.name, identity)
            if not differences:
                return files, []
            if nearest[0] is None and differences[0].what != "model":
                nearest = (files, differences)
    return nearest


def _candidates(recipe: Recipe, models_dirs: ModelsDirs) -> Iterator[ModelFiles]:
    """Those that this hydit has used come first, and then those that have the picture's name for its model."""
    then = recipe.setup
    for root, dit, load_key in recall(f"model {then.identity.get('dit')}") + recall(f"model {then.model}"):
        for dit_only in (False, True) if dit else (False,):
            with suppress(InputError):
                yield locate(root, dit, load_key, fetch=False, dit_only=dit_only)
    in_this_folder = Path(Path(then.model.partition("/")[0]).name)
    for root in (home(), *DEMOS.values(), in_this_folder):
        with suppress(InputError):
            index = CheckpointIndex(locate(root, fetch=False, models_dirs=models_dirs))
            name = index.name_of(then.model)
            if name:
                yield index.files(name)


def _loras_and_digests(recipe: Recipe) -> Iterator[tuple[Lora, str | None]]:
    loras = list(map(Lora.of, recipe.request.loras))
    return zip(loras, recipe.setup.identity.get("loras") or [None] * len(loras), strict=True)


def _holds(file: Path, digest: str | None, recipe: Recipe) -> bool:
    with suppress(InputError, OSError):
        return digest in (None, lora_digest(file, format_of(recipe.setup.identity)))
    return False


def loras_among(recipe: Recipe, candidates: Callable[[str], Sequence[Path]]) -> list[tuple[Lora, Path | None, bool]]:
    """For each of the picture's LoRAs, return the best of the files of its name, and whether that is as it was."""
    found = []
    for lora, digest in _loras_and_digests(recipe):
        files = candidates(lora.name)
        same = next((file for file in files if _holds(file, digest, recipe)), None)
        found.append((lora, same or next(iter(files), None), same is not None))
    return found


def changed_loras(recipe: Recipe, files: ModelFiles) -> list[Difference]:
    """Return the picture's LoRAs whose names lead to no file, or to another than it was made with."""

    def candidates(name: str) -> list[Path]:
        with suppress(InputError):
            return [find_lora(name, files)]
        return []

    return [Difference("lora", lora.name) for lora, _, is_same in loras_among(recipe, candidates) if not is_same]


def find_loras(recipe: Recipe, files: ModelFiles) -> tuple[list[Lora], list[Difference]]:
    """Return the picture's LoRAs that are on disk as they were, and the others."""
    names = lora_names(files)
    found = []
    lacking = []
    for (name, strength), digest in _loras_and_digests(recipe):
        for place in (name, *map(recorded_path, recorded_as(name, names)), *places_of(digest)):
            with suppress(InputError):
                if _holds(find_lora(str(place), files), digest, recipe):
                    found.append(Lora(str(place), strength))
                    break
        else:
            lacking.append(Difference("lora", name))
    return found, lacking
