"""Starting a first run's exports and builds, so that they go on while the weights download and load."""

from contextlib import suppress
from pathlib import Path

import torch

from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.candidates import candidates, contenders
from hydit.backends.tensorrt.decoder import decoder_source
from hydit.backends.tensorrt.decoding import wants_engine
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles
from hydit.backends.tensorrt.signature import signatures
from hydit.backends.tensorrt.sizing import choose_ranges
from hydit.backends.tensorrt.sources import GraphSource
from hydit.components.low_vram import needs_low_vram
from hydit.components.vae_decoder import vae_dtype
from hydit.errors import HyditError
from hydit.host.records import read_json
from hydit.model.precision import resolve_precision
from hydit.request.defaults import Defaults
from hydit.request.presets import find_preset
from hydit.request.request import Request
from hydit.request.settings import Settings
from hydit.request.sizes import Size, token_count
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.locate import ModelFiles
from hydit.weights.meta import meta_dit
from hydit.weights.pretrained import reading


def start_building(
    settings: Settings,
    device: torch.device,
    files: ModelFiles | None = None,
    checkpoint: Checkpoint | None = None,
    request: Request | None = None,
) -> None:
    """With no `files`, for the released models. With no `request`, the graphs alone, which serve every shape."""
    with suppress(HyditError):  # The backend meets the same fault later, and knows whether the run can go on.
        low_vram = needs_low_vram(settings, device)
        builder = Builder(Path(settings.engine_dir), device, low_vram)
        dit = meta_dit(settings, checkpoint, resolve_precision(settings, device))
        defaults = files.defaults if files else Defaults()
        profiles = Profiles.read(builder.store.folder).settle(defaults.sizes[0], dit.dtype == torch.float32)
        job = request.resolve(defaults, find_preset(settings.preset)) if request else None

        size = job.size if job else defaults.sizes[0]
        decoder = None
        is_new_decoder = False
        if files and not low_vram and wants_engine(settings.vae, profiles, size):
            decoder = _decoder_graph(builder, files, size, dit.dtype)
            is_new_decoder = builder.store.read_graph(decoder.name) is None
            builder.start_export(decoder)

        # `auto` has yet to choose its backend, and plain TensorRT would take memory from the loading model.
        may_build = settings.mode == "trt" and (builder.library.is_rtx or not low_vram)
        if job is None or not may_build:
            for signature in signatures(dit, *candidates(settings.attention, dit, device)):
                builder.start_export(builder.graph_source(signature))
            return
        shape = (job.images * (2 if job.guided else 1), token_count(job.size))
        if profiles.covers(shape):
            ranges, _ = choose_ranges(builder, settings, profiles, dit, shape, job.steps)
            wanted = signatures(dit, *contenders(builder, settings.attention, dit, ranges))
            builder.start((signature, ranges) for signature in wanted)
        if files and decoder and is_new_decoder:  # Last, since its signature needs diffusers, which is slow to import.
            with reading(files.vae):
                signature = decoder.signature()
            builder.start([(signature, ONE_SHAPE)])


def _decoder_graph(builder: Builder, files: ModelFiles, size: Size, dtype: torch.dtype) -> GraphSource:
    config = read_json(files.vae / "config.json")
    dtype = vae_dtype(dtype, config.get("force_upcast", True))
    return GraphSource.of_decoder(decoder_source(config), size, dtype, builder.float32_products)
