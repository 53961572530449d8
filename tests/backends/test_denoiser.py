"""Which graphs and shapes a denoiser keeps. Capturing is stood in for; the GPU tests replay real graphs."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hard_model import random_conditioning
from stream_models import KREA, SIZES, hard_checkpoint, step_arguments
from support import CPU, TINY

from hydit.backends import denoiser as denoiser_module
from hydit.backends.base import Backend, Variant
from hydit.backends.denoiser import Denoiser
from hydit.backends.loaded_dit import LoadedDiT
from hydit.families.hunyuandit.random_model import random_dit
from hydit.stages.stage import run_eagerly


class CountingBackend(Backend):
    graphs = True

    def __init__(self):
        super().__init__()
        self.loads = []
        self.captures = []
        self.runners = weakref.WeakSet()
        self.most_runners = 0

    def variants(self, dit, shape):
        yield Variant(self, self.name, "", lambda: self.load(shape.batch, shape.seq_len))

    def load(self, batch, tokens):
        self.loads.append((batch, tokens))
        runner = partial(run_eagerly)
        self.runners.add(runner)
        self.most_runners = max(self.most_runners, len(self.runners))
        return runner


@pytest.fixture
def denoiser(monkeypatch):
    backend = CountingBackend()

    class StaticBuffers:
        """Like a graph, it calls its first function for good, on its own copies of the inputs."""

        def __init__(self, function, inputs, pool, expected):
            self.function = function
            self.inputs = [tensor.clone() for tensor in inputs]
            backend.captures.append(weakref.ref(self))

        def __call__(self, *inputs):
            for static, tensor in zip(self.inputs, inputs, strict=True):
                static.copy_(tensor)
            return self.function(*self.inputs)

    monkeypatch.setattr("hydit.components.graphs.Graph", StaticBuffers)
    monkeypatch.setattr(denoiser_module, "can_capture", lambda: True)
    monkeypatch.setattr(denoiser_module, "side_stream", nullcontext)
    return Denoiser(random_dit(TINY.arch, CPU, torch.float32), backend)


def step(denoiser, batch=1, side=8, residuals=(), **options):
    """One step on new latents, which has to give what the DiT itself gives."""
    dit = denoiser.dit
    conditioning = random_conditioning(dit, batch).for_latents((side, side))._replace(residuals=tuple(residuals))
    arguments = (torch.randn(batch, 4, side, side), 999 * torch.rand(batch), conditioning)
    result = denoiser(*arguments, **options)
    assert torch.equal(result.output, dit.step(run_eagerly, *arguments, **options).output)
    return result


def test_each_kind_of_step_is_captured_once(denoiser):
    shape = (1, 4, 8, 8)
    assert not denoiser.is_ready(shape, None, cached=False)
    deep = step(denoiser).deep
    assert denoiser.is_ready(shape, None, cached=False)
    assert not denoiser.is_ready(shape, None, cached=True)
    for _ in range(2):
        step(denoiser)
        step(denoiser, deep=torch.randn_like(deep))
        step(denoiser, residuals=[torch.randn_like(deep)])  # As many tensors as a cached step has.
    assert denoiser.is_ready(shape, None, cached=True)
    assert len(denoiser.backend.captures) == 3
    assert denoiser.backend.loads == [(1, 16)]


def test_the_shape_that_was_used_longest_ago_gives_way(denoiser):
    for batch in (1, 2, 1, 3, 1, 2):
        step(denoiser, batch)
    assert [batch for batch, _ in denoiser.backend.loads] == [1, 2, 3, 2]
    gc.collect()
    assert [graph() is not None for graph in denoiser.backend.captures] == [True, False, False, True]


def test_without_graphs_nothing_is_captured(denoiser):
    step(Denoiser(denoiser.dit, denoiser.backend, graphs=False))
    assert denoiser.backend.loads == [(1, 16)]
    assert denoiser.backend.captures == []


def test_short_of_memory_every_length_of_text_is_prepared_once_and_one_stays_loaded(denoiser):
    dit = LoadedDiT(hard_checkpoint(KREA, SIZES[KREA].arch, CPU), CPU, torch.float32).dit
    backend = denoiser.backend
    lean = Denoiser(dit, backend, graphs=False)
    lean.kept_runners = 1
    for side, length in ((64, 9), (64, 12), (64, 200), (128, 9), (64, 9)):
        arguments = step_arguments(KREA, dit, side, [length])
        assert torch.equal(lean(*arguments).output, dit.step(run_eagerly, *arguments).output)
    assert [tokens for _, tokens in backend.loads] == [16 + 512, 16 + 128, 16 + 512, 64 + 512, 64 + 128, 16 + 128]
    assert backend.most_runners == 1
