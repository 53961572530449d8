"""The identity of what made a picture, which is a digest for each part and each adapter, and finding those files again.

Pictures and batches record all of it, as `contents`. Calibrations and tuned presets record the DiT's part, and verdicts
are stored under the parts that they judged. The file index has the places. Older records have digests of format 1.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from hydit.errors import InputError
from hydit.host.file_index import cached_digest, places_of, recall, remember, remember_places
from hydit.host.files import home
from hydit.host.records import digest_of
from hydit.models.adapters import AdapterFiles, AdapterIndex, CheckpointIndex
from hydit.models.locate import DEMO_ROOT, ModelFiles, locate
from hydit.request.kinds import Lora
from hydit.request.recipe import IDENTITY_FORMAT, Difference, Identity, Recipe, format_of
from hydit.weights.checkpoint import dit_digest, read_checkpoint, read_file, read_state
from hydit.weights.digests import file_digest, format_1_file_digest, tensor_digest
from hydit.weights.layout import TOKENIZER_SETTINGS, shards
from hydit.weights.lora import lora_files, recorded_path

_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_UNREAD_BY_ENCODERS = ("decoder.", "lm_head.")  # They can be most of a T5's file.


def model_identity(files: ModelFiles, scales: str | Path | None = None, version: int = IDENTITY_FORMAT) -> Identity:
    """Return the identity of all that every picture of a pipeline depends on. `scales` is a calibration file."""
    layout = files.layout
    others = layout.files(files.root, files.load_key, with_dit=False)
    identity: Identity
    if version == 1:
        identity = {"dit": _format_1(shards(files.dit)), "encoders_and_vae": _format_1(others, stride=2**24)}
    else:
        vae = [path for path in others if path.parent == files.vae]
        encoders = [path for path in others if path not in vae]
        for folder in layout.tokenizers:
            encoders += filter(Path.is_file, (files.root / folder / name for name in TOKENIZER_SETTINGS))
        defaults = files.defaults
        choices = (defaults.steps, defaults.guidance, defaults.sampler, defaults.negative, defaults.sizes)
        identity = {
            "format": IDENTITY_FORMAT,
            "dit": dit_digest(read_checkpoint(files.dit, files.load_key)),
            "text_encoders": _component_digest(encoders, unread=_UNREAD_BY_ENCODERS),
            "vae": _component_digest(vae),
            "configs": digest_of(dict(files.family.schedule_of(files)), choices),
        }
    if scales and Path(scales).is_file():
        identity["scales"] = _whole_digest([Path(scales)])
    return identity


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
    return (_format_1 if version == 1 else _whole_digest)(lora_files(path))


def _whole_digest(paths: Sequence[Path]) -> str:
    """Return the digest of files whose headers matter as much as their tensors, as a LoRA's do."""
    return cached_digest("whole", paths, partial(file_digest, *paths))


def _format_1(paths: Sequence[Path], **options: Any) -> str:
    return cached_digest(f"format 1 {options}", paths, partial(format_1_file_digest, *paths, **options))


def _networks_digest(networks: Sequence[Path], version: int) -> str:
    paths = [shard for network in networks for shard in shards(network)]
    if version == 1:
        return _format_1(paths)
    return cached_digest("networks", paths, lambda: digest_of([tensor_digest(read_state(path)) for path in networks]))


def _component_digest(paths: Sequence[Path], unread: tuple[str, ...] = ()) -> str:
    """Configs and vocabularies count whole, and weights by their tensors."""

    def digest(path: Path) -> str:
        if path.suffix not in _WEIGHT_SUFFIXES:
            return file_digest(path)
        state = {name: value for name, value in read_file(path).items() if isinstance(value, Tensor)}
        return tensor_digest({name: tensor for name, tensor in state.items() if not name.startswith(unread)})

    return cached_digest("component", paths, lambda: digest_of(list(map(digest, paths))))


def remember_model(files: ModelFiles, identity: Identity, scales: str | Path | None) -> None:
    """Note where a model lies, under its DiT's digest and under its name."""
    place = [str(files.root.absolute()), None if files.own_dit else str(files.dit.absolute()), files.load_key]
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
        with suppress(InputError):
            yield locate(root, dit, load_key, fetch=False)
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
