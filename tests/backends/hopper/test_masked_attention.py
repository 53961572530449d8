"""The Hopper kernel for heads of 128: compiling it anywhere, and on such a GPU its results against float32."""

import pytest
import torch
from support import needs_hopper

from hydit.backends.checks import relative_error
from hydit.errors import EngineError
from hydit.stages.layers import MASKED, attend

pytest.importorskip("cuda.bindings")
from hydit.backends.hopper import nvrtc
from hydit.backends.hopper.masked_attention import MACROS, masked_attention

SIZES = [(1, 129, 1, 1, 128), (3, 417, 6, 2, 128), (2, 768, 5, 5, 512), (2, 333, 4, 1, 77), (1, 4224, 30, 30, 128)]
"""Batch, tokens, heads, heads of keys, and the prompt's keys."""


def arguments(batch, tokens, heads, kv_heads, length, has_prefix, gain):
    generator = torch.Generator("cuda").manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator, device="cuda").bfloat16()

    q, k, v = draw(batch, tokens, heads + 2 * kv_heads, 128).split([heads, kv_heads, kv_heads], dim=2)
    q *= gain
    k *= torch.linspace(0.2, 1, tokens, device="cuda")[:, None, None]  # So the peak rises from tile to tile.
    v += 3
    attn_mask = torch.where(draw(batch, length) > 0, MASKED, draw(batch, length).float())
    return q, k, v, attn_mask, *(draw(2, batch, length, kv_heads, 128) if has_prefix else ())


def test_it_compiles_with_no_spill_and_no_serialised_products():
    cubin, report = nvrtc.compile_cubin("hydit.backends.hopper", "masked_attention.cu", MACROS)
    assert cubin.startswith(b"\x7fELF")
    assert " 0 bytes spill stores" in report
    assert "warning" not in report.lower()
    assert "Performance Loss" not in report


@pytest.mark.parametrize(
    "q", [torch.zeros(1, 4, 3, 128).half(), torch.zeros(1, 4, 3, 64).bfloat16()], ids=["fp16", "64"]
)
def test_tensors_that_it_would_misread_are_refused(q, tmp_path):
    with pytest.raises(EngineError, match="cannot take"):
        masked_attention(tmp_path, q, q, q, torch.zeros(1, 1))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("has_prefix", [False, True])
@pytest.mark.parametrize("gain", [1, 300])
def test_it_is_as_near_float32_as_pytorch_is(size, has_prefix, gain, engine_dir):
    given = arguments(*size, has_prefix, gain)
    expected = attend(*(tensor.float() for tensor in given))
    error = relative_error(masked_attention(engine_dir, *given), expected)
    assert error <= 1.5 * relative_error(attend(*given), expected) + 1e-4
