"""CUDA graphs: record the launches of a function once, and replay them with no Python in between."""

import itertools
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_streams: dict[tuple[int, threading.Thread], torch.cuda.Stream] = {}
_streams_lock = threading.Lock()


def _stream(device: int) -> torch.cuda.Stream:
    """This thread's own, since a capture records whatever any thread puts on its stream.

    A finished thread's stream is used again: PyTorch has only 32, and keeps spare memory for each.
    """
    key = (device, threading.current_thread())
    with _streams_lock:
        if key not in _streams:
            spare = [(index, thread) for index, thread in _streams if index == device and not thread.is_alive()]
            _streams[key] = _streams.pop(spare[0]) if spare else torch.cuda.Stream(device)
        return _streams[key]


@contextmanager
def side_stream() -> Iterator[torch.cuda.Stream]:
    """Leave the default stream, on which TensorRT synchronises and nothing can be captured, keeping the order."""
    main = torch.cuda.current_stream()
    side = _stream(torch.cuda.current_device())
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield side
    finally:
        main.wait_stream(side)


def can_capture() -> bool:
    """Graphs need PyTorch's own allocator. ComfyUI chooses cudaMallocAsync, under which a capture fails."""
    return torch.cuda.get_allocator_backend() == "native"


class Graph:
    """A function of tensors whose shapes never change. Graphs that run in turn may share a memory `pool`."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor] = (), pool: Any = None) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        with side_stream() as stream:
            function(*self._inputs)  # Kernels are compiled and chosen on first use, which cannot be captured.
            with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)

    def replay(self) -> None:
        self._graph.replay()

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor)
        self.replay()
        return tuple(output.clone() for output in self._outputs)


def time_ms(function: Callable[[], object], repeats: int = 7) -> float:
    """The median GPU time of a function, free of launch costs where steps are too."""
    replay = Graph(function).replay if can_capture() else function
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def time_once_ms(function: Callable[[], object]) -> float:
    """For work that is long, and too large to keep a graph's memory for."""
    torch.cuda.empty_cache()
    function()
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
