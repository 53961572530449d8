"""Engines on the GPU: loaded once, checked on random data, and run on PyTorch's tensors and current stream.

The VAE's decoder is one too, where that beats PyTorch. Each size has its own, since a dynamic one is four times as
large, and takes twice as long to build.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache, partial
from typing import ClassVar
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from hydit.backends.base import ruling_out
from hydit.backends.checks import random_latents, require_correct, require_decodes
from hydit.backends.contest import Work, contest
from hydit.backends.findings import Verdicts
from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.choices import StepProfile, timing_key
from hydit.backends.tensorrt.library import Library, Refused, checked, reporting
from hydit.backends.tensorrt.plans import LoadedPlan
from hydit.backends.tensorrt.profiles import ONE_SHAPE, Profiles, Ranges, Shape, named_sizes
from hydit.backends.tensorrt.signature import EngineCall, Signature, decoder_signature
from hydit.backends.tensorrt.store import Store, mark_used
from hydit.components.graphs import side_stream, time_ms
from hydit.components.tiled_decoder import decode_leanly
from hydit.components.vae import Decoder, VaeDecoder
from hydit.errors import InputError
from hydit.messages import Message
from hydit.request.sizes import Size
from hydit.stages.block import Block
from hydit.stages.layers import Weights
from hydit.stages.stage import Attention, Outputs, Sizes, Stage, StepShape, weight_ports
from hydit.weights.digests import tensor_digest

ALIGNMENT = 256  # Bytes, as TensorRT documents for the address of a tensor.
CONTEXT_BYTES = 75e6
"""What TensorRT-RTX takes of an H200 for a context, past any allocator. It reuses that later, and never frees it."""


class Engine(LoadedPlan):
    def __init__(self, library: Library, store: Store, name: str, signature: Signature) -> None:
        torch.cuda.empty_cache()  # TensorRT allocates beside PyTorch, whose cache may hold all of a small card.
        with reporting(f"{library.title} could not load the engine {name} on {torch.cuda.get_device_name()}"):
            super().__init__(library, store, name)
        self.signature = signature


def _aligned(tensor: Tensor) -> Tensor:
    """A view of some samples may begin at any address."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


class Context:
    """An engine bound to one shape for good, as a CUDA graph requires."""

    alive: ClassVar[WeakSet["Context"]] = WeakSet()
    most_alive = 0

    def __init__(self, engine: Engine, sizes: Sizes) -> None:
        self.engine = engine
        self.sizes = sizes
        self._failure = f"the engine {engine.name} failed" + "".join(f", {name} {size}" for name, size in sizes.items())
        torch.cuda.empty_cache()
        with reporting(self._failure):
            self._context = checked(engine.engine.create_execution_context(engine.config), "create_execution_context")
            for port in engine.signature.inputs:
                checked(self._context.set_input_shape(port.name, port.at(sizes)), f"set_input_shape({port.name})")
            self.scratch_size: int = self._context.update_device_memory_size_for_shapes()
        Context.alive.add(self)
        Context.most_alive = max(Context.most_alive, len(Context.alive))

    def __call__(self, weights: Weights, inputs: Sequence[Tensor], scratch: Tensor) -> Outputs:
        """`scratch` has at least `scratch_size` bytes. Contexts that run in turn on one stream may share it."""
        signature = self.engine.signature
        tensors = list(map(_aligned, inputs))
        tensors += [weights[port.name].contiguous() for port in signature.weights]
        device = tensors[0].device
        outputs = [torch.empty(port.at(self.sizes), dtype=port.dtype, device=device) for port in signature.outputs]
        with reporting(self._failure):
            for port, tensor in zip(signature.ports, tensors + outputs, strict=True):
                # TensorRT sees only an address, and would read a wrong tensor as a right one.
                if tensor.shape != port.at(self.sizes) or tensor.dtype != port.dtype or not tensor.is_cuda:
                    given = f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
                    raise Refused(f"it takes {port}, and was given {given}")
                checked(self._context.set_tensor_address(port.name, tensor.data_ptr()), "set_tensor_address")
            self._context.set_device_memory(scratch.data_ptr(), scratch.numel())
            checked(self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "execute_async_v3")
        return tuple(outputs)


IN_ENGINE = "engine"


class EngineRunner:
    def __init__(self, sizes: Sizes, contexts: Mapping[tuple[Signature, int], Context], chunk: int) -> None:
        """Each context is for a signature and a `seq_len`. `chunk` is that of the step's shape."""
        self.chunk = chunk
        self.sizes = sizes
        self.contexts = {(key.stage, key.weights, seq_len): context for (key, seq_len), context in contexts.items()}
        self.variant = IN_ENGINE
        """A value of --trt-attention."""
        self.attention: Attention | None = None
        """It does the attention of every variant but IN_ENGINE."""
        size = max((context.scratch_size for context in contexts.values()), default=0)
        self.scratch = torch.empty(size + 1, dtype=torch.uint8, device="cuda")

    @property
    def engines(self) -> list[Engine]:
        return [context.engine for context in self.contexts.values()]

    def __call__(self, stage: Stage, weights: Weights, /, *inputs: Tensor) -> Outputs:
        if isinstance(stage, Block) and self.variant == "fused":
            from hydit.backends.fused.backend import run_fused  # It needs Triton.

            return run_fused(stage, weights, *inputs, attention=self.attention, run=self, chunk=self.chunk)
        if isinstance(stage, Block):
            return stage(weights, *inputs, attention=self.attention, run=self, chunk=self.chunk)
        if form := stage.forms.get(self.variant):
            return form.function(self, self.attention, weights, *map(Tensor.contiguous, inputs))
        seq_len = inputs[0].shape[stage.inputs[0].shape.index("seq_len")]
        context = self.contexts[stage, weight_ports(stage.select(weights)), seq_len]
        return context(weights, inputs, self.scratch)


