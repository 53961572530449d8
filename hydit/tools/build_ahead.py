"""Building a model's engines, or exporting its graphs, before any run. Neither needs the weights' values."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.candidates import buildable, candidates
from hydit.backends.tensorrt.decoder import decoder_signature, decoder_sizes
from hydit.backends.tensorrt.decoding import WITHOUT_ENGINE
from hydit.backends.tensorrt.export import export
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles, Ranges
from hydit.backends.tensorrt.signature import signatures
from hydit.backends.tensorrt.store import Manifest
from hydit.components.vae_decoder import VaeDecoder
from hydit.host.devices import resolve_device
from hydit.model.dit import DiT
from hydit.model.precision import resolve_precision
from hydit.request.defaults import Defaults
from hydit.request.settings import Settings
from hydit.request.sizes import Size
from hydit.tools.random_model import ModelSizes
from hydit.weights.locate import ModelFiles
from hydit.weights.meta import meta_dit


def _meta_models(
    settings: Settings, files: ModelFiles | None, gpu: torch.device | None
) -> tuple[DiT, VaeDecoder | None]:
    precision = resolve_precision(settings, gpu) if gpu else settings.precision or "fp16"
    checkpoint = files.read_checkpoint() if files else None
    dit = meta_dit(settings, checkpoint, precision)
    if settings.vae == "torch":
        return dit, None
    if files:
        return dit, VaeDecoder.load(files.vae, torch.device("cpu"), dit.dtype)
    with torch.device("meta"):
        return dit, VaeDecoder(ModelSizes().vae()).to(dit.dtype)


def _gpu(settings: Settings) -> torch.device | None:
    device = resolve_device(settings.device)
    return device if device.type == "cuda" else None


def _usual_size(files: ModelFiles | None) -> Size:
    return (files.defaults if files else Defaults()).sizes[0]


def build_ahead(settings: Settings, profiles: Profiles, files: ModelFiles | None) -> tuple[int, list[Manifest]]:
    """How many engines were new, and the manifests of all. With no `files`, for the released models."""
    gpu = _gpu(settings)
    dit, vae = _meta_models(settings, files, gpu)
    settled = profiles.settle(_usual_size(files), dit.dtype == torch.float32)
    shapes = dict.fromkeys(use.shape for use in settled.fixed)
    all_ranges = [Ranges.dynamic(settled), *map(Ranges.exactly, shapes)]
    attentions = candidates(settings.attention, dit, gpu)
    stages = [(signature, ranges) for ranges in all_ranges for signature in signatures(dit, *attentions)]
    sizes = decoder_sizes(profiles.settle(_usual_size(files), float32=False))
    decoders = [(decoder_signature(vae, size), ONE_SHAPE) for size in sizes] if vae else []

    builder = Builder(Path(settings.engine_dir), gpu)
    builder.start(stages + decoders)
    for ranges in all_ranges:
        buildable(builder, dit, ranges, attentions)
    for decoder in decoders:
        if settings.vae == "engine":
            builder.ensure([decoder])
        else:
            builder.ensure_optional([decoder], WITHOUT_ENGINE)
    names = [builder.recipe(*engine).name for engine in stages + decoders if builder.is_built(*engine)]
    return builder.built, [builder.store.manifest(name) for name in names]


def export_graphs(
    settings: Settings, files: ModelFiles | None, size: Size | None, ip_adapter: bool
) -> Iterator[tuple[str, bytes]]:
    """A name and an ONNX graph for each stage. The decoder's is for `size`, or else for the model's usual one."""
    dit, vae = _meta_models(settings, files, gpu=None)
    if ip_adapter:
        dit = DiT(dit.arch, dit.weights, ip_adapter=dit)
    wanted = signatures(dit, *candidates(settings.attention, dit, device=None))
    if vae:
        wanted.append(decoder_signature(vae, size or _usual_size(files)))
    seen: Counter[str] = Counter()
    for signature in wanted:
        name = signature.stage.name
        seen[name] += 1  # In 8 bits, blocks differ in which of their layers are converted.
        yield (name if seen[name] == 1 else f"{name}-{seen[name]}"), export(signature)
