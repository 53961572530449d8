"""A seed gives stock diffusers' picture, in float32, on small folders that diffusers saved."""

import json

import pytest
import torch
from adapter_files import photo
from PIL import Image
from support import QUICK, pixels
from z_models import levels, prompt_of, stock_picture, stock_pipeline

from hydit import InputError, Pipeline, Request, read_recipe
from hydit.backends.checks import relative_error
from hydit.families import single_stream
from hydit.families.common import dit
from hydit.request.settings import Preset, Skipping


@pytest.fixture(scope="module")
def stock(z_root):
    return stock_pipeline(z_root)


def picture(pipeline, prompt, **options):
    return pixels(pipeline(prompt, **(QUICK | options)).pictures[0].image)


def set_scheduler(root, **settings):
    path = root / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("tokens", [31, 32, 33, 128, 129, 512])
def test_prompts_on_both_sides_of_each_padding(tokens, z_pipeline, stock):
    prompt = prompt_of(tokens)
    assert len(z_pipeline.model.conditioner.tokens(prompt)) == tokens
    assert levels(picture(z_pipeline, prompt), stock_picture(stock, prompt)) <= 2


def test_a_prompt_past_the_limit_is_cut_as_diffusers_cuts_it_with_a_warning(z_pipeline, stock, caplog):
    prompt = prompt_of(600)
    assert levels(picture(z_pipeline, prompt), stock_picture(stock, prompt)) <= 2
    assert "Qwen3 reads only 512 of the 600 tokens" in caplog.text


def test_the_comparison_sees_a_wrong_prompt_no_rope_and_padding_that_is_attended_to(z_pipeline, stock, monkeypatch):
    expected = stock_picture(stock, "a red fox")
    assert levels(picture(z_pipeline, "a red box"), expected) > 4
    tables = dit.Rope.tables
    for fault in (
        (dit.Rope, "tables", lambda self, positions: tables(self, 0 * positions)),
        (single_stream, "MASKED", 0.0),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            assert levels(picture(z_pipeline, "a red fox"), expected) > 4


def test_guidance_with_prompts_of_different_lengths_and_a_picture_that_needs_padding(z_pipeline, stock):
    options = {"size": (272, 304), "guidance": 3.5, "steps": 3}
    ours = z_pipeline(prompt_of(140), negative="blur", images=2, **options).pictures
    for seed, one in enumerate(ours, 42):
        expected = stock_picture(stock, prompt_of(140), seed, negative_prompt="blur", **options)
        assert levels(pixels(one.image), expected) <= 2


@pytest.mark.parametrize(("steps", "strength"), [(4, 0.6), (8, 0.3), (2, 1.0)])
def test_image_to_image(steps, strength, z_pipeline, z_root):
    options = {"image": photo(256, 256), "strength": strength, "steps": steps}
    expected = stock_picture(stock_pipeline(z_root, "ZImageImg2ImgPipeline"), "a fox", **options)
    assert levels(picture(z_pipeline, "a fox", **options), expected) <= 2


@pytest.mark.parametrize("strength", [1.0, 0.7])
def test_inpainting(strength, z_pipeline, z_root):
    """diffusers gives the whole picture from the VAE, where hydit keeps the user's pixels outside the mask."""
    mask = Image.new("L", (256, 256))
    mask.paste(255, (64, 32, 192, 160))
    options = {"image": photo(256, 256), "strength": strength, "steps": 3}
    expected = stock_picture(stock_pipeline(z_root, "ZImageInpaintPipeline"), "a fox", mask_image=mask, **options)
    ours = picture(z_pipeline, "a fox", mask=mask, soft_edge=0, **options)
    inside = pixels(mask) > 0
    assert levels(ours[inside], expected[inside]) <= 2
    assert (ours[~inside] == pixels(options["image"])[~inside]).all()


def test_the_scheduler_is_followed_or_refused_by_name(z_copy):
    set_scheduler(z_copy, use_dynamic_shifting=True, max_shift=2.0, shift_terminal=0.1)
    options = {"size": (320, 256), "steps": 3}
    expected = stock_picture(stock_pipeline(z_copy), "a fox", **options)
    assert levels(picture(Pipeline(z_copy, device="cpu"), "a fox", **options), expected) <= 2

    shifted = picture(Pipeline(z_copy, device="cpu", schedule={"shift": 1.5}), "a fox", **options)
    set_scheduler(z_copy, use_dynamic_shifting=False, shift=1.5)
    assert levels(shifted, stock_picture(stock_pipeline(z_copy), "a fox", **options)) <= 2

    set_scheduler(z_copy, stochastic_sampling=True)
    with pytest.raises(InputError, match="sets stochastic_sampling"):
        Pipeline(z_copy, device="cpu")


def test_skipped_steps_are_forecast_and_no_built_in_preset_skips_turbos(z_pipeline, z_root):
    exact, fewer, skipping = (
        z_pipeline("a fox", size=(256, 256), **options).latents
        for options in ({"steps": 12}, {"steps": 1}, {"steps": 12, "evaluations": 9})
    )
    assert 0 < relative_error(skipping, exact) < relative_error(fewer, exact) / 2
    for name, preset in z_pipeline.config.files.family.features.presets.items():
        job = Request("", steps=50, guidance=2).resolve(z_pipeline.config.defaults, preset)
        assert (job.evaluations, job.cache_interval, job.guidance_interval) == (None, 1, (0, 1000))
        assert preset.eight_bit == (name == "turbo")


def test_a_preset_that_was_tuned_on_turbo_skips_its_steps(z_pipeline):
    tuned = Preset(skipping=Skipping(share=0.5, least=10), dit_digest="any")
    assert Request("", steps=24).resolve(z_pipeline.config.defaults, tuned).evaluations == 12


def test_a_pictures_record_draws_it_again(z_pipeline):
    result = z_pipeline("a fox", guidance=2, **QUICK)
    recipe = read_recipe(result.pictures[0].save("."))
    assert (recipe.family, recipe.setup.schedule["shift"]) == ("Z-Image", 3)
    assert not z_pipeline.differences(recipe)
    assert torch.equal(z_pipeline.generate(recipe.request).latents, result.latents)


def test_low_vram_changes_no_latents(z_pipeline, z_root):
    small = Pipeline(z_root, device="cpu", low_vram=True)
    assert torch.equal(small("a fox", **QUICK).latents, z_pipeline("a fox", **QUICK).latents)
