"""Blocks of other shapes than the families' equal diffusers' own on every backend, with no change to shared code."""

from functools import cache, partial

import pytest
import torch
from seam_model import TEXT_LENGTH, stock_case, stock_model
from support import CPU, onnx_session

from hydit.backends.checks import compare_stages, relative_error
from hydit.backends.choose import choose_backend
from hydit.backends.loaded_dit import LoadedDiT
from hydit.backends.tensorrt.choices import DiTProfiles
from hydit.backends.tensorrt.profiles import Profiles
from hydit.backends.tensorrt.signature import Signature, engine_calls
from hydit.request.settings import Settings
from hydit.stages.stage import StepShape, run_eagerly

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
*STOCK, CHECKPOINT = stock_model()


def load(precision, dtype, device=CPU):
    return LoadedDiT(CHECKPOINT.quantized(precision), device, dtype)


def error_from_stock(dit, step, image=4, reference=3):
    latents, states, expected = stock_case(*STOCK, image, reference)
    arguments = (latents.to(dit.device), torch.zeros(2, device=dit.device), dit.condition(states, latents.shape))
    return relative_error(step(*arguments).output.cpu(), expected)


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("int8", 3e-2)])
def test_pytorchs_operations(precision, limit):
    dit = load(precision, torch.float32).dit
    assert error_from_stock(dit, partial(dit.step, run_eagerly)) < limit


def test_the_limit_of_int8_would_tell_a_lost_bias():
    dit = load("int8", torch.float32).dit
    for name, tensor in dit.weights.items():
        if name.endswith(".bias"):
            tensor.zero_()
    assert error_from_stock(dit, partial(dit.step, run_eagerly)) > 2 * 3e-2


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 3e-3), ("int8", 3e-2)])
@pytest.mark.parametrize("run_matmul", [None, run_eagerly], ids=["its own matmuls", "bare matmuls"])
def test_tritons_operations(precision, limit, run_matmul):
    pytest.importorskip("triton")
    from hydit.backends.fused.backend import run_fused

    dit = load(precision, torch.float16, DEVICE).dit
    assert error_from_stock(dit, partial(dit.step, partial(run_fused, run=run_matmul))) < limit


@pytest.mark.slow
def test_the_exported_graphs_are_all_that_a_step_calls():
    dit = load("fp32", torch.float32).dit
    session = cache(onnx_session)
    called = set()

    def run_graph(stage, weights, x):
        signature = Signature.of(stage, dit.sizes, weights)
        called.add((signature, x.shape[1]))
        return tuple(session(signature)(weights, [x]))

    assert error_from_stock(dit, partial(dit.step, lambda block, *given: block(*given, run=run_graph))) < 1e-5
    lengths = StepShape(2, 4, TEXT_LENGTH, 3).sizes
    assert called == {(signature, lengths[stream]) for signature, stream in engine_calls(dit, "split")}


def test_each_stream_gets_a_profile_that_covers_its_length():
    dit = load("fp32", torch.float32).dit
    dynamic = DiTProfiles(Profiles(), dit).dynamic

    def profiles(reference):
        bindings = dynamic._replace(shape=StepShape(2, 1024, 5, reference)).bindings(engine_calls(dit, "fused"))
        return {shape[1]: str(ranges) for (_, ranges), shape in bindings}

    assert profiles(0) == {5: "fixed 2x5", 1024: str(dynamic.ranges)}
    assert profiles(4096) == profiles(0) | {4096: str(dynamic.ranges)}
    assert profiles(20000) == profiles(0) | {20000: "fixed 2x20000"}


def test_the_check_on_real_weights_names_the_kind_of_block_that_is_wrong():
    dit = load("bf16", torch.bfloat16).dit
    latents, states, _ = stock_case(*STOCK, 4, 3)

    def with_a_wrong_reference(block, *given):
        text, image, reference = block(*given)
        return text, image, reference * (2 if block.name == "parallel_block" else 1)

    check = partial(compare_stages, dit, shape=latents.shape, conditioning=dit.condition(states, latents.shape))
    assert check(run_eagerly).passed
    assert check(with_a_wrong_reference).text.startswith("block 0 of the parallel is")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize(
    ("mode", "attention"),
    [
        ("torch", "auto"),
        ("fa", "auto"),
        *(pytest.param("trt", one, marks=pytest.mark.tensorrt) for one in ("fused", "split")),
    ],
)
def test_every_backend_on_a_gpu(mode, attention, precision, engine_dir):
    loaded = load(precision, torch.bfloat16, DEVICE)
    backend = choose_backend(Settings(mode=mode, attention=attention, engine_dir=engine_dir), loaded.dit, (256, 256))
    denoiser = loaded.denoiser(loaded.dit, backend, engine_dir)
    for reference in (300, 256):
        error = error_from_stock(loaded.dit, denoiser, image=256, reference=reference)
        print(f"{mode}, {attention}, {precision}: {error:.1e} from diffusers")
        assert error < (3e-2 if precision == "int8" else 1.5e-2)
        assert denoiser.last_backend.name == mode
