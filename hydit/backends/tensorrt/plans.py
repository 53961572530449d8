"""From an ONNX graph to a plan, and from a plan to an engine, through Polygraphy. None of it needs PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

from hydit.backends.findings import alone_on_gpu
from hydit.backends.tensorrt.library import Library, checked, reporting
from hydit.backends.tensorrt.store import EngineSpec, Store, digest
from hydit.messages import warn

TURING = (7, 5)
TURING_TARGET = "Turing"

ProfileShapes = Mapping[str, Sequence[Sequence[int]]]
"""For each input: its least, best and greatest shape."""


def build_plan(library: Library, store: Store, spec: EngineSpec, graph: bytes, shapes: ProfileShapes) -> bytes:
    from polygraphy.backend.trt import CreateConfig, EngineBytesFromNetwork, NetworkFromOnnxBytes, Profile

    profiles = [Profile()]
    for name, triple in shapes.items():
        profiles[0].add(name, *map(tuple, triple))

    network = NetworkFromOnnxBytes(graph, strongly_typed=True)
    with reporting(f"{library.title} could not build the {spec.stage} engine"):
        if library.is_rtx:
            # RTX's default target leaves Turing out. Elsewhere it is kept: naming the GPU made slower engines.
            capabilities = [TURING] if spec.target == TURING_TARGET else None
            return bytes(EngineBytesFromNetwork(network, rtx_config(library, profiles, capabilities))())
        cache = store.folder / f"timing-{digest(library.title + spec.target)[:12]}.cache"
        with alone_on_gpu(store.folder):
            config = CreateConfig(profiles=profiles, load_timing_cache=str(cache) if cache.exists() else None)
            return bytes(EngineBytesFromNetwork(network, config, save_timing_cache=str(cache))())


def rtx_config(library: Library, profiles: Sequence[Any], capabilities: Sequence[tuple[int, int]] | None) -> Any:
    """Return a Polygraphy loader for the builder's configuration."""
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    def create(builder: Any, network: Any) -> Any:
        config = CreateConfigRTX(profiles=profiles, compute_capabilities=capabilities)(builder, network)
        # Without it an engine may allocate as it runs, which a CUDA graph may not capture. With it, 1.5's dynamic
        # engines take the memory of their largest shape, several GB, whatever the shape is.
        if all(len(set(map(tuple, shapes))) == 1 for profile in profiles for shapes in profile.values()):
            config.set_flag(library.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        return config

    return create


class LoadedPlan:
    """An engine on the current GPU, with the kernels that TensorRT-RTX has compiled for it before."""

    def __init__(self, library: Library, store: Store, name: str) -> None:
        from polygraphy.backend.trt import EngineFromBytes, get_trt_logger

        trt = library.trt
        self.name = name
        self.store = store
        self._kernels = None
        self._runtime = trt.Runtime(get_trt_logger())  # It must outlive the engine.
        self.engine = EngineFromBytes(store.plan(name), runtime=self._runtime)()
        self.config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if library.is_rtx:
            config = checked(self.engine.create_runtime_config(), "create_runtime_config")
            config.set_execution_context_allocation_strategy(self.config)
            # The lazy default changes kernels in mid-run, so that a seed would not repeat bit for bit.
            config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._kernels = checked(config.create_runtime_cache(), "create_runtime_cache")
            saved = store.read_kernels(name)
            if saved and not self._kernels.deserialize(saved):
                self._kernels.reset()
            checked(config.set_runtime_cache(self._kernels), "set_runtime_cache")
            self.config = config

    def save_kernels(self) -> None:
        """Keep what TensorRT-RTX has compiled, for the next process."""
        if self._kernels is None:
            return
        kernels = bytes(self._kernels.serialize())
        if kernels != self.store.read_kernels(self.name):
            try:
                self.store.write_kernels(self.name, kernels)
            except OSError as error:
                warn(
                    "The next start will compile again: cannot write to {folder} ({error}).",
                    folder=self.store.folder,
                    error=error,
                )


def compile_kernels(library: Library, store: Store, name: str) -> None:
    """TensorRT-RTX compiles an engine's kernels for its first context, and a process does so for one at a time."""
    with reporting(f"{library.title} could not compile the engine {name}"):
        plan = LoadedPlan(library, store, name)
        checked(plan.engine.create_execution_context(plan.config), "create_execution_context")
        plan.save_kernels()
