"""Exporting graphs and building engines ahead of their use, which needs none of the weights' values.

A first run's go on while the weights download and load. `hydit build` and `hydit export` come before any run.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from hydit.backends.base import ruling_out
from hydit.backends.choose import runnable_modes
from hydit.backends.memory_plan import Held, MemoryPlanner, Workload
from hydit.backends.tensorrt.build import ROOM_FOR_WORKERS, Builder
from hydit.backends.tensorrt.choices import DiTProfiles, candidates, choose_profile, contenders
from hydit.backends.tensorrt.engine import decoder_sizes, wants_engine
from hydit.backends.tensorrt.export import GraphSource, export
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles
from hydit.backends.tensorrt.signature import decoder_signature, decoder_source, engine_calls, signatures
from hydit.backends.tensorrt.store import Manifest
from hydit.catalog.family import Family
from hydit.components.precision import DTYPES, resolve_precision, working_dtype
from hydit.components.vae import VaeDecoder, vae_dtype
from hydit.errors import HyditError, InputError
from hydit.host.devices import resolve_device
from hydit.host.records import read_json
from hydit.models.locate import ModelFiles
from hydit.request.request import Request
from hydit.request.settings import Settings, find_preset
from hydit.request.sizes import Size, token_count
from hydit.stages.stage import DiT
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.pretrained import reading


def check_and_start_building(
    settings: Settings,
    device: torch.device,
    family: Family,
    files: ModelFiles | None = None,
    request: Request | None = None,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Refuse what the family cannot do. Then, if TensorRT may run the model, begin on the engines that it lacks.

    With no `files` they are those of the family's released models. With no `request`, only the graphs are exported.
    A caller that has read the files' `checkpoint` gives it, which saves a tenth of a second.
    """
    checkpoint = checkpoint or _checkpoint(files or family)
    precision = resolve_precision(settings, device, family.features, checkpoint.stored_precision)
    dtype = working_dtype(precision, device, family.features)
    planner = MemoryPlanner(checkpoint.quantized(precision), dtype, device, settings)
    planner.require_room()
    if settings.vae == "engine" and not family.vae.has_engine:
        raise InputError("{family}'s VAE has no engine; drop --trt-vae", family=family.name)
    if request:
        family.features.require_request(request)
    if settings.mode not in ("trt", "auto") or "trt" not in runnable_modes(device):
        return
    with suppress(HyditError):  # The backend meets the same fault later, and knows whether the run can go on.
        low_vram = _will_fill_the_gpu(planner, files)
        builder = Builder(Path(settings.engine_dir), device, kept_free=math.inf if low_vram else 0)
        dit = _meta_dit(settings, checkpoint, precision)
        defaults = files.defaults if files else family.defaults
        profiles = Profiles.read(builder.store.folder).settle(defaults.sizes[0], dit.dtype == torch.float32)
        job = request.resolve(defaults, find_preset(settings.preset, family.features.presets)) if request else None

        size = job.size if job else defaults.sizes[0]
        decoder = None
        is_new_decoder = False
        if files and family.vae.has_engine and not settings.low_vram and wants_engine(settings.vae, profiles, size):
            decoder = _decoder_graph(builder, files, size, dit.dtype)
            is_new_decoder = builder.store.read_graph(decoder.name) is None
            builder.start_export(decoder)

        # `auto` has yet to choose its backend, and plain TensorRT would take memory from the loading model.
        may_build = settings.mode == "trt" and (builder.library.is_rtx or not low_vram)
        if job is None or not may_build:
            for signature in signatures(dit, *candidates(settings.trt_attention, dit, device)):
                builder.start_export(builder.graph_source(signature))
            return
        own = DiTProfiles(profiles, dit)
        shapes = dit.step_shapes(job.batch, token_count(job.size), family.reference_tokens(job, defaults))
        for shape in filter(own.covers, shapes):
            profile, _ = choose_profile(builder, settings, own, dit, shape)
            builder.start(
                profile.engines(engine_calls(dit, *contenders(builder, settings.trt_attention, dit, profile)))
            )
        if files and decoder and is_new_decoder:  # Last, since its signature needs diffusers, which is slow to import.
            with reading(files.vae):
                signature = decoder.signature()
            builder.start([(signature, ONE_SHAPE)])


def _will_fill_the_gpu(planner: MemoryPlanner, files: ModelFiles | None) -> bool:
    """Return whether the loaded model will leave too little for the builders."""
    usual = Workload.of_size(planner.checkpoint.family.defaults.sizes[0], planner.dit.typical_batch)
    encoders = sum(path.stat().st_size for path in files.parts().text_encoders) if files else 0
    return planner.plan(usual, usual, Held()).encoder_on_device <= encoders + ROOM_FOR_WORKERS


