"""What users of diffusers do with a pipeline, done with an accelerated one."""

import copy
import inspect
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from adapter_files import factors, keyed, photo, random_tensors, save_lora
from diffusers import (
    DDIMScheduler,
    HunyuanDiT2DControlNetModel,
    HunyuanDiT2DModel,
    HunyuanDiTControlNetPipeline,
    HunyuanDiTPAGPipeline,
    HunyuanDiTPipeline,
)
from diffusers.models.attention_processor import AttnProcessor2_0
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from support import PROMPT, TINY, pixels

import hydit
from hydit.backends.base import Backend
from hydit.backends.checks import relative_error
from hydit.families.hunyuandit import DEFAULTS
from hydit.families.hunyuandit.keys import DIFFUSERS_NAMING
from hydit.families.hunyuandit.stages import BLOCK
from hydit.models.locate import DEMO_ROOT
from hydit.pictures.metrics import psnr
from hydit.stages.stage import run_eagerly

SQUARE = {"height": 256, "width": 256, "num_inference_steps": 2, "use_resolution_binning": False}
OURS = {"negative": "a dog", "size": (256, 256), "steps": 2, "seed": 3, "guidance": 6}


def load(root, kind=HunyuanDiTPipeline, **options):
    pipe = kind.from_pretrained(root, dtype=torch.float32, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, prompt="a cat", **options):
    options = {"negative_prompt": "a dog", "guidance_scale": 6, "output_type": "latent", **SQUARE, **options}
    torch.manual_seed(0)  # The ControlNet's pipeline draws its hint with the global generator.
    return pipe(prompt, generator=torch.Generator().manual_seed(3), **options).images


def with_controlnet(root, count=1):
    config = HunyuanDiT2DModel.load_config(root / "transformer")
    controlnet = HunyuanDiT2DControlNetModel.from_config(config, transformer_num_layers=TINY.arch.depth)
    controlnet.load_state_dict(DIFFUSERS_NAMING.state(random_tensors(TINY.arch.controlnet_shapes(), seed=1)))
    return load(root, HunyuanDiTControlNetPipeline, controlnet=controlnet if count == 1 else [controlnet] * count)


@pytest.fixture
def blocks_run(monkeypatch):
    """The batch of each block that the backend runs."""
    batches = []

    def run(stage, weights, *inputs):
        if stage is BLOCK:
            batches.append(len(inputs[0]))
        return run_eagerly(stage, weights, *inputs)

    monkeypatch.setattr(Backend, "runner", lambda *_: run)
    return batches


@pytest.mark.parametrize("options", [{}, {"guidance_scale": 1}, {"num_images_per_prompt": 2}])
def test_perturbed_attention_guidance(tiny_root, options):
    pipe = load(tiny_root, HunyuanDiTPAGPipeline, pag_applied_layers=["blocks.1", "blocks.4"])
    expected = [draw(pipe, pag_scale=scale, **options) for scale in (3, 0)]
    assert relative_error(*expected) > 1e-2
    hydit.accelerate(pipe, mode="torch")
    for scale, latents in zip((3, 0), expected, strict=True):
        assert relative_error(draw(pipe, pag_scale=scale, **options), latents) < 1e-4


def test_a_controlnet_runs_on_the_backend_and_comes_back(tiny_root, blocks_run):
    pipe = with_controlnet(tiny_root)
    options = {"control_image": photo(), "controlnet_conditioning_scale": 0.7}
    expected = draw(pipe, **options)
    hydit.accelerate(pipe, mode="torch")
    assert relative_error(draw(pipe, **options), expected) < 1e-5
    assert len(blocks_run) == 2 * (TINY.arch.depth + TINY.arch.skips)

    ours = pipe.controlnet
    hydit.unaccelerate(pipe)
    assert (type(pipe), type(pipe.controlnet)) == (HunyuanDiTControlNetPipeline, HunyuanDiT2DControlNetModel)
    assert torch.equal(draw(pipe, **options), expected)
    pipe.controlnet = ours  # Its samples serve a stock transformer too.
    assert relative_error(draw(pipe, **options), expected) < 1e-5


def test_several_controlnets_stay_stock_and_say_so(tiny_root, caplog):
    pipe = with_controlnet(tiny_root, count=2)
    options = {"control_image": [photo(), photo(seed=1)], "controlnet_conditioning_scale": [0.5, 0.3]}
    expected = draw(pipe, **options)
    assert relative_error(draw(hydit.accelerate(pipe, mode="torch"), **options), expected) < 1e-5
    assert "stays diffusers' own" in caplog.text


