"""Krea 2's and Qwen-Image 2.1's forms of the shared block, as far as they can be shown with no GPU."""

from pathlib import Path

import pytest
import torch
from stream_models import KREA, QWEN, SIZES, checkpoint_of, hard_checkpoint, step_arguments
from support import CPU, onnx_session
from z_models import fused_block_error

from hydit.backends.checks import compare_stages, random_arguments, relative_error
from hydit.backends.loaded_dit import LoadedDiT
from hydit.backends.tensorrt.export import export
from hydit.backends.tensorrt.signature import signatures
from hydit.families import family_named
from hydit.request.settings import Settings
from hydit.stages.stage import run_eagerly
from hydit.weights.scales import stored_scales

pytestmark = pytest.mark.parametrize("name", [KREA, QWEN])
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def hard_dit(name, dtype, precision=None):
    checkpoint = hard_checkpoint(name, SIZES[name].arch, CPU)
    return LoadedDiT(checkpoint, CPU, dtype, precision and stored_scales(Settings(), checkpoint, precision)).dit


def test_int8_stays_near_bf16_on_the_hard_model_and_the_check_tells_a_wrong_runner(name):
    dits = [hard_dit(name, *kind) for kind in ([torch.float32], [torch.bfloat16], [torch.bfloat16, "int8"])]
    exact, eager, int8 = (dit.step(run_eagerly, *step_arguments(name, dit, 256, [40, 9])).output for dit in dits)
    assert relative_error(int8, exact) < 3 * relative_error(eager, exact) < 0.3

    def without_rotation(stage, weights, /, x, modulation, cos, sin, *others):
        return stage.function(weights, x, modulation, cos, 0 * sin, *others)

    latents, _, conditioning = step_arguments(name, dits[1], 256, [40])
    assert compare_stages(dits[1], run_eagerly, latents.shape, conditioning).passed
    assert not compare_stages(dits[1], without_rotation, latents.shape, conditioning).passed


@pytest.mark.parametrize(("precision", "limit"), [(None, 3e-3), ("int8", 2e-2)])
@pytest.mark.parametrize("products", ["its own", "bare"])
def test_the_fused_block(name, precision, limit, products):
    """Triton's interpreter has no bf16, so this is in fp16."""
    assert fused_block_error(checkpoint_of(name).meta_dit(torch.float16, precision), products == "bare") < limit


@pytest.mark.parametrize(("precision", "limit"), [(None, 1e-5), ("int8", 2e-3)])
@pytest.mark.slow
def test_each_graph_at_several_shapes(name, precision, limit):
    for signature in signatures(checkpoint_of(name).meta_dit(torch.float32, precision), "split"):
        session = onnx_session(signature)
        for shape in ((1, 32), (3, 77)):
            sizes = SIZES[name].arch.port_sizes()
            drawn, inputs = random_arguments(signature.stage, sizes, signature.meta_weights(), *shape, CPU)
            for ours, expected in zip(session(drawn, inputs), signature.stage.function(drawn, *inputs), strict=True):
                assert relative_error(ours, expected) < limit


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_full_size_plans_build(name, precision):
    from polygraphy.backend.trt import EngineBytesFromNetwork, NetworkFromOnnxBytes, Profile

    from hydit.backends.tensorrt.build import Builder
    from hydit.backends.tensorrt.plans import rtx_config

    library = Builder(Path(), None).library
    for signature in signatures(family_named(name).released_checkpoint().meta_dit(torch.bfloat16, precision), "split"):
        profile = Profile()
        for port in signature.inputs + signature.weights:
            profile.add(port.name, *[port.at({"batch": 1, "tokens": 4224})] * 3)
        network = NetworkFromOnnxBytes(export(signature), strongly_typed=True)
        assert 1e4 < len(bytes(EngineBytesFromNetwork(network, rtx_config(library, [profile], [(8, 9)]))())) < 20e6
