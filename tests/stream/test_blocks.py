"""The flow families' blocks on each backend, as far as that can be shown with no GPU."""

import os
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from stream_models import FLUX_3, KLEIN, KREA, QWEN, QWEN_1, SIZES, checkpoint_of, hard_checkpoint, step_arguments
from support import CPU, ROOT, hydit, onnx_session, run
from z_models import TINY_Z

from hydit.backends import float32
from hydit.backends.checks import compare_stages, error_from_float32, random_arguments, relative_error
from hydit.backends.loaded_dit import LoadedDiT
from hydit.backends.tensorrt.export import export
from hydit.backends.tensorrt.signature import signatures
from hydit.catalog import family_named
from hydit.stages.stage import StepShape, run_eagerly

ARCHITECTURES = {"Z-Image": TINY_Z.arch, **{name: sizes.arch for name, sizes in SIZES.items()}}
each_family = pytest.mark.parametrize("name", ARCHITECTURES)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GEFORCES = [(8, 6), (8, 9), (12, 0)]
SHARED_MEMORY = 99 * 1024  # That of a GeForce card, for one program.


def full_size(name, precision):
    return family_named(name).released_checkpoint().quantized(precision).meta_dit(torch.bfloat16)


def small_block(name, precision, dtype, device=CPU, kind=-1, arch=None):
    """Return a block, its random weights and its inputs. Triton's interpreter runs each token by itself."""
    meta = checkpoint_of(name, arch or ARCHITECTURES[name]).quantized(precision).meta_dit(dtype)
    block, like = meta.block_calls()[kind]
    image, text = (8, 11) if device.type == "cuda" else (3, 4)
    return block, *random_arguments(
        block, meta.sizes | {"prefix": text}, like, StepShape(2, image, text), device, dtype
    )


@pytest.mark.parametrize("name", SIZES)
def test_int8_stays_near_bf16_on_the_hard_model_and_the_check_tells_a_wrong_runner(name):
    checkpoint = hard_checkpoint(name, SIZES[name].arch, CPU)
    kinds = (("fp32", torch.float32), ("bf16", torch.bfloat16), ("int8", torch.bfloat16))
    dits = [LoadedDiT(checkpoint.quantized(precision), CPU, dtype).dit for precision, dtype in kinds]
    exact, eager, int8 = (dit.step(run_eagerly, *step_arguments(name, dit, 256, [40, 9])).output for dit in dits)
    assert relative_error(int8, exact) < 3 * relative_error(eager, exact) < 0.3

    def without_rope(stage, weights, /, x, modulation, cos, sin, *others):
        return stage(weights, x, modulation, cos, 0 * sin, *others)

    latents, _, conditioning = step_arguments(name, dits[1], 256, [40])
    assert compare_stages(dits[1], run_eagerly, latents.shape, conditioning).passed
    assert not compare_stages(dits[1], without_rope, latents.shape, conditioning).passed


@pytest.mark.parametrize(("name", "kind"), [*((name, -1) for name in ARCHITECTURES), (KLEIN, 0), (FLUX_3, 2)])
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 3e-3), ("int8", 2e-2)])
@pytest.mark.parametrize("run_matmul", [None, run_eagerly], ids=["its own matmuls", "bare matmuls"])
def test_the_fused_block(name, kind, precision, limit, run_matmul):
    """Triton's interpreter has no bf16, so this is in fp16."""
    pytest.importorskip("triton")
    from hydit.backends.fused.backend import run_fused
    from hydit.backends.fused.prompt_attention import attend_in_two

    block, weights, inputs = small_block(name, precision, torch.float16, DEVICE, kind)
    outputs = run_fused(block, weights, *inputs, attention=partial(attend_in_two, "flash"), run=run_matmul)
    assert error_from_float32(block, weights, inputs, outputs) < limit


