"""Starting a first run's exports and builds, so that they go on while the weights download and load."""

from contextlib import suppress
from pathlib import Path

import torch

from hydit.backends.tensorrt.ahead import dit_outline
from hydit.backends.tensorrt.build import Builder, signatures
from hydit.backends.tensorrt.decoder import decoder_source
from hydit.backends.tensorrt.decoding import wants_engine
from hydit.backends.tensorrt.profiles import Profiles
from hydit.backends.tensorrt.sizing import choose_ranges
from hydit.backends.tensorrt.sources import GraphSource
from hydit.devices import needs_low_vram, resolve_precision
from hydit.errors import HyditError
from hydit.files import read_json
from hydit.presets import PRESETS
from hydit.request import Defaults, Request, Size, token_count
from hydit.settings import Settings
from hydit.vae import vae_dtype
from hydit.weights.checkpoint import Checkpoint
from hydit.weights.locate import ModelFiles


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
        dit = dit_outline(settings, checkpoint, resolve_precision(settings, device))
        defaults = files.defaults if files else Defaults()
        profiles = Profiles.read(builder.store.folder).settle(defaults.sizes[0], dit.dtype == torch.float32)
        job = request.resolve(defaults, PRESETS[settings.preset]) if request else None

        size = job.size if job else defaults.sizes[0]
        if files and not low_vram and wants_engine(settings.vae, profiles, size):
            builder.start_export(_decoder_graph(builder, files, size, dit.dtype))

        wanted = signatures(dit, settings.attention)
        # `auto` has yet to choose its backend, and plain TensorRT would take memory from the loading model.
        if job and settings.mode == "trt" and (builder.library.is_rtx or not low_vram):
            shape = (job.images * (2 if job.guided else 1), token_count(job.size))
            if profiles.covers(shape):
                ranges, _ = choose_ranges(builder, settings, profiles, dit, shape, job.steps)
                builder.start((signature, ranges) for signature in wanted)
        else:
            for signature in wanted:
                builder.start_export(builder.graph_source(signature))


def _decoder_graph(builder: Builder, files: ModelFiles, size: Size, dtype: torch.dtype) -> GraphSource:
    config = read_json(files.root / files.layout.vae / "config.json")
    dtype = vae_dtype(dtype, config.get("force_upcast", True))
    return GraphSource.of_decoder(decoder_source(config), size, dtype, builder.float32_products)
