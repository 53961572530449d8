"""The estimate of a step's memory, against its allocations as PyTorch's caching allocator would place them.

The step runs on meta tensors, with no kernel launched. `test_small_cards.py` has the same on a GPU.
"""

import weakref
from functools import partial

import pytest
import torch
from stream_models import FLUX_3, KLEIN, QWEN_1
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hydit.backends.memory_plan import MARGIN
from hydit.catalog import family_named
from hydit.components.memory import slab_bytes
from hydit.components.streaming import BUFFERS
from hydit.families.common import dit as common_dit
from hydit.families.joint_attention import Joined

MIB = 2**20
empty = partial(torch.empty, device="meta")
in_bf16 = partial(empty, dtype=torch.bfloat16)


class Allocations(TorchDispatchMode):
    """Its `events` are a key with a size, and later that key with 0. Those up to 1 MiB have a pool of their own."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if id(storage) not in given and storage.nbytes() > MIB:
                key = object()
                self.events.append((key, storage.nbytes()))
                weakref.finalize(storage, self.events.append, (key, 0))
        return result


class Segment:
    def __init__(self, size):
        self.size = 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
        self.spans = {}

    def gaps(self):
        edges = [0, *(edge for span in sorted(self.spans.values()) for edge in span), self.size]
        return [(end - start, start) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def fits(events, capacity):
    """Each takes the smallest gap that holds it, or a new segment. Only an empty segment can be given back."""
    segments = []
    owners = {}
    for key, size in events:
        if not size:
            del owners.pop(key).spans[key]
            continue
        gaps = [(*gap, segment) for segment in segments for gap in segment.gaps() if gap[0] >= size]
        _, start, owner = min(gaps, key=lambda gap: gap[0], default=(0, 0, Segment(size)))
        owner.spans[key] = (start, start + size)
        owners[key] = owner
        if not gaps:
            segments.append(owner)
        if sum(segment.size for segment in segments) > capacity:
            segments = [segment for segment in segments if segment.spans]
        if sum(segment.size for segment in segments) > capacity:
            return False
    return True


def conditioning_of(name, dit, shape):
    dim = dit.sizes["dim"]
    rope = empty(shape.batch, shape.seq_len, dit.sizes["rope_dim"])
    extras = {
        KLEIN: (),
        FLUX_3: (empty(shape.batch),),
        QWEN_1: (empty(shape.batch, shape.sizes["visual"], 1), in_bf16(shape.batch, dit.arch.depth, 3, 6 * dim)),
    }
    streams = (in_bf16(shape.batch, length, dim) for length in (shape.text, shape.reference))
    return Joined(*streams, rope, rope, empty(shape.batch, shape.sizes["masked"]), extras[name])


def bare_matmul(stage, weights, x):
    return (in_bf16(*x.shape[:2], len(weights["weight"])),)


@pytest.mark.parametrize(
    ("name", "precision", "side", "reference"),
    [
        (KLEIN, "bf16", 1024, 4096),
        (KLEIN, "bf16", 2048, 0),
        (KLEIN, "int8", 1024, 4096),
        (FLUX_3, "bf16", 1024, 4096),
        (QWEN_1, "int8", 1024, 4096),
    ],
)
def test_streamed_steps_between_engines_fit_in_their_estimate(name, precision, side, reference, monkeypatch):
    """Other streams and PyTorch's small pool take most of the margin."""
    triton = pytest.importorskip("triton")
    from hydit.backends.fused.backend import run_fused

    family = family_named(name)
    dit = family.released_checkpoint().quantized(precision).meta_dit(torch.bfloat16)
    latents = in_bf16(1, *family.vae.latent_shape((side, side)))
    shape = dit.step_shapes(1, dit.token_count(latents.shape), reference)[-1]
    conditioning = conditioning_of(name, dit, shape)
    buffers = BUFFERS * [max(slab_bytes(map(dit.weights.get, names)) for names in dit.block_matrices())]

    def stream_blocks(blocks, device):
        held = [empty(size, dtype=torch.uint8) for size in buffers]
        yield from blocks
        held.clear()

    monkeypatch.setattr(common_dit, "stream_blocks", stream_blocks)
    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda kernel, grid: lambda **_: None)
    run = partial(run_fused, attention=lambda q, *_: q.new_empty(q.shape).flatten(2), run=bare_matmul)
    with Allocations() as allocations:
        for _ in range(2):
            dit.step(run, latents, empty(1), conditioning)

    estimate = sum(buffers) + dit.step_memory(shape).activations - sum(tensor.nbytes for tensor in conditioning[:4])
    assert fits(allocations.events, estimate + MARGIN / 4)
    assert not fits(allocations.events, estimate / 2)