class EngineLoader:
    """An engine or a context stays loaded for as long as a runner or a decoder holds it."""

    def __init__(self, builder: Builder, device: torch.device) -> None:
        self.builder = builder
        self._store = builder.store
        self._gpu = torch.cuda.get_device_name(device)
        self.verdicts = Verdicts(self._store.folder)
        self._engines: WeakValueDictionary[str, Engine] = WeakValueDictionary()
        self._contexts: WeakValueDictionary[tuple[Signature, Ranges, Shape], Context] = WeakValueDictionary()

    def load(self, signature: Signature, ranges: Ranges) -> Engine:
        name = self.builder.spec(signature, ranges).name
        engine = self._engines.get(name)
        if engine is None:
            self.builder.ensure([(signature, ranges)])
            mark_used(self._store, name)
            engine = Engine(self.builder.library, self._store, name, signature)
            self._engines[name] = engine
        return engine

    def bind(self, sizes: Sizes, calls: Sequence[EngineCall], profile: StepProfile) -> EngineRunner:
        contexts = {}
        for (signature, ranges), shape in profile.bindings(calls):
            key = (signature, ranges, shape)
            context = self._contexts.get(key) or Context(self.load(signature, ranges), named_sizes(shape))
            contexts[signature, shape[1]] = self._contexts[key] = context
        runner = EngineRunner(sizes, contexts, profile.shape.chunk)
        for (_, seq_len), context in contexts.items():
            self._check_stage(runner, context.engine, StepShape(profile.shape.batch, seq_len))
        return runner

    def context_bytes(self, wanted: Set[tuple[Signature, Shape]], keeps_others: bool) -> float:
        """Return how much more of the GPU these contexts will take, beside its others or in their place."""
        if not self.builder.library.is_rtx:
            return 0
        own = {(signature, shape) for signature, _, shape in self._contexts}
        alive = len(Context.alive) + (len(wanted - own) if keeps_others else len(wanted) - len(own))
        return CONTEXT_BYTES * max(alive - Context.most_alive, 0)

    def check_once(self, engine: Engine, case: Sequence[object], check: Callable[[], None]) -> None:
        """`check` raises if the engine is wrong. A pass stands for this plan, GPU and `case`."""
        checksum = self._store.manifest(engine.name).sha256
        self.verdicts.pass_once([engine.name, checksum, self._gpu, *case], check)
        engine.save_kernels()

    def _check_stage(self, runner: EngineRunner, engine: Engine, shape: StepShape) -> None:
        def check() -> None:
            remedy = (
                f"Run `hydit engines remove {engine.name}` to have it rebuilt. If that does not help, use another "
                "TensorRT version, or --infer-mode fa"
            )
            stage = engine.signature.stage
            like = engine.signature.meta_weights()
            require_correct(runner, stage, runner.sizes, like, shape, f"the engine {engine.name}", remedy)
            torch.cuda.empty_cache()

        self.check_once(engine, shape, check)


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
    load_engine = cache(partial(_engine_decoder, loader, signature, vae, size))
    if setting == "engine":
        return load_engine()
    loaders: dict[str, Callable[[], Decoder]] = {IN_ENGINE: load_engine, "torch": lambda: partial(decode_leanly, vae)}
    entrants = {name: partial(_on_random_latents, load, vae, size) for name, load in loaders.items()}
    key = timing_key(loader.builder, [signature], size)
    for name in contest(loader.builder.store.folder, key, entrants, partial(time_ms, repeats=1, in_graph=False)):
        with ruling_out(name):
            return loaders[name]()
    return loaders["torch"]()


def _on_random_latents(load: Callable[[], Decoder], vae: VaeDecoder, size: Size) -> Work:
    decoder = load()
    torch.cuda.empty_cache()
    return partial(decoder, random_latents(vae, size))


def _engine_decoder(loader: EngineLoader, signature: Signature, vae: VaeDecoder, size: Size) -> EngineDecoder:
    engine = loader.load(signature, ONE_SHAPE)
    decoder = EngineDecoder(engine, vae)
    subject = Message("the engine {engine}", engine=engine.name)
    check = partial(require_decodes, decoder, vae, size, subject, Message("Use --trt-vae torch"))
    loader.check_once(engine, [tensor_digest(decoder.weights)], check)
    return decoder
