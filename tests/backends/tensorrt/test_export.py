"""The ONNX graphs, run by onnxruntime against PyTorch."""

from pathlib import Path

import onnx
import pytest
import torch
from support import CPU, TINY, hydit, onnx_session

from hydit.backends.checks import random_arguments, relative_error
from hydit.backends.tensorrt.signature import Signature, decoder_signature, signatures
from hydit.families.hunyuandit.calibration import quantize_meta_dit
from hydit.families.hunyuandit.dit import HunyuanDiT
from hydit.families.hunyuandit.stages import BEFORE_ATTENTION, BLOCK_IP_ADAPTER
from hydit.stages.quantization import INT8
from hydit.stages.stage import StepShape

OUTLINE = HunyuanDiT.meta(TINY.arch, torch.float32)
EIGHT_BIT = Signature.of(BEFORE_ATTENTION, TINY.arch.port_sizes(), quantize_meta_dit(OUTLINE, [], INT8).blocks[0])
WITH_PICTURE = Signature.of(BLOCK_IP_ADAPTER, TINY.arch.port_sizes(), OUTLINE.blocks[0])


@pytest.mark.parametrize(
    "signature",
    [*signatures(OUTLINE, "engine", "split", "hopper"), EIGHT_BIT, WITH_PICTURE],
    ids=lambda signature: signature.stage.name,
)
@pytest.mark.slow
def test_each_stage_at_several_shapes(signature):
    run = onnx_session(signature)
    stage = signature.stage
    for shape in ((1, 1), (2, 256), (5, 77)):
        weights, inputs = random_arguments(
            stage, TINY.arch.port_sizes(), signature.meta_weights(), StepShape(*shape), CPU
        )
        for actual, expected in zip(run(weights, inputs), stage(weights, *inputs), strict=True):
            assert relative_error(actual, expected) < (3e-3 if signature is EIGHT_BIT else 1e-5)


def test_the_decoder_through_to_bytes(pipeline):
    vae = pipeline.model.vae
    latents = torch.randn(1, 4, 32, 34, generator=torch.Generator().manual_seed(0))
    run = onnx_session(decoder_signature(vae, (256, 272)))
    rgb, total = run(vae.state_dict(), [latents])
    assert rgb.dtype == torch.uint8
    assert (rgb.int() - vae(latents)[0].int()).abs().max() <= 1
    assert total.isfinite()
    latents[0, 0, 0, 0] = torch.nan
    assert not list(run(vae.state_dict(), [latents]))[1].isfinite()


def test_cross_attention_restores_values_that_it_had_to_shrink():
    weights, inputs = random_arguments(
        BLOCK_IP_ADAPTER, TINY.arch.port_sizes(), WITH_PICTURE.meta_weights(), StepShape(2, 16), CPU
    )
    for values in (inputs[5], inputs[7]):
        values[..., 0] = values[..., 0] * 5000 + 1000
        values[..., 1] = 7
    (actual,) = onnx_session(WITH_PICTURE)(weights, inputs)
    assert relative_error(actual, BLOCK_IP_ADAPTER.function(weights, *inputs)[0]) < 1e-5


@pytest.mark.slow
def test_the_command_writes_every_stage(tiny_root, capsys):
    flags = ("--model-root", tiny_root, "--trt-attention", "engine", "--ip-adapter", "--image-size", 256, 272)
    assert hydit("export", "graphs", *flags) == 0
    names = ("embed", "block", "merge", "final", "block_ip_adapter", "decode")
    assert capsys.readouterr().out.split() == [f"graphs/{name}.onnx" for name in names]
    for name in names:
        onnx.checker.check_model(f"graphs/{name}.onnx")
    rgb = onnx.load("graphs/decode.onnx").graph.output[0]
    assert [dim.dim_value for dim in rgb.type.tensor_type.shape.dim] == [256, 272, 3]
    Path("file").touch()
    assert hydit("export", "file/graphs") == hydit("export", "graphs", "--image-size", 100) == 2
