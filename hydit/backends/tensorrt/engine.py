"""A loaded plan, and its execution on PyTorch's tensors and current stream."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hydit.backends.tensorrt.library import Library, checked, reporting
from hydit.backends.tensorrt.plans import LoadedPlan
from hydit.backends.tensorrt.signature import Signature
from hydit.backends.tensorrt.store import Store
from hydit.errors import EngineError
from hydit.model.layers import Weights
from hydit.model.ports import Sizes
from hydit.model.stages import Outputs


class Engine(LoadedPlan):
    def __init__(self, library: Library, store: Store, name: str, signature: Signature) -> None:
        with reporting(f"{library.title} could not load the engine {name} on {torch.cuda.get_device_name()}"):
            super().__init__(library, store, name)
        self.signature = signature


class Context:
    """An engine bound to one shape for good, as a CUDA graph requires."""

    def __init__(self, engine: Engine, profile: int, sizes: Sizes) -> None:
        self.engine = engine
        self.sizes = sizes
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
        tensors = [tensor.contiguous() for tensor in inputs]
        tensors += [weights[port.name].contiguous() for port in signature.weights]
        device = tensors[0].device
        outputs = [torch.empty(port.at(self.sizes), dtype=port.dtype, device=device) for port in signature.outputs]
        with reporting(self._failure):
            for port, tensor in zip(signature.ports, tensors + outputs, strict=True):
                # TensorRT sees only an address, and would read a wrong tensor as a right one.
                if tensor.shape != port.at(self.sizes) or tensor.dtype != port.dtype or not tensor.is_cuda:
                    given = f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
                    raise EngineError(f"{self._failure}: it takes {port}, and was given {given}")
                checked(self._context.set_tensor_address(port.name, tensor.data_ptr()), "set_tensor_address")
            self._context.set_device_memory(scratch.data_ptr(), scratch.numel())
            checked(self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "execute_async_v3")
        return tuple(outputs)
