"""Each Triton kernel against its eager form, at odd sizes: on the GPU, or else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from hydit.backends.checks import error_from_float32, random_arguments, random_like, relative_error
from hydit.components.vae import VaeDecoder
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.calibration import quantize_meta_dit
from hydit.families.hunyuandit.dit import HunyuanDiT, rope_tables
from hydit.families.hunyuandit.stages import BLOCK, BLOCK_IP_ADAPTER, MERGE, layers
from hydit.models.locate import DEMO_ROOT
from hydit.stages.layers import apply_rope
from hydit.stages.quantization import FP8, INT8
from hydit.stages.stage import StepShape

pytest.importorskip("triton")
from hydit.backends.fused.backend import run_fused
from hydit.backends.fused.decoder import GroupNorm, fused_decoder
from hydit.families.hunyuandit.fused import quantized_linear
from hydit.families.hunyuandit.fused.norms import layer_norm, norm_and_rope_, quantize_output
from hydit.stages.quantization import OutputQuantization

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = OutputQuantization(torch.float16)
lacks_fp8 = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)
FORMS = [INT8, pytest.param(FP8, marks=[lacks_fp8])]
# Triton's interpreter rounds to FP8 wrongly.
WRITTEN_FORMS = [INT8, pytest.param(FP8, marks=[lacks_fp8, pytest.mark.gpu])]


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, torch.float16)


def layer(*shape, dtype=torch.float16, **more):
    like = {"l.weight": torch.empty(shape, dtype=dtype), "l.bias": torch.empty(shape[0], dtype=torch.float16)}
    like |= {f"l.{name}": torch.empty(size, dtype=torch.float16) for name, size in more.items()}
    return random_like(like, torch.Generator(DEVICE).manual_seed(0))


@pytest.mark.parametrize(("batch", "tokens", "width"), [(1, 1, 48), (3, 7, 100), (2, 5, 1408)])
def test_norm_with_shift_and_residual(batch, tokens, width):
    x = draw(batch, tokens, width) * 300 + 50
    w = layer(width)
    shift = draw(batch, width)
    first, second = draw(2, width) * 300
    normed, stream = layer_norm(x, w, "l", HALF, shift=shift, added=[first, second])
    assert relative_error(normed, layers.norm(x, w, "l") + shift[:, None]) < 1e-3
    assert relative_error(stream, x + first + second) < 1e-3
    normed, same = layer_norm(stream, w, "l", HALF, ahead=[second])
    assert relative_error(normed, layers.norm(x + first, w, "l")) < 2e-3
    assert same is stream


@pytest.mark.parametrize("width", [50, 1408])
def test_norm_of_two_halves(width):
    (x, skip) = draw(2, 3, 5, width)
    w = layer(2 * width)
    normed, _ = layer_norm(x, w, "l", HALF, right=skip)
    assert relative_error(normed, layers.norm(torch.cat([x, skip], -1), w, "l")) < 1e-3


@pytest.mark.parametrize(("heads", "size"), [(3, 88), (1, 24), (5, 64), (2, 72)])
def test_head_norm_with_rope_touches_its_slice_alone(heads, size):
    fused = draw(3, 35, 3, heads, size)
    w = layer(size)
    before = fused.clone()
    (cos, sin) = (table.to(DEVICE) for table in rope_tables(5, 7, size))
    norm_and_rope_(fused[:, :, 1], w, "l", cos, sin)
    expected = apply_rope(layers.norm(before[:, :, 1], w, "l"), cos, sin)
    assert relative_error(fused[:, :, 1], expected) < 1e-3
    assert torch.equal(fused[:, :, ::2], before[:, :, ::2])


@pytest.mark.parametrize("form", WRITTEN_FORMS)
def test_quantizing_saturates(form):
    x = draw(2, 3, 2100)
    scale = draw(2100).abs()
    x[..., :8] *= 10_000
    rounded = quantize_output(x, OutputQuantization(form.dtype, form.input_step, scale))
    expected = form.encode(x.float() * scale, form.input_step)
    assert (rounded.float() == expected.float()).float().mean() > 0.995
    assert rounded.float().abs().max() == form.limit


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 48, 16), (67, 208, 144), (131, 96, 400)])
@pytest.mark.parametrize("tma", [False, True])
def test_the_quantized_matmul_with_each_epilogue(form, tokens, inputs, outputs, tma, monkeypatch):
    monkeypatch.setattr("hydit.backends.fused.matmul.is_hopper", lambda device: tma)
    x = draw(2, tokens, inputs)
    residual = draw(2, tokens, outputs)
    w = layer(outputs, inputs, dtype=form.dtype, output_scale=outputs)
    rounded = form.encode(x, form.input_step)
    expected = layers.block_linear(x, w, "l")
    assert relative_error(quantized_linear(rounded, w, "l", HALF, residual=residual), expected + residual) < 2e-3
    assert (
        relative_error(quantized_linear(rounded, w, "l", HALF, with_gelu=True), F.gelu(expected, approximate="tanh"))
        < 2e-3
    )


@pytest.mark.parametrize(
    ("form", "sensitive", "tolerance"),
    [
        (None, (), 2e-3),
        (INT8, (), 2e-2),
        (INT8, ["blocks.3.mlp"], 2e-2),
        pytest.param(FP8, ["blocks.3.attention"], 3e-2, marks=[lacks_fp8, pytest.mark.gpu]),
    ],
)
@pytest.mark.parametrize("stage", [BLOCK, BLOCK_IP_ADAPTER, MERGE], ids=lambda stage: stage.name)
def test_whole_stages_leave_their_inputs_alone(stage, form, sensitive, tolerance):
    arch = Architecture(depth=4, dim=176, mlp_dim=208, bert_length=5, t5_length=6)
    meta = HunyuanDiT.meta(arch, torch.float16)
    meta = quantize_meta_dit(meta, sensitive, form) if form else meta
    tokens = 21 if DEVICE.type == "cuda" else 7
    weights, inputs = random_arguments(stage, arch.port_sizes(), meta.blocks[3], StepShape(3, tokens), DEVICE)
    before = [tensor.clone() for tensor in inputs]
    assert error_from_float32(stage, weights, inputs, run_fused(stage, weights, *inputs)) < tolerance
    assert all(map(torch.equal, before, inputs))


@pytest.mark.parametrize("shape", [(24, 7, 5), (512, 19, 17), (40, 333)])
def test_group_norm(shape):
    x = draw(1, *shape) * 300 + 900
    plain = torch.nn.GroupNorm(shape[0] // 8 * 2, shape[0], 1e-6, device=DEVICE)
    plain.load_state_dict({name.removeprefix("l."): tensor for name, tensor in layer(shape[0]).items()})
    assert relative_error(GroupNorm(plain)(x), plain(x.float()).detach()) < 1e-3


def test_the_whole_decoder():
    vae = VaeDecoder.load(DEMO_ROOT / "vae", DEVICE, torch.float32)
    latents = draw(1, 4, 5, 7).float()
    assert (fused_decoder(vae)(latents)[0].int() - vae(latents)[0].int()).abs().max() <= 1
