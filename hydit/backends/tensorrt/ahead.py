"""Building a model's engines from its outline, before any run."""

from pathlib import Path

import torch

from hydit.backends.tensorrt.build import Builder, signatures
from hydit.backends.tensorrt.decoder import decoder_signature, decoder_sizes
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles, Ranges
from hydit.backends.tensorrt.store import Manifest
from hydit.devices import DTYPES, resolve_device, resolve_precision
from hydit.model.architecture import Architecture
from hydit.model.dit import DiT
from hydit.model.eight_bit import BY_NAME
from hydit.quantization.convert import convert_outline
from hydit.quantization.scales import Scales, default_path, fingerprint
from hydit.request import Defaults
from hydit.settings import Settings
from hydit.vae import Vae
from hydit.weights.assemble import Blueprint
from hydit.weights.checkpoint import Checkpoint, read_checkpoint
from hydit.weights.locate import ModelFiles


def _sensitive(settings: Settings, checkpoint: Checkpoint | None, precision: str) -> list[str]:
    """Before calibration this is unknown, and the first run builds any engines for mixed blocks."""
    if checkpoint is None:
        return []
    path = Path(settings.scales or default_path(settings.engine_dir, fingerprint(checkpoint), precision))
    return Scales.read(path, fingerprint(checkpoint), precision).sensitive if settings.scales or path.exists() else []


def build_ahead(settings: Settings, profiles: Profiles, files: ModelFiles | None) -> tuple[int, list[Manifest]]:
    """How many engines were new, and the manifests of all. With no `files`, for the released models."""
    device = resolve_device(settings.device)
    gpu = device if device.type == "cuda" else None
    precision = resolve_precision(settings, gpu) if gpu else settings.precision or "fp16"
    dtype = DTYPES.get(precision, torch.float16)
    usual_size = (files.defaults if files else Defaults()).sizes[0]

    checkpoint = read_checkpoint(files.dit, files.load_key) if files else None
    outline = DiT.outline(checkpoint.arch if checkpoint else Architecture(), dtype)
    if form := BY_NAME.get(precision):
        outline = convert_outline(outline, _sensitive(settings, checkpoint, precision), form)
    ranges = Ranges.for_dit(profiles.settle(usual_size, dtype == torch.float32))
    wanted = [(signature, ranges) for signature in signatures(outline, settings.attention)]
    if settings.vae != "torch":
        if files:
            vae = Vae.load(files.root / files.layout.vae, torch.device("cpu"), dtype)
        else:
            with torch.device("meta"):
                vae = Vae(Blueprint().vae()).to(dtype)
        sizes = decoder_sizes(profiles.settle(usual_size, float32=False))
        wanted += [(decoder_signature(vae, size), ONE_SHAPE) for size in sizes]

    builder = Builder(Path(settings.engine_dir), gpu)
    built = builder.ensure(wanted)
    return built, [builder.store.manifest(builder.recipe(*engine).name) for engine in wanted]
