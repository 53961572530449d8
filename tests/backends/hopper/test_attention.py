"""The Hopper kernel: compiling it anywhere, and on such a GPU its results against float32."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hard_model import normed_attention, random_conditioning
from support import needs_hopper, run

from hydit.backends.checks import relative_error
from hydit.backends.choose import choose_backend
from hydit.backends.denoiser import Denoiser
from hydit.errors import EngineError
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.dit import hopper_attention
from hydit.families.hunyuandit.random_model import random_dit
from hydit.families.hunyuandit.stages.layers import Epilogue, Epilogues, HeadNorm
from hydit.request.settings import Settings
from hydit.stages.layers import attend
from hydit.stages.quantization import FP8, INT8, OutputQuantization

pytest.importorskip("cuda.bindings")
from hydit.backends.hopper import nvrtc
from hydit.families.hunyuandit.hopper.attention import macros

GPU = torch.device("cuda", 0)
SOURCE = ("hydit.families.hunyuandit.hopper", "attention.cu")
HALF = macros(torch.float16, torch.float16)
KERNELS = ("attention", "attention_to_few_keys", "prepare_keys")
FEW_KEYS = [(1, 1, 1, 1), (3, 323, 3, 323), (2, 1000, 16, 333), (1, 129, 17, 8), (2, 257, 5, 128), (9, 2500, 16, 384)]
SIZES = [*FEW_KEYS, (3, 451, 3, 451), (1, 129, 17, 385), (2, 4096, 16, 4096)]
"""Batch, tokens, heads and keys."""


def on_hopper(test):
    return pytest.mark.gpu(needs_hopper(test))


def arguments(batch, tokens, heads, keys, dtype=torch.float16, gain=1):
    """With as many keys as tokens, it is self-attention over slices of one projection."""
    generator = torch.Generator(GPU).manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator, device=GPU).to(dtype)

    angles = draw(tokens, 44).float()
    query_norm = HeadNorm(gain * draw(88), draw(88), angles.cos(), angles.sin())
    q, k, v = (3 * draw(batch, tokens, 3, heads, 88) + 1).unbind(2)
    if keys == tokens:
        return q, k, v, query_norm, query_norm._replace(weight=draw(88), bias=draw(88))
    return q.contiguous(), *draw(2, batch, keys, heads, 88), query_norm, None


def in_float32(q, k, v, *norms):
    exact_norms = [norm and HeadNorm(*(tensor.float() for tensor in norm)) for norm in norms]
    return normed_attention(q.float(), k.float(), v.float(), *exact_norms)


@pytest.mark.parametrize(
    ("dtype", "output"),
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, FP8.dtype),
        (torch.float16, INT8.dtype),
    ],
)
def test_it_compiles_with_no_spill_and_no_serialised_products(dtype, output):
    cubin, report = nvrtc.compile_cubin(*SOURCE, macros(dtype, output))
    assert cubin.startswith(b"\x7fELF")
    assert report.count(" 0 bytes spill stores") == len(KERNELS)
    assert "warning" not in report.lower()
    assert "Performance Loss" not in report


def test_the_loop_over_tiles_keeps_its_descriptors_in_uniform_registers():
    """Moving them there for each product costs a tenth or more of the kernel's time."""
    tools = pytest.importorskip("triton").knobs.nvidia
    Path("kernel.cubin").write_bytes(nvrtc.compile_cubin(*SOURCE, HALF)[0])
    code = run(tools.nvdisasm.path, "kernel.cubin").stdout
    _, after_first_tile = code.partition(".text.attention:")[2].split("WARPGROUP.DEPBAR.LE gsb0, 0x0", 1)
    products, _ = after_first_tile.split("WARPGROUP.DEPBAR.LE gsb0, 0x1", 1)
    assert products.count("HGMMA") == 14
    assert "R2UR" not in products


def test_machine_code_is_kept_and_a_damaged_file_is_compiled_again(monkeypatch):
    cubin = nvrtc.cached_cubin(Path(), *SOURCE, HALF)
    with monkeypatch.context() as without_compiler:
        without_compiler.delattr(nvrtc, "compile_cubin")
        assert nvrtc.cached_cubin(Path(), *SOURCE, HALF) == cubin
    (path,) = Path("cubins").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert nvrtc.cached_cubin(Path(), *SOURCE, HALF) == cubin


def test_a_failed_compilation_quotes_the_compiler():
    with pytest.raises(EngineError, match='"STAGES" is undefined'):
        nvrtc.compile_cubin(*SOURCE, {name: value for name, value in HALF.items() if name != "STAGES"})


@pytest.mark.parametrize(
    "q",
    [torch.zeros(1, 3, 4, 88).half().transpose(1, 2), torch.zeros(1, 4, 3, 88), torch.zeros(1, 4, 3, 64).half()],
    ids=["by head", "float32", "another head size"],
)
def test_tensors_that_it_would_misread_are_refused(q, tmp_path):
    with pytest.raises(EngineError, match="cannot take"):
        hopper_attention(tmp_path, q, q, q, None)


