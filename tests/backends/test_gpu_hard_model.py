"""The fast backends at full size, on weights with the traits of trained ones."""

import pytest
import torch
from hard_model import CROSS_ATTENTION_MEAN, converted, hard_dit, random_conditioning
from support import needs_hopper

from hydit.backends.checks import WeightCheck, relative_error
from hydit.backends.choose import choose_backend
from hydit.backends.denoiser import Denoiser
from hydit.backends.findings import TIMINGS_FILE
from hydit.backends.tensorrt.build import Builder
from hydit.backends.tensorrt.export import export
from hydit.backends.tensorrt.signature import signatures
from hydit.errors import EngineError
from hydit.families.hunyuandit.architecture import IP_ADAPTER_TOKENS, Architecture
from hydit.families.hunyuandit.calibration import _AmaxObserver, quantize_block
from hydit.families.hunyuandit.dit import HunyuanDiT
from hydit.request.settings import Settings
from hydit.stages.quantization import FP8, INT8
from hydit.stages.stage import StepShape, run_eagerly

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
VARIANTS = [
    pytest.param({"mode": "trt", "attention": "engine"}, id="trt-engine", marks=pytest.mark.tensorrt),
    pytest.param({"mode": "trt", "attention": "split"}, id="trt-split", marks=pytest.mark.tensorrt),
    pytest.param({"mode": "trt", "attention": "hopper"}, id="trt-hopper", marks=[pytest.mark.tensorrt, needs_hopper]),
    pytest.param({"mode": "fa"}, id="fa"),
]
CASES = {
    "1024": {"side": 1024, "batch": 2},
    "2048": {"side": 2048, "batch": 1},
    "ip-adapter": {"side": 1024, "batch": 2, "picture": True},
    "dynamic": {"side": 1280, "batch": 1},
}


@pytest.fixture(scope="module")
def exact():
    return hard_dit(Architecture(), GPU)


@pytest.fixture(scope="module")
def dit(exact):
    return converted(exact, torch.float16)


def step_arguments(dit, side, batch, picture=False):
    conditioning = random_conditioning(dit, batch)
    if picture:
        keys = conditioning.text_k[:, :, :IP_ADAPTER_TOKENS]
        values = conditioning.text_v[:, :, :IP_ADAPTER_TOKENS].clone()
        values[..., 0, 0] *= 2 * 65504 / IP_ADAPTER_TOKENS / CROSS_ATTENTION_MEAN  # Their sum is past fp16's range.
        conditioning = conditioning._replace(ip_kv=(keys, values))
    latents = torch.randn(batch, 4, side // 8, side // 8, generator=torch.Generator().manual_seed(0)).to(GPU)
    return latents, torch.full((batch,), 500.0, device=GPU), conditioning.for_latents(latents.shape)


def denoiser(dit, folder, fingerprint="the hard model", **settings):
    backend = choose_backend(Settings(engine_dir=folder, **settings), dit, (1024, 1024))
    return Denoiser(dit, backend, graphs=False, check=WeightCheck(folder, lambda: fingerprint))


@pytest.fixture(scope="module", params=CASES)
def case(request, exact, dit):
    """Its name, its arguments, float32's prediction, and eager fp16's error."""
    options = CASES[request.param]
    expected = exact.step(run_eagerly, *step_arguments(exact, **options)).output
    arguments = step_arguments(dit, **options)
    return request.param, arguments, expected, relative_error(dit.step(run_eagerly, *arguments).output, expected)


@pytest.mark.parametrize("settings", VARIANTS)
def test_a_step_is_within_three_times_eager_fp16s_error(settings, case, dit, engine_dir):
    """The denoiser's own check of every block has to pass too."""
    name, arguments, expected, eager_error = case
    if name == "ip-adapter":
        dit = HunyuanDiT(dit.arch, dit.weights, ip_adapter=dit)
    profiles = "dynamic" if name == "dynamic" else "fixed"
    error = relative_error(denoiser(dit, engine_dir, profiles=profiles, **settings)(*arguments).output, expected)
    print(f"{settings}, {name}: {error:.1e}, or {error / eager_error:.2f} times eager's {eager_error:.1e}")
    assert eager_error < 5e-3
    assert error <= 3 * eager_error


@needs_hopper
@pytest.mark.parametrize("form", [FP8, INT8], ids=lambda form: form.name)
@pytest.mark.parametrize("settings", VARIANTS[2:])
def test_in_eight_bits_the_hopper_kernel_adds_little_error(settings, form, exact, dit, engine_dir):
    arguments = step_arguments(dit, 1024, 2)
    with _AmaxObserver(dit) as seen:
        dit.step(run_eagerly, *arguments)
    weights = dict(dit.weights)
    for index, block in enumerate(dit.blocks):
        quantized = quantize_block(block, index, seen.amax, [], form)
        weights |= {f"blocks.{index}.{name}": tensor for name, tensor in quantized.items()}
    narrow = HunyuanDiT(dit.arch, weights)

    expected = exact.step(run_eagerly, *step_arguments(exact, 1024, 2)).output
    eager_error = relative_error(narrow.step(run_eagerly, *arguments).output, expected)
    ours = denoiser(narrow, engine_dir, f"the hard model in {form.name}", profiles="fixed", **settings)
    error = relative_error(ours(*arguments).output, expected)
    print(f"{settings}, {form.name}: {error:.1e}, or {error / eager_error:.2f} times eager's {eager_error:.1e}")
    assert "hydit's attention kernel" in ours.backend.notes[StepShape(2, 4096)]
    assert error <= 1.2 * eager_error


def attention_summed_in_fp16(query, key, value):
    from onnx import TensorProto
    from onnxscript import opset21 as op

    scale = op.CastLike(op.Constant(value_float=query.shape[-1] ** -0.5), query)
    logits = op.MatMul(op.Mul(query, scale), op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.CastLike(op.Softmax(op.Cast(logits, to=TensorProto.FLOAT), axis=-1), value), value)


@pytest.mark.tensorrt
def test_a_graph_that_overflows_is_caught_and_remembered(dit, tmp_path, monkeypatch, caplog):
    """The whole block's graph gets the plain pattern, which passes every probe on random data."""
    builder = Builder(tmp_path, GPU)
    if not builder.library.is_rtx:
        pytest.skip("only TensorRT-RTX is known to sum the plain pattern in fp16")
    block = signatures(dit, "engine")[1]
    monkeypatch.setattr("hydit.backends.tensorrt.translations.attention", attention_summed_in_fp16)
    builder.store.write_graph(builder.graph_source(block).name, export(block, builder.float32_matmuls))
    arguments = step_arguments(dit, 1024, 2)
    fault = "trt with self-attention in the engine is wrong on these weights: block 0 overflows at timestep 999"

    with pytest.raises(EngineError, match=f"{fault}.*--precision bf16"):
        denoiser(dit, tmp_path, mode="trt", attention="engine")(*arguments)

    denoiser(dit, tmp_path, mode="trt").admit((2, 4, 128, 128))
    timings = tmp_path / TIMINGS_FILE
    timings.write_text(timings.read_text().replace('"engine": ', '"engine": -'))  # As on a card where it is faster.
    for checks in (1, 0):
        caplog.clear()
        with caplog.at_level("INFO", "hydit"):
            assert denoiser(dit, tmp_path, mode="trt")(*arguments).output.isfinite().all()
        assert f"between engines instead, because {fault}" in caplog.text
        assert caplog.text.count("against float32, once for these weights") == checks
