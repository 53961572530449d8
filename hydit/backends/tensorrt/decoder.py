"""The VAE's decoder as an engine, through to 8-bit RGB, and whether that or PyTorch decodes a size.

Each size has an engine of its own: a dynamic one is four times as large, and takes twice as long to build.
"""

from functools import partial

import torch
from torch import Tensor

from hydit.backends.findings import alone_on_gpu, remembered
from hydit.backends.probes import random_latents, require_decodes
from hydit.backends.tensorrt.choices import timing_key
from hydit.backends.tensorrt.engine import IN_ENGINE, Context, Engine, EngineLoader
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles
from hydit.backends.tensorrt.signature import Signature, decoder_signature
from hydit.components.graphs import side_stream, time_once_ms
from hydit.components.tiled_decoder import decode_leanly
from hydit.components.vae import Decoder, VaeDecoder
from hydit.errors import EngineError, InputError
from hydit.messages import Message, warn
from hydit.request.sizes import Size
from hydit.stages.stage import Outputs
from hydit.weights.digests import tensor_digest

# TensorRT cannot fuse the decoder's attention, whose memory grows with the square of the area.
MAX_AREA = 1280 * 1280


def decoder_sizes(profiles: Profiles) -> list[Size]:
    """Return the sizes that are used often enough to earn an engine."""
    sizes = [(use.height, use.width) for use in profiles.fixed if use.height * use.width <= MAX_AREA]
    return list(dict.fromkeys(sizes))


class EngineDecoder:
    def __init__(self, engine: Engine, vae: VaeDecoder) -> None:
        self.weights = vae.state_dict()
        self.context = Context(engine, {})

    def __call__(self, latents: Tensor) -> Outputs:
        """Scratch memory, 2 GB at 1024x1024, goes back to PyTorch after each picture."""
        with torch.cuda.device(latents.device), side_stream():
            scratch = torch.empty(self.context.scratch_size + 1, dtype=torch.uint8, device=latents.device)
            return self.context(self.weights, [latents], scratch)


WITHOUT_ENGINE = Message("PyTorch will decode the pictures")


def wants_engine(setting: str, profiles: Profiles, size: Size) -> bool:
    """`setting` is the value of --trt-vae."""
    if setting == "engine" and size[0] * size[1] > MAX_AREA:
        raise InputError(
            "the VAE's engine reaches the area of 1280x1280, not {height}x{width}; drop --trt-vae",
            height=size[0],
            width=size[1],
        )
    return setting == "engine" or (setting == "auto" and size in decoder_sizes(profiles))


def choose_decoder(loader: EngineLoader, setting: str, vae: VaeDecoder, size: Size) -> Decoder:
    signature = decoder_signature(vae, size)
    if setting == "engine":
        return _engine_decoder(loader, signature, vae, size)
    try:
        if not loader.builder.ensure_optional([(signature, ONE_SHAPE)], WITHOUT_ENGINE):
            return vae
        engine = _engine_decoder(loader, signature, vae, size)
    except EngineError as error:
        warn("{without_engine}, because {error}", without_engine=WITHOUT_ENGINE, error=error)
        return vae

    decoders: dict[str, Decoder] = {IN_ENGINE: engine, "torch": partial(decode_leanly, vae)}

    def measure() -> dict[str, float]:
        latents = random_latents(vae, size)
        with alone_on_gpu(loader.builder.store.folder):
            return {name: time_once_ms(partial(decoder, latents)) for name, decoder in decoders.items()}

    times = remembered(loader.builder.store.folder, timing_key(loader.builder, signature, size), measure)
    return decoders[min(decoders, key=lambda name: times.get(name, float("inf")))]


def _engine_decoder(loader: EngineLoader, signature: Signature, vae: VaeDecoder, size: Size) -> EngineDecoder:
    engine = loader.load(signature, ONE_SHAPE)
    decoder = EngineDecoder(engine, vae)
    check = partial(
        require_decodes,
        decoder,
        vae,
        size,
        Message("the engine {engine}", engine=engine.name),
        Message("Use --trt-vae torch"),
    )
    loader.check_once(engine, [tensor_digest(decoder.weights)], check)
    return decoder
