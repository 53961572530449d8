"""FLUX 3 Klein against stock diffusers, in float32, on small folders that diffusers saved."""

from dataclasses import replace

import pytest
import torch
from adapter_files import photo
from comfyui_files import make_comfyui, save, states_of
from diffusers.loaders.single_file_utils import convert_flux3_transformer_checkpoint_to_diffusers
from diffusers.modular_pipelines.flux3.image_processor import Flux3ImageProcessor
from PIL import Image
from stream_models import FLUX_3, SIZES, checkpoint_of, stock_picture, stock_pipeline
from support import CPU, pixels
from support import hydit as command
from z_models import diffusers_shapes, levels, lora_pairs

import hydit
from hydit import InputError, Pipeline, Request
from hydit.backends.tensorrt.choices import StepProfile
from hydit.backends.tensorrt.signature import engine_calls
from hydit.families.flux3 import FAMILY
from hydit.families.flux3.random_model import save_random_model
from hydit.families.joint_attention import reference_pictures
from hydit.request.settings import Pieces
from hydit.request.sizes import token_count


@pytest.fixture(scope="module")
def model(small_model):
    return small_model(FLUX_3)


@pytest.fixture(scope="module")
def stock(model):
    return stock_pipeline(FLUX_3, model.root)


def picture(pipeline, prompt, **options):
    return pixels(pipeline(prompt, **({"steps": 2} | options)).pictures[0].image)


@pytest.mark.parametrize("prompt", ["a fox", "a red fox in the snow, " * 7], ids=["short", "long"])
def test_a_seed_gives_the_stock_picture(prompt, model, stock):
    expected = stock_picture(stock, prompt, steps=3)
    assert levels(picture(model.pipeline, prompt, steps=3), expected) <= 2
    assert levels(picture(model.pipeline, prompt), expected) > 4


def test_the_base_model_with_guidance_and_two_photos(tmp_path):
    sizes = SIZES[FLUX_3]
    save_random_model(tmp_path, replace(sizes, arch=replace(sizes.arch, flow_map=False)), CPU)
    pipeline = Pipeline(tmp_path, device="cpu", pieces=Pieces(chunk=300))
    assert (pipeline.config.defaults.steps, pipeline.config.defaults.guidance) == (50, 3.5)
    photos = [photo(270, 260), photo(100, 70)]
    prompt = "put the second into the first, " * 3
    expected = stock_picture(stock_pipeline(FLUX_3, tmp_path), prompt, size=None, image=photos, negative_prompt="blur")
    assert levels(picture(pipeline, prompt, edit=photos, negative="blur"), expected) <= 2


def test_one_photo_is_padded_and_its_edit_cropped_back_by_accelerate_and_from_too(model, stock):
    given = photo(261, 250)
    given.save("photo.png")
    expected = stock_picture(stock, "make it red", size=None, image=given)
    assert expected.shape[:2] == (261, 250)
    assert (
        command(
            "sample",
            "--model-root",
            model.root,
            "--device",
            "cpu",
            "--infer-steps",
            2,
            "--prompt",
            "make it red",
            "--edit",
            "photo.png",
        )
        == 0
    )
    assert levels(pixels(Image.open("results/0.png")), expected) <= 2
    assert command("sample", "--from", "results/0.png", "--edit", "photo.png", "--device", "cpu") == 0
    assert Image.open("results/1.png").tobytes() == Image.open("results/0.png").tobytes()
    pipe = hydit.accelerate(stock_pipeline(FLUX_3, model.root), "torch")
    assert levels(stock_picture(pipe, "make it red", size=None, image=given), expected) <= 2
    assert type(hydit.unaccelerate(pipe).transformer) is type(stock.transformer)


def test_a_large_photo_is_shrunk_as_in_diffusers():
    given = photo(2100, 3000)
    expected, options = Flux3ImageProcessor().preprocess(given)
    job = Request("", edit=[given]).resolve(FAMILY.defaults)
    left, top, right, bottom = options["reference_crop"]
    assert (job.size, job.final_size) == (expected.shape[2:], (bottom - top, right - left))
    (ours,) = reference_pictures(job, FAMILY.defaults)
    assert levels(pixels(ours), (expected[0].permute(1, 2, 0) * 127.5 + 127.5).round().numpy()) == 0


def test_photos_of_about_one_area_share_their_engines():
    dit = FAMILY.released_checkpoint().meta_dit(torch.bfloat16)
    sets = set()
    for size in ((1024, 1024), (880, 1170), (1360, 760), (1000, 1000)):
        job = Request("", edit=[Image.new("RGB", size)]).resolve(FAMILY.defaults)
        shape = dit.step_shapes(1, token_count(job.size), FAMILY.reference_tokens(job, FAMILY.defaults))[0]
        sets.add(frozenset(StepProfile.fixed(shape).engines(engine_calls(dit, "fused"))))
    assert len(sets) <= 2


def test_the_distilled_model_takes_euler_alone(model):
    with pytest.raises(InputError, match="distilled FLUX 3 Klein does not take the sampler unipc; use one of euler"):
        model.pipeline("a fox", sampler="unipc")


def test_a_lora_gives_the_stock_picture(model):
    state = {}
    for layer, (down, up) in lora_pairs(diffusers_shapes(checkpoint_of(FLUX_3)), ("to_k", "ff.linear_in")).items():
        state |= {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    pipe = stock_pipeline(FLUX_3, model.root)
    pipe.load_lora_weights(dict(state))
    expected = stock_picture(pipe, "a fox")
    assert levels(picture(model.pipeline, "a fox", loras=[str(save(state, "style.safetensors"))]), expected) <= 2
    assert levels(picture(model.pipeline, "a fox"), expected) > 4


def test_its_makers_file_runs_by_one_name_and_needs_no_release(model, stock):
    dit, _, _ = states_of(model.root)
    converted = convert_flux3_transformer_checkpoint_to_diffusers(dict(dit))
    assert all(torch.equal(converted[name].float(), one) for name, one in stock.transformer.state_dict().items())
    models = make_comfyui("ComfyUI", model.root)
    save(dit | {"repa_projectors.0.weight": torch.zeros(2)}, models / "diffusion_models/mine.safetensors")
    pipeline = Pipeline("mine", models_dirs=models, device="cpu")
    assert pipeline.config.defaults.steps == 16
    assert levels(picture(pipeline, "a fox", size=(256, 256)), picture(model.pipeline, "a fox")) <= 1


@pytest.mark.slow
def test_the_benchmark_times_the_modular_pipeline(model, capsys):
    rows = ("--rows", "diffusers", "--cases", "256x256@2", "--repeats", 1)
    assert command("bench", "--model-root", model.root, "--device", "cpu", *rows) == 0
    assert "| diffusers, eager |" in capsys.readouterr().out
