"""A loaded plan, and its execution on PyTorch's tensors and current stream."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from hydit.backends.tensorrt.library import Library, checked, reporting
from hydit.backends.tensorrt.signature import Signature, Sizes
from hydit.backends.tensorrt.store import Store
from hydit.errors import EngineError
from hydit.model.layers import Weights
from hydit.model.stages import Outputs

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, library: Library, store: Store, name: str, signature: Signature) -> None:
        from polygraphy.backend.trt import EngineFromBytes, get_trt_logger

        trt = library.trt
        self.name, self.signature, self.store = name, signature, store
        self._kernels = None
        with reporting(f"{library.title} could not load the engine {name} on {torch.cuda.get_device_name()}"):
            self._runtime = trt.Runtime(get_trt_logger())  # It must outlive the engine.
            self.engine = EngineFromBytes(store.plan(name), runtime=self._runtime)()
            self.config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            if library.is_rtx:
                config = checked(self.engine.create_runtime_config(), "create_runtime_config")
                config.set_execution_context_allocation_strategy(self.config)
                # The lazy default changes kernels in mid-run, so that a seed would not repeat bit for bit.
                strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
                config.dynamic_shapes_kernel_specialization_strategy = strategy
                self._kernels = checked(config.create_runtime_cache(), "create_runtime_cache")
                if (saved := store.read_kernels(name)) and not self._kernels.deserialize(saved):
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
                log.warning("The next start will compile again: cannot write to %s (%s).", self.store.folder, error)


class Context:
    """An engine bound to one shape for good, as a CUDA graph requires."""

    def __init__(self, engine: Engine, profile: int, sizes: Sizes) -> None:
        self.engine, self.sizes = engine, sizes
        self._failure = f"the engine {engine.name} failed" + "".join(f", {name} {size}" for name, size in sizes.items())
        with reporting(self._failure):
            self._context = checked(engine.engine.create_execution_context(engine.config), "create_execution_context")
            stream = torch.cuda.current_stream().cuda_stream
            checked(self._context.set_optimization_profile_async(profile, stream), "set_optimization_profile_async")
            for port in engine.signature.inputs:
                checked(self._context.set_input_shape(port.name, port.at(sizes)), f"set_input_shape({port.name})")
            self.scratch_size: int = self._context.update_device_memory_size_for_shapes()

    def __call__(self, weights: Weights, inputs: Sequence[Tensor], scratch: Tensor) -> Outputs:
        """`scratch` has at least `scratch_size` bytes. Contexts that run in turn on one stream may share it."""
        signature = self.engine.signature
        tensors = [tensor.contiguous() for tensor in (*inputs, *(weights[port.name] for port in signature.weights))]
        device = tensors[0].device
        outputs = [torch.empty(port.at(self.sizes), dtype=port.dtype, device=device) for port in signature.outputs]
        with reporting(self._failure):
            for port, tensor in zip(signature.ports, tensors + outputs, strict=True):
                # TensorRT sees only an address, and would read a wrong tensor as a right one.
                if (tensor.shape, tensor.dtype, tensor.is_cuda) != (port.at(self.sizes), port.dtype, True):
                    given = f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
                    raise EngineError(f"{self._failure}: it takes {port}, and was given {given}")
                checked(self._context.set_tensor_address(port.name, tensor.data_ptr()), "set_tensor_address")
            self._context.set_device_memory(scratch.data_ptr(), scratch.numel())
            checked(self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "execute_async_v3")
        return tuple(outputs)
