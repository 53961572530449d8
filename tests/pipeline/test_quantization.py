"""8-bit precision on the demo model, as eager PyTorch imitates it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import hydit, plant_outliers

from hydit import InputError, Pipeline, Request
from hydit.backends.checks import relative_error
from hydit.components.precision import require_precision
from hydit.families.hunyuandit import FEATURES
from hydit.families.hunyuandit.scales import Scales
from hydit.models.locate import DEMO_ROOT, locate_dit
from hydit.pipeline.generation import guided_denoiser
from hydit.sampling.step_kinds import StepKind
from hydit.stages.quantization import BY_NAME
from hydit.weights.checkpoint import dit_digest, read_checkpoint

PROMPTS = "a red circle on a blue background\n黑色背景上的黄色星形\n"
DEMO = ("--demo", "--device", "cpu")


def prediction(pipeline):
    guide = guided_denoiser(pipeline.model, pipeline.resolve(Request("a yellow square on a blue background", images=2)))
    latents = torch.randn(guide.shape, generator=torch.Generator().manual_seed(0))
    return torch.cat([guide(latents, timestep, StepKind(False, False)) for timestep in (950.0, 700.0)])


def calibrated(precision, output, *flags):
    Path("prompts.txt").write_text(PROMPTS)
    assert (
        hydit("calibrate", *DEMO, "--precision", precision, "--prompts", "prompts.txt", "--output", output, *flags) == 0
    )
    return output


@pytest.mark.parametrize("precision", BY_NAME)
@pytest.mark.slow
def test_outlier_channels_cost_little(precision):
    exact = prediction(Pipeline(demo=True, device="cpu"))
    errors = []
    for dit in (None, plant_outliers(Path("outliers.safetensors"))):
        assert relative_error(prediction(Pipeline(demo=True, dit_weight=dit, device="cpu")), exact) < 1e-4
        scales = calibrated(precision, "scales", *(["--dit-weight", dit] if dit else []))
        pipeline = Pipeline(demo=True, dit_weight=dit, device="cpu", precision=precision, scales=scales)
        converted = sum(
            tensor.dtype == BY_NAME[precision].dtype for tensor in pipeline.model.denoiser.dit.weights.values()
        )
        assert converted >= 48  # Of 60. Leaving layers out would be no way to pass.
        errors.append(relative_error(prediction(pipeline), exact))
    print(precision, errors)
    assert 1e-3 < errors[0] < 0.1
    assert errors[1] < 2 * errors[0]


def test_scales_are_made_once_and_sensitive_parts_are_left(tiny_copy, caplog):
    from hydit.catalog.configs import Card
    from hydit.weights.checkpoint import read_checkpoint

    Card(defaults={"sizes": [[256, 256]], "prompts": ["a cat"]}).write(tiny_copy)
    weights = dict(read_checkpoint(locate_dit(tiny_copy)).weights)
    # The signal rides on a large offset that the layer takes off again. 8 bits cannot hold both.
    weights["blocks.5.norm1.bias"] = weights["blocks.5.norm1.bias"] + 50
    weights["blocks.5.attn1.Wqkv.bias"] = -50 * weights["blocks.5.attn1.Wqkv.weight"].sum(dim=1)
    save_file(weights, "offset.safetensors")
    with caplog.at_level("INFO", "hydit"):
        first, second = (
            Pipeline(tiny_copy, dit_weight="offset.safetensors", device="cpu", precision="fp8") for _ in "12"
        )
    assert caplog.text.count("Calibrating") == 1
    block = second.model.denoiser.dit.blocks[5]
    assert (block["attn1.Wqkv.weight"].dtype, block["mlp.fc1.weight"].dtype) == (torch.float32, torch.float8_e4m3fn)
    assert torch.equal(prediction(first), prediction(second))


def test_scales_of_other_weights_precision_or_format_are_refused(tiny_root):
    own, other = (read_checkpoint(locate_dit(root)) for root in (tiny_root, DEMO_ROOT))
    peaks = {"blocks.0.mlp.fc1": torch.ones(1)}
    scales = Scales(dit_digest(own), "fp8", ["猫"], {"blocks.0.mlp": 0.1}, ["blocks.0.mlp"], peaks)
    path = Path("scales")
    scales.write(path)
    assert Scales.read(path, own, "fp8") == scales
    for weights, precision, message in ((other, "fp8", "other weights"), (own, "int8", "made for fp8")):
        with pytest.raises(InputError, match=message):
            Scales.read(path, weights, precision)
    save_file(scales.amax, path, {"hydit": json.dumps({"format": 3})})
    with pytest.raises(InputError, match="has format 3"):
        Scales.read(path, own, "fp8")


def test_the_digest_follows_the_weights_and_not_the_layout(tiny_root, upstream_root):
    tiny, same, other = (
        dit_digest(read_checkpoint(locate_dit(root))) for root in (tiny_root, upstream_root, DEMO_ROOT)
    )
    assert tiny == same != other


def test_a_gpu_without_the_format_is_refused_by_name():
    require_precision("int8", "RTX 3090", (8, 6), FEATURES)
    with pytest.raises(
        InputError, match=r"RTX 3090 has compute capability 8.6, and fp8 needs 8.9; use --precision int8"
    ):
        require_precision("fp8", "RTX 3090", (8, 6), FEATURES)
    with pytest.raises(InputError, match=r"Tesla T4.*use --precision fp16"):
        require_precision("int8", "Tesla T4", (7, 5), FEATURES)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (PROMPTS.encode(), PROMPTS.splitlines()),
        (("\n " + PROMPTS + "\n").replace("\n", "\r\n").encode("utf-8-sig"), PROMPTS.splitlines()),
        (PROMPTS.encode("utf-16"), "not UTF-8"),
        (PROMPTS.encode("gbk"), "not UTF-8"),
        (b"\n", "no prompts"),
        (b"x\n" * 501, "the limit is 500"),
    ],
    ids=["clean", "notepad", "utf-16", "gbk", "empty", "long"],
)
def test_prompt_files(data, expected):
    from hydit.cli import make_parser
    from hydit.cli.request_flags import read_prompts

    Path("prompts.txt").write_bytes(data)
    options = make_parser().parse_args(["calibrate", "--prompts", "prompts.txt"])
    if isinstance(expected, list):
        assert read_prompts(options) == expected
    else:
        with pytest.raises(InputError, match=expected):
            read_prompts(options)
