"""Agreement with diffusers in float32, and taking its transformer's place."""

from dataclasses import replace

import diffusers
import pytest
import torch
from diffusers import DDIMScheduler, EulerDiscreteScheduler, HunyuanDiT2DModel, HunyuanDiTPipeline
from diffusers.models.embeddings import get_2d_rotary_pos_embed
from support import CPU, TINY, pixels

import hydit
from hydit.backends.checks import relative_error
from hydit.families.hunyuandit.random_model import save_random_model
from hydit.integrations.diffusers.transformer import as_keywords
from hydit.models.locate import DEMO_ROOT

SQUARE = {"height": 256, "width": 256, "num_inference_steps": 4, "use_resolution_binning": False}


@pytest.fixture(scope="module", params=["v1.2", "v1.1"])
def root(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, replace(TINY, arch=replace(TINY.arch, style=request.param == "v1.1")), CPU)
    return folder


def stock(root):
    return HunyuanDiTPipeline.from_pretrained(root, dtype=torch.float32)


def draw(pipe, prompt="一只小猫 cat", **options):
    options = {"negative_prompt": "a dog", "guidance_scale": 6, "output_type": "latent", **SQUARE, **options}
    return pipe(prompt, generator=torch.Generator().manual_seed(3), **options).images


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "euler"])
def test_whole_pipelines_agree(root, sampler):
    pipe = stock(root)
    if sampler != "ddpm":
        scheduler = {"ddim": DDIMScheduler, "euler": EulerDiscreteScheduler}[sampler]
        spacing = "linspace" if sampler == "euler" else "leading"
        pipe.scheduler = scheduler.from_config(pipe.scheduler.config, timestep_spacing=spacing)
    ours = hydit.Pipeline(root, device="cpu")(
        "一只小猫 cat", negative="a dog", size=(256, 256), steps=4, seed=3, sampler=sampler
    )
    assert relative_error(ours.latents, draw(pipe)) < 1e-5
    assert abs(pixels(ours.pictures[0].image) - pixels(draw(pipe, output_type="pil")[0])).max() <= 1


@pytest.mark.parametrize(
    ("sampler", "scheduler", "options"),
    [
        ("euler_a", "EulerAncestralDiscreteScheduler", {}),
        ("unipc", "UniPCMultistepScheduler", {}),
        ("euler_karras", "EulerDiscreteScheduler", {"use_karras_sigmas": True}),
        ("unipc_karras", "UniPCMultistepScheduler", {"use_karras_sigmas": True}),
        ("dpmms_karras", "DPMSolverMultistepScheduler", {"use_karras_sigmas": True, "final_sigmas_type": "sigma_min"}),
    ],
)
def test_the_other_samplers_are_diffusers_own(sampler, scheduler, options, tiny_root, pipeline):
    pipe = stock(tiny_root)
    betas = {
        name: value for name, value in vars(pipeline.config.schedule).items() if name.startswith(("beta", "prediction"))
    }
    pipe.scheduler = getattr(diffusers, scheduler)(**betas, **options)
    ours = pipeline("一只小猫 cat", negative="a dog", size=(256, 256), steps=4, seed=3, sampler=sampler)
    assert relative_error(ours.latents, draw(pipe)) < 1e-4


@pytest.mark.parametrize("fused", [False, True])
def test_accelerate_keeps_the_results(root, fused):
    pipe = stock(root)
    expected = [draw(pipe, prompt, width=320) for prompt in ("a cat", "a fox")]
    if fused:
        pipe.transformer.fuse_qkv_projections()
    assert hydit.accelerate(pipe, mode="torch") is pipe
    assert not isinstance(pipe.transformer, HunyuanDiT2DModel)
    for prompt, latents in zip(("a cat", "a fox"), expected, strict=True):
        assert relative_error(draw(pipe, prompt, width=320), latents) < 1e-5
    assert draw(pipe.to(torch.bfloat16), num_inference_steps=1).dtype == torch.bfloat16


@pytest.mark.parametrize("extras", [False, True])
def test_load_transformer_takes_the_same_call(root, extras):
    theirs = HunyuanDiT2DModel.from_pretrained(root / "transformer")
    ours = hydit.load_transformer(root / "transformer/diffusion_pytorch_model.safetensors", mode="torch", device="cpu")
    torch.manual_seed(0)
    bert = torch.randn(2, 77, 32)
    t5 = torch.randn(2, 256, 32)
    arguments = (torch.randn(2, 4, 6, 10), torch.tensor([900.0, 20.0]), bert, bert[..., 0] > 0, t5, t5[..., 0] > 0)
    options = {"image_meta_size": torch.rand(2, 6) * 1024, "style": torch.zeros(2, dtype=torch.long)}
    if extras:
        options["image_rotary_emb"] = get_2d_rotary_pos_embed(24, ((0, 0), (32, 32)), (3, 5), output_type="pt")
        options["controlnet_block_samples"] = list(torch.randn(2, 2, 15, 48))
    actual = ours(*arguments, **options).sample
    assert relative_error(actual, theirs(*arguments, **options).sample.detach()) < 1e-5
    assert (ours.dtype, ours.config.in_channels) == (torch.float32, 4)


def test_a_loaded_transformer_goes_into_from_pretrained(tiny_root, upstream_root):
    ours = hydit.load_transformer(upstream_root / "t2i/model/pytorch_model_ema.pt", device="cpu")
    pipe = HunyuanDiTPipeline.from_pretrained(tiny_root, transformer=ours, dtype=torch.float32)
    assert relative_error(draw(pipe), draw(stock(tiny_root))) < 1e-5


def test_accelerate_chooses_its_backend_and_its_errors_name_keywords():
    pipe = HunyuanDiTPipeline.from_pretrained(DEMO_ROOT)
    with pytest.raises(hydit.InputError, match=r'^mode="fa" needs|the precision is') as refusal:
        hydit.accelerate(pipe, "fa", **({"precision": "fp4"} if torch.cuda.is_available() else {}))
    assert "--" not in str(refusal.value)
    assert hydit.accelerate(pipe).transformer.hosted.settings.mode == "auto"
    quoted = "use --precision bf16, or run `hydit calibrate --precision fp8`"
    assert as_keywords(quoted) == 'use precision="bf16", or run `hydit calibrate --precision fp8`'