@pytest.mark.parametrize("preset", ["fast", "turbo"])
def test_a_preset_gives_the_pipelines_picture(tiny_root, preset, blocks_run):
    options = OURS | {"steps": 12, "guidance": 2}
    expected = hydit.Pipeline(tiny_root, device="cpu", preset=preset)("a cat", **options).latents
    planned = blocks_run.copy()
    assert 1 in planned
    pipe = hydit.accelerate(load(tiny_root), mode="torch", preset=preset)
    for _ in range(2):
        blocks_run.clear()
        assert relative_error(draw(pipe, num_inference_steps=12, guidance_scale=2), expected) < 1e-4
        assert blocks_run == planned[-len(blocks_run) :]
        assert sum(blocks_run) < 12 * 2 * TINY.arch.depth


def test_fast_guides_every_step_when_the_guidance_is_strong(tiny_root):
    pipe = load(tiny_root)
    expected = draw(pipe, guidance_scale=6)
    assert relative_error(draw(hydit.accelerate(pipe, mode="torch", preset="fast"), guidance_scale=6), expected) < 1e-5


def test_two_unguided_pictures_are_not_taken_for_two_branches(tiny_root):
    pipe = load(tiny_root)
    options = {"guidance_scale": 1, "num_images_per_prompt": 2}
    expected = draw(pipe, **options)
    assert relative_error(draw(hydit.accelerate(pipe, mode="torch", preset="fast"), **options), expected) < 1e-5


@pytest.mark.parametrize("has_encoders", [True, False])
@pytest.mark.slow
def test_eight_bits_calibrate_by_themselves(has_encoders, monkeypatch):
    small = replace(DEFAULTS, sizes=((256, 256),), prompts=DEFAULTS.prompts[:2])
    monkeypatch.setattr("hydit.families.hunyuandit.hosted.DEFAULTS", small)
    pipe = load(DEMO_ROOT)
    pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config)
    options = {"num_inference_steps": 6, "guidance_scale": 2, "output_type": "pil", "negative_prompt": ""}
    (expected,) = draw(pipe, PROMPT, **options)
    if has_encoders:
        hydit.accelerate(pipe, mode="torch", precision="int8")
    else:
        pipe.transformer = hydit.load_transformer(DEMO_ROOT, mode="torch", device="cpu", precision="int8")
    assert 25 < psnr(draw(pipe, PROMPT, **options)[0], expected) < 70
    assert torch.int8 in {tensor.dtype for tensor in pipe.transformer.hosted.loaded.dit.weights.values()}
    (scales,) = Path("ckpts/engines/scales").iterdir()
    assert ("one-prompt" in scales.name) != has_encoders


def test_loras_change_in_place(tiny_root, pipeline):
    one = save_lora(Path("one"), TINY.arch, seed=1)
    shapes = {
        name: tuple(tensor.shape)
        for name, tensor in pipeline.model.conditioner.encoders.bert.model.state_dict().items()
    }
    two = keyed(factors(shapes, ("query", "value")), "text_encoder.{}.lora_B.weight", "text_encoder.{}.lora_A.weight")
    torch.save(two, "two.pt")
    pipe = hydit.accelerate(load(tiny_root), mode="torch")
    plain = draw(pipe)
    address = pipe.transformer.hosted.loaded.dit.weights["blocks.0.attn1.Wqkv.weight"].data_ptr()

    def agrees(*loras):
        expected = pipeline("a cat", loras=loras, **OURS).latents
        return relative_error(draw(pipe), expected) < 1e-5 < relative_error(plain, expected)

    pipe.load_lora_weights(one, adapter_name="one")
    assert agrees(one)
    pipe.load_lora_weights(two)
    assert pipe.get_active_adapters() == ["default_0"]
    assert agrees("two.pt")
    pipe.set_adapters(["one", "default_0"], [0.5, 2])
    assert agrees("one:0.5", "two.pt:2")
    assert pipe.transformer.hosted.loaded.dit.weights["blocks.0.attn1.Wqkv.weight"].data_ptr() == address
    hydit.accelerate(pipe, mode="torch")
    assert agrees("one:0.5", "two.pt:2")
    pipe.disable_lora()
    assert torch.equal(draw(pipe), plain)
    pipe.enable_lora()
    with pytest.raises(hydit.InputError, match="choose one of one, default_0"):
        pipe.set_adapters("three")
    pipe.unload_lora_weights()
    assert torch.equal(draw(pipe), plain)


@pytest.mark.parametrize("attach", [inject_adapter_in_model, lambda config, model: get_peft_model(model, config)])
def test_peft_layers_are_merged(tiny_root, attach):
    pipe = load(tiny_root)
    plain = draw(pipe)
    config = LoraConfig(r=4, target_modules=["to_q", "to_v", "net.2"], init_lora_weights=False, use_dora=True)
    pipe.transformer = attach(config, pipe.transformer)
    expected = draw(pipe)
    assert relative_error(draw(hydit.accelerate(pipe, mode="torch")), expected) < 1e-5 < relative_error(plain, expected)