def _decoder_graph(builder: Builder, files: ModelFiles, size: Size, dtype: torch.dtype) -> GraphSource:
    config = read_json(files.vae / "config.json")
    dtype = vae_dtype(dtype, config.get("force_upcast", True))
    return GraphSource.of_decoder(decoder_source(config), size, dtype, builder.float32_matmuls)


def _checkpoint(model: ModelFiles | Family) -> Checkpoint:
    return model.read_checkpoint() if isinstance(model, ModelFiles) else model.released_checkpoint()


def _meta_dit(settings: Settings, checkpoint: Checkpoint, precision: str) -> DiT:
    """Return a DiT of meta tensors, as these settings would load it. Engines are built from that alone."""
    dtype = DTYPES.get(precision, DTYPES[checkpoint.family.features.precisions[0]])
    return checkpoint.quantized(precision, settings if checkpoint.weights else None).meta_dit(dtype)


def _meta_models(
    settings: Settings, model: ModelFiles | Family, gpu: torch.device | None
) -> tuple[DiT, VaeDecoder | None]:
    checkpoint = _checkpoint(model)
    features = checkpoint.family.features
    features.require("precision", settings.precision, features.precisions)
    stored = checkpoint.stored_precision
    precision = settings.precision or stored or features.precisions[0]
    if gpu:
        precision = resolve_precision(settings, gpu, features, stored)
    dit = _meta_dit(settings, checkpoint, precision)
    if settings.vae == "torch" or not checkpoint.family.vae.has_engine:
        return dit, None
    if isinstance(model, ModelFiles):
        return dit, VaeDecoder.load(model.vae, torch.device("cpu"), dit.dtype, model.family.vae)
    sizes = checkpoint.family.part("random_model").ModelSizes()
    with torch.device("meta"):
        return dit, VaeDecoder.of(sizes.vae(), checkpoint.family.vae).to(dit.dtype)


def _gpu(settings: Settings) -> torch.device | None:
    device = resolve_device(settings.device)
    return device if device.type == "cuda" else None


def build_ahead(settings: Settings, profiles: Profiles, model: ModelFiles | Family) -> tuple[int, list[Manifest]]:
    """Return how many engines were new, and the manifests of all. A family stands for its released models."""
    gpu = _gpu(settings)
    dit, vae = _meta_models(settings, model, gpu)
    settled = profiles.settle(model.defaults.sizes[0], dit.dtype == torch.float32)
    own = DiTProfiles(settled, dit)
    every_profile = [own.dynamic, *own.fixed]
    attentions = candidates(settings.trt_attention, dit, gpu)
    stages = [engine for profile in every_profile for engine in profile.engines(engine_calls(dit, *attentions))]
    sizes = decoder_sizes(profiles.settle(model.defaults.sizes[0], float32=False))
    decoders = [(decoder_signature(vae, size), ONE_SHAPE) for size in sizes] if vae else []

    builder = Builder(Path(settings.engine_dir), gpu)
    builder.start(stages + decoders)
    needed = [engine for profile in every_profile for engine in profile.engines(engine_calls(dit, attentions[-1]))]
    builder.ensure(needed + (decoders if settings.vae == "engine" else []))
    for engine in stages + decoders:  # A run can do without the others.
        with ruling_out(engine[0].stage.name):
            builder.ensure([engine])
    names = [builder.spec(*engine).name for engine in stages + decoders if builder.is_built(*engine)]
    return builder.built, [builder.store.manifest(name) for name in names]


def export_graphs(
    settings: Settings, model: ModelFiles | Family, size: Size | None, ip_adapter: bool
) -> Iterator[tuple[str, bytes]]:
    """Yield a name and an ONNX graph for each stage. The decoder's is for `size`, or else for the model's usual one."""
    dit, vae = _meta_models(settings, model, gpu=None)
    if ip_adapter:
        dit = _checkpoint(model).with_reference_stages(dit)
    wanted = signatures(dit, *candidates(settings.trt_attention, dit, device=None))
    if vae:
        wanted.append(decoder_signature(vae, size or model.defaults.sizes[0]))
    seen: Counter[str] = Counter()
    for signature in wanted:
        name = signature.stage.name
        seen[name] += 1  # Matmuls differ in shape, and 8-bit blocks in which of their layers are quantised.
        yield (name if seen[name] == 1 else f"{name}-{seen[name]}"), export(signature)
