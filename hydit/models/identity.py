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
from hydit.models.adapters import AdapterFiles, AdapterIndex, CheckpointIndex
from hydit.models.locate import DEMO_ROOT, ModelFiles, locate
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


def find_model(recipe: Recipe, scales: str | Path | None) -> tuple[ModelFiles | None, list[Difference]]:
    """Return the model on disk that is nearest to the picture's, and how it differs. Nothing is downloaded."""
    nearest: tuple[ModelFiles | None, list[Difference]] = (None, [Difference("model", recipe.setup.model)])
    for files in _candidates(recipe):
        with suppress(InputError):
            identity = model_identity(files, scales, format_of(recipe.setup.identity))
            differences = recipe.model_differences(files.name, identity)
            if not differences:
                return files, []
            if nearest[0] is None and differences[0].what != "model":
                nearest = (files, differences)
    return nearest


def _candidates(recipe: Recipe) -> Iterator[ModelFiles]:
    """Those that this hydit has used come first, and then those that have the picture's name for its model."""
    then = recipe.setup
    for root, dit, load_key in recall(f"model {then.identity.get('dit')}") + recall(f"model {then.model}"):
        for dit_only in (False, True) if dit else (False,):
            with suppress(InputError):
                yield locate(root, dit, load_key, fetch=False, dit_only=dit_only)
    in_this_folder = Path(Path(then.model.partition("/")[0]).name)
    for root in (home(), DEMO_ROOT, in_this_folder):
        with suppress(InputError):
            index = CheckpointIndex(locate(root, fetch=False))
            name = index.name_of(then.model)
            if name:
                yield index.files(name)


def changed_loras(recipe: Recipe, resolve: Callable[[str], Path]) -> list[Difference]:
    """Return the picture's LoRAs whose names `resolve` takes to no file, or to another than it was made with."""
    identity = recipe.setup.identity
    return [
        Difference("lora", lora.name)
        for lora, digest in _loras_and_digests(recipe)
        if not _holds(resolve, lora.name, digest, format_of(identity))
    ]


def _loras_and_digests(recipe: Recipe) -> Iterator[tuple[Lora, str | None]]:
    loras = list(map(Lora.of, recipe.request.loras))
    return zip(loras, recipe.setup.identity.get("loras") or [None] * len(loras), strict=True)


def _holds(resolve: Callable[[str], Path], name: str, digest: str | None, version: int) -> bool:
    with suppress(InputError):
        return digest in (None, lora_digest(resolve(name), version))
    return False


def find_loras(recipe: Recipe, model_root: Path) -> tuple[list[Lora], list[Difference]]:
    """Return the picture's LoRAs that are on disk as they were, and the others."""
    index = AdapterIndex(model_root)
    version = format_of(recipe.setup.identity)
    found = []
    lacking = []
    for (name, strength), digest in _loras_and_digests(recipe):
        candidates = filter(None, (name, index.lora_named(name), *map(str, places_of(digest))))
        same = next((candidate for candidate in candidates if _holds(index.lora, candidate, digest, version)), None)
        if same:
            found.append(Lora(same, strength))
        else:
            lacking.append(Difference("lora", name))
    return found, lacking