def test_the_decoder_is_the_backends(tiny_root, monkeypatch):
    pipe = load(tiny_root)
    (expected,) = draw(pipe, output_type="pil")
    sizes = []
    monkeypatch.setattr(Backend, "name", "other")
    monkeypatch.setattr(Backend, "decoder", lambda self, vae, size: sizes.append(size) or vae)
    hydit.accelerate(pipe, mode="torch")
    assert abs(pixels(draw(pipe, output_type="pil")[0]) - pixels(expected)).max() <= 1
    pipe.vae.enable_tiling()
    draw(pipe, output_type="pil")
    assert sizes == [(256, 256)]


def test_the_tips_of_diffusers_page_work(tiny_root):
    pipe = load(tiny_root)
    (expected,) = draw(pipe, output_type="pil")
    hydit.accelerate(pipe, mode="torch")
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
    pipe.transformer.to(memory_format=torch.channels_last)
    pipe.vae.to(memory_format=torch.channels_last)
    pipe.transformer = torch.compile(pipe.transformer, mode="max-autotune", fullgraph=True)
    pipe.vae.decode = torch.compile(pipe.vae.decode, backend="eager", fullgraph=True)
    assert abs(pixels(draw(pipe, output_type="pil")[0]) - pixels(expected)).max() <= 1
    other = HunyuanDiTPAGPipeline.from_pipe(pipe, transformer=pipe.transformer, pag_applied_layers="blocks.1")
    assert relative_error(draw(other, pag_scale=0), draw(pipe)) < 1e-5


def test_a_processor_that_hydit_lacks_is_named(tiny_root):
    pipe = hydit.accelerate(load(tiny_root), mode="torch")
    pipe.transformer.set_attn_processor(AttnProcessor2_0())
    with pytest.raises(hydit.InputError, match="is a AttnProcessor2_0"):
        draw(pipe)
    hydit.unaccelerate(pipe).transformer.set_attn_processor(AttnProcessor2_0())
    with pytest.raises(hydit.InputError, match="is a AttnProcessor2_0"):
        hydit.accelerate(pipe, mode="torch")


def test_every_method_of_the_stock_transformer_works_or_names_itself(tiny_root):
    pipe = load(tiny_root)
    stock = pipe.transformer
    expected = draw(pipe)
    ours = hydit.accelerate(pipe, mode="torch").transformer
    arguments = {
        "extract_init_dict": [dict(stock.config)],
        "get_config_dict": [tiny_root / "transformer"],
        "load_config": [tiny_root / "transformer"],
        "save_config": ["folder"],
        "set_attn_processor": [copy.copy(stock.attn_processors)],
        "to_json_file": ["config.json"],
    }
    for name in set(dir(HunyuanDiT2DModel)) - set(dir(torch.nn.Module)):
        method = None if name.startswith("_") else getattr(ours, name)
        if inspect.isroutine(method) and name not in ("register_to_config", "register_for_auto_class"):
            required = [p for p in inspect.signature(getattr(stock, name)).parameters.values() if p.default is p.empty]
            try:
                method(*arguments.get(name, [True for p in required if p.kind is p.POSITIONAL_OR_KEYWORD]))
            except hydit.InputError as error:
                assert name in str(error)
    assert ours.num_parameters() == stock.num_parameters()
    assert relative_error(draw(pipe), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fa", pytest.param("trt", marks=pytest.mark.tensorrt)])
def test_on_the_gpu(mode, engine_dir):
    pipe = load(DEMO_ROOT, HunyuanDiTPAGPipeline, pag_applied_layers=["blocks.4"]).to("cuda", torch.float16)
    options = {"num_inference_steps": 10, "guidance_scale": 2, "output_type": "pil"}
    expected = [draw(pipe, PROMPT, pag_scale=scale, **options)[0] for scale in (0, 1)]
    hydit.accelerate(pipe, mode=mode, engine_dir=engine_dir)
    for scale, image in zip((0, 1), expected, strict=True):
        assert psnr(draw(pipe, PROMPT, pag_scale=scale, **options)[0], image) > 35
    pipe.enable_model_cpu_offload()
    assert psnr(draw(pipe, PROMPT, pag_scale=0, **options)[0], expected[0]) > 35

    prompts = [f"a {colour} circle on a white background" for colour in ("red", "green", "blue", "yellow", "purple")]
    options["num_inference_steps"] = 25
    exact = [draw(pipe, prompt, pag_scale=0, **options)[0] for prompt in prompts]
    hydit.accelerate(pipe, mode=mode, engine_dir=engine_dir, preset="turbo")
    decibels = sorted(
        psnr(draw(pipe, prompt, pag_scale=0, **options)[0], image) for prompt, image in zip(prompts, exact, strict=True)
    )
    print(f"{mode}: turbo is", *(f"{value:.1f}" for value in decibels), "dB from exact")
    assert 20 < decibels[2] < 60