@on_hopper
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(("dtype", "gain"), [(torch.float16, 1), (torch.float16, 300), (torch.bfloat16, 1)])
def test_it_is_as_near_float32_as_pytorch_is(size, dtype, gain, engine_dir):
    given = arguments(*size, dtype, gain)
    before = [tensor.clone() for tensor in given[:3]]
    expected = in_float32(*given)
    error = relative_error(hopper_attention(engine_dir, *given), expected)
    assert error <= 1.5 * relative_error(normed_attention(*given), expected) + 1e-4
    assert all(map(torch.equal, before, given))


@on_hopper
@pytest.mark.parametrize("form", [FP8, INT8], ids=lambda form: form.name)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_its_eight_bit_output_is_rounded_and_saturates(form, is_scaled, engine_dir):
    q, k, v, query_norm, _ = arguments(2, 131, 3, 333)
    v[..., 0] += 1000
    scale = torch.linspace(1, 3, 3 * 88, device=GPU).half() if is_scaled else None
    quantization = OutputQuantization(form.dtype, form.input_step, scale)
    rounded = hopper_attention(engine_dir, q, k, v, query_norm, quantization=quantization).float()
    exact = in_float32(q, k, v, query_norm, None) * (scale if is_scaled else 1)
    assert (rounded == form.encode(exact, form.input_step).float()).float().mean() > 0.9
    assert rounded.max() == form.limit


@on_hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("tokens", [323, 451])
def test_it_does_its_inputs_epilogues(dtype, is_scaled, tokens, engine_dir):
    given = arguments(2, tokens, 5, tokens, dtype)
    scale, bias = 2 * torch.arange(2 * 3 * 5 * 88, device=GPU).sin().to(dtype).view(2, -1)
    epilogues = Epilogues(*Epilogue(scale if is_scaled else None, bias).chunk(3))
    finished = [one.apply(x.flatten(2).float()).view(x.shape) for one, x in zip(epilogues, given[:3], strict=True)]
    expected = in_float32(*finished, *given[3:])
    error = relative_error(hopper_attention(engine_dir, *given, epilogues=epilogues), expected)
    assert error <= 1.5 * relative_error(normed_attention(*given, epilogues=epilogues), expected)


@on_hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("offset", [-1000, 30, 1000])
def test_logits_may_be_far_from_zero_and_rise_from_tile_to_tile(dtype, offset, engine_dir):
    """The last channel is not turned, and adds up to 100,000 to each logit."""
    q, k, v, query_norm, _ = arguments(1, 200, 3, 1000, dtype)
    query_norm = query_norm._replace(cos=torch.ones_like(query_norm.cos), sin=torch.zeros_like(query_norm.sin))
    query_norm.weight[-1] = 0
    query_norm.bias[-1] = abs(offset)
    k[..., -1] = offset
    k[..., :-1] *= torch.linspace(0.1, 10, 1000, device=GPU)[:, None, None]
    expected = in_float32(q, k, v, query_norm, None)
    error = relative_error(hopper_attention(engine_dir, q, k, v, query_norm), expected)
    assert error <= 2 * relative_error(normed_attention(q, k, v, query_norm), expected)


@on_hopper
def test_a_new_thread_gets_the_same_bits(engine_dir):
    given = arguments(2, 1000, 16, 1000)
    first = hopper_attention(engine_dir, *given)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(hopper_attention, engine_dir, *given).result(), first)


@on_hopper
@pytest.mark.parametrize(
    ("kernel", "message"),
    [(lambda _, q, k, v, *others, **options: 3 * attend(q, k, v), "from PyTorch, and the limit"), (None, "TypeError")],
    ids=["wrong", "broken"],
)
@pytest.mark.parametrize("mode", ["fa", pytest.param("trt", marks=pytest.mark.tensorrt)])
def test_a_kernel_that_fails_gives_way_with_a_warning(mode, kernel, message, engine_dir, monkeypatch, caplog):
    monkeypatch.setattr("hydit.families.hunyuandit.hopper.attention.attend", kernel)
    dit = random_dit(Architecture(depth=4, dim=176, mlp_dim=256), GPU, torch.float16)
    denoiser = Denoiser(dit, choose_backend(Settings(mode=mode, engine_dir=engine_dir), dit, (256, 256)))
    conditioning = random_conditioning(dit, 2).for_latents((32, 32))
    step = denoiser(torch.randn(2, 4, 32, 32, device=GPU), torch.ones(2, device=GPU), conditioning)
    assert step.output.isfinite().all()
    assert message in caplog.text


@on_hopper
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
def test_compute_sanitizer_finds_no_stray_access_at_odd_sizes(monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # Or a stray access would land in PyTorch's pool.
    tests = ("-q", __file__, "-k", "(as_near or eight_bit_output or epilogues or far_from_zero) and not 4096")
    kernels = [word for name in KERNELS for word in ("--kernel-name", f"kne={name}")]
    reply = run("compute-sanitizer", *kernels, "--report-api-errors", "no", sys.executable, "-m", "pytest", *tests)
    if "Device not supported" in reply.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert reply.returncode == 0, reply.stdout[-3000:]
    assert "42 passed" in reply.stdout
    assert "ERROR SUMMARY: 0 errors" in reply.stdout