def test_a_single_block_whose_last_rotation_straddles_its_two_inputs():
    pytest.importorskip("triton")
    from hydit.backends.fused.backend import run_fused

    arch = replace(SIZES[KLEIN].arch, dim=128, mlp_dim=384)
    block, weights, inputs = small_block(KLEIN, "int8", torch.float16, DEVICE, arch=arch)
    assert error_from_float32(block, weights, inputs, run_fused(block, weights, *inputs)) < 2e-2


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != QWEN_1])
def test_the_float32_reference_holds_the_mlps_activations_for_one_chunk_at_a_time(name, monkeypatch):
    block, weights, inputs = small_block(name, "fp32", torch.float32)
    (whole,) = block(weights, *inputs)
    lengths = []
    silu = F.silu
    monkeypatch.setattr(F, "silu", lambda x: lengths.append(x.shape[1]) or silu(x))
    monkeypatch.setattr(float32, "CHUNK_TOKENS", 4)
    (chunked,) = float32.float32_outputs(block, weights, inputs)
    assert relative_error(chunked, whole) < 1e-6
    assert lengths == [4, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("int8", 2e-3)])
def test_a_matmuls_graph_at_several_shapes(precision, limit):
    dit = checkpoint_of(KREA).quantized(precision).meta_dit(torch.float32)
    signature = signatures(dit, "split")[-1]
    session = onnx_session(signature)
    for shape in (StepShape(1, 32), StepShape(3, 77)):
        weights, inputs = random_arguments(signature.stage, dit.sizes, signature.meta_weights(), shape, CPU)
        assert relative_error(*session(weights, inputs), *signature.stage(weights, *inputs)) < limit


@each_family
@pytest.mark.slow
def test_the_command_exports_a_graph_for_each_shape_of_matmul(name, capsys):
    family = family_named(name)
    assert hydit("export", "graphs", "--model-root", next(iter(family.models))) == 0
    count = len(signatures(family.released_checkpoint().meta_dit(torch.bfloat16), "fused"))
    assert (
        len(list(Path("graphs").glob("matmul*.onnx"))) == count >= (2 if name == QWEN_1 else 3)
    )  # Its MLP's slices are square.


@each_family
@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_full_size_engines_build_for_each_generation_of_cards(name, precision):
    """Families share some shapes of matmul, and the first that has one builds it."""
    from polygraphy.backend.trt import EngineBytesFromNetwork, NetworkFromOnnxBytes, Profile

    from hydit.backends.tensorrt.build import Builder
    from hydit.backends.tensorrt.plans import rtx_config

    library = Builder(Path(), None).library
    dit = full_size(name, precision)
    assert signatures(dit, "fused") == signatures(dit, "split")
    earlier = list(ARCHITECTURES)[: list(ARCHITECTURES).index(name)]
    shared = {signature for other in earlier for signature in signatures(full_size(other, precision), "fused")}
    for signature in set(signatures(dit, "fused")) - shared:
        profile = Profile()
        for port in signature.inputs + signature.weights:
            profile.add(port.name, *[port.at({"batch": 1, "seq_len": 4224})] * 3)
        network = NetworkFromOnnxBytes(export(signature), strongly_typed=True)
        plan = bytes(EngineBytesFromNetwork(network, rtx_config(library, [profile], [(8, 0), *GEFORCES]))())
        assert b"fully_connected" in plan
        assert len(plan) < 20e6
        assert b"__myl_Tran" not in plan, f"{signature.weights} is transposed at each call"


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 0), *GEFORCES, (9, 0)], ids=str)
def test_the_full_size_kernels_compile_and_fit_without_spills(capability):
    """Krea 2's kernels are the widest, and HunyuanDiT has its own. The others' compile for the commonest cards."""
    pytest.importorskip("triton")
    families = ["HunyuanDiT", KREA, *(["Z-Image", QWEN, KLEIN, QWEN_1, FLUX_3] if capability == (8, 9) else [])]
    script = ROOT / "tests/compile_kernels.py"
    reply = run(sys.executable, script, *capability, *families, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert reply.returncode == 0, reply.stderr
    kernels = re.findall(r"(\w+) shared (\d+) stack (\d+)", reply.stdout)
    own = {"residual_norm_kernel", "activation_kernel", "qk_norm_rope_kernel", "_attend_to_prompt", "_swiglu_matmul"}
    assert {name for name, *_ in kernels} > {"_layer_norm_kernel", "_matmul", *own}
    assert not [kernel for kernel in kernels if int(kernel[1]) > SHARED_MEMORY * (2 if capability == (9, 0) else 1)]
    assert not [kernel for kernel in kernels if int(kernel[2])]
