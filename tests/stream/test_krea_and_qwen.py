"""Krea 2 and Qwen-Image 2.1 against stock diffusers, in float32, on small folders that diffusers saved."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from adapter_files import photo
from PIL import Image
from safetensors.torch import save_file
from stream_models import KREA, QWEN, checkpoint_of, stock_picture, stock_pipeline
from support import QUICK, QUICK_FLAGS, pixels
from support import hydit as command
from z_models import diffusers_shapes, levels, lora_pairs

import hydit
from hydit import InputError, Pipeline, read_recipe
from hydit.backends.checks import relative_error
from hydit.models.locate import locate

LONG = "a red fox in the snow, " * 7 + "at dawn"


@pytest.fixture(scope="module", params=[KREA, QWEN])
def model(request, small_model):
    return small_model(request.param)


@pytest.fixture(scope="module")
def stock(model):
    return stock_pipeline(model.name, model.root)


def picture(pipeline, prompt, **options):
    return pixels(pipeline(prompt, **(QUICK | options)).pictures[0].image)


@pytest.mark.parametrize("prompt", ["a fox", LONG], ids=["short", "long"])
def test_a_seed_gives_the_stock_picture(prompt, model, stock):
    expected = stock_picture(stock, prompt)
    assert levels(picture(model.pipeline, prompt), expected) <= 2
    assert levels(picture(model.pipeline, "the sea at night"), expected) > 4


def test_guidance_with_prompts_of_different_lengths(model, stock):
    options = {"size": (288, 320), "guidance": 3.5, "steps": 3}
    for seed, one in enumerate(model.pipeline(LONG, negative="blur", images=2, **options).pictures, 42):
        assert levels(pixels(one.image), stock_picture(stock, LONG, seed, negative_prompt="blur", **options)) <= 2


def test_image_to_image_starts_from_the_stock_encoders_latents_and_inpainting_keeps_the_rest(model, stock):
    """diffusers has no pipeline for these jobs in either family."""
    image = photo(256, 256)
    vae = stock.vae
    given = image.convert("RGBA") if model.name == QWEN else image
    mean = vae.encode(stock.image_processor.preprocess(given).unsqueeze(2)).latent_dist.mean[:, :, 0]
    centre, deviation = torch.tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None]
    start = model.pipeline.model.full_vae.encode(image)
    assert relative_error(start, (mean - centre) / deviation) < 1e-4
    near, far = (model.pipeline("a fox", image=image, strength=one, steps=10).latents for one in (0.1, 1.0))
    assert relative_error(near, start) < relative_error(far, start)

    mask = Image.new("L", (256, 256))
    mask.paste(255, (64, 32, 192, 160))
    changed = (picture(model.pipeline, "a fox", image=image, mask=mask, soft_edge=0) != pixels(image)).any(-1)
    assert changed[pixels(mask) > 0].mean() > 0.9
    assert not changed[pixels(mask) == 0].any()


def test_a_lora_gives_the_stock_picture_and_leaves_no_trace(model):
    layers = ("to_q", "to_k", "to_v", "to_out.0", "to_gate", "ff.up", "ff.down", "img_mlp.proj", "img_mlp.out")
    state = {}
    for layer, (down, up) in lora_pairs(diffusers_shapes(checkpoint_of(model.name)), layers).items():
        state |= {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    save_file(state, "style.safetensors")
    pipes = [stock_pipeline(model.name, model.root) for _ in range(2)]
    hydit.accelerate(pipes[1], "torch")
    for pipe in pipes:
        pipe.load_lora_weights(dict(state), "style")
        pipe.set_adapters("style", 0.8)
    expected, accelerated = (stock_picture(pipe, "a fox") for pipe in pipes)
    plain = picture(model.pipeline, "a fox")
    assert levels(picture(model.pipeline, "a fox", loras=["style.safetensors:0.8"]), expected) <= 2
    assert levels(accelerated, expected) <= 2 < 5 < levels(plain, expected)
    assert levels(picture(model.pipeline, "a fox"), plain) == 0


def test_accelerate_gives_the_stock_picture(model, stock):
    options = {"guidance": 3, "negative_prompt": "blur", "size": (288, 256), "num_images_per_prompt": 2}
    expected = stock_picture(stock, LONG, **options)
    pipe = hydit.accelerate(stock_pipeline(model.name, model.root), "torch")
    assert levels(stock_picture(pipe, LONG, **options), expected) <= 2
    assert levels(stock_picture(hydit.unaccelerate(pipe), LONG, **options), expected) == 0


def test_int8_stays_near_and_low_vram_changes_nothing(model):
    exact = model.pipeline("a fox", **QUICK).latents
    assert torch.equal(Pipeline(model.root, device="cpu", low_vram=True)("a fox", **QUICK).latents, exact)
    assert (
        0 < relative_error(Pipeline(model.root, device="cpu", precision="int8")("a fox", **QUICK).latents, exact) < 0.03
    )


@pytest.mark.slow
def test_the_commands(model, capsys):
    flags = ("--model-root", model.root, *QUICK_FLAGS)
    assert command("sample", *flags, "--prompt", "a fox") == 0
    assert read_recipe("results/0.png").family == model.name
    assert command("sample", "--from", "results/0.png", "--device", "cpu") == 0
    assert Image.open("results/1.png").tobytes() == Image.open("results/0.png").tobytes()
    Path("prompts.txt").write_text("a fox\n")
    assert command("verify", *flags, "--prompts", "prompts.txt", "--precision", "int8", "--layers") == 0
    assert "every stage is within its limit" in capsys.readouterr().out
    peers = ["diffusers"] if model.name == KREA else []  # The stock Qwen-Image pipeline needs torchvision.
    rows = ("--rows", "torch", *peers, "--cases", "256x256@2", "--repeats", 1)
    assert command("bench", "--model-root", model.root, "--device", "cpu", *rows) == 0


def test_comfyuis_naming_gives_the_same_latents(model, stock):
    """The names are those of ComfyUI's own modules. The tests in a real ComfyUI check Krea 2's."""
    state = stock.transformer.state_dict()
    if model.name == KREA:
        checkpoint = checkpoint_of(KREA)
        state = checkpoint.namings[1].state(checkpoint.from_state(state, "the model").weights)
    else:
        for name in [name for name in state if "gate_layer" in name]:
            pair = [state.pop(name), state.pop(name.replace("gate_layer", "proj"))]
            state[name.replace("gate_layer", "gate_up")] = torch.cat(pair)
    save_file({f"model.diffusion_model.{name}": tensor.clone() for name, tensor in state.items()}, "dit.safetensors")
    ours = Pipeline(model.root, device="cpu", dit_weight="dit.safetensors")("a fox", **QUICK).latents
    assert torch.equal(ours, model.pipeline("a fox", **QUICK).latents)


def test_krea_2_raw_is_told_from_turbo_and_nothing_is_guessed(small_model):
    root = Path(shutil.copytree(small_model(KREA).root, "raw"))
    path = root / "model_index.json"
    index = json.loads(path.read_text())
    assert (locate(root).defaults.steps, locate(root).defaults.guidance) == (8, 1)
    path.write_text(json.dumps(index | {"is_distilled": False}))
    assert (locate(root).defaults.steps, locate(root).defaults.guidance) == (28, 5.5)
    expected = stock_picture(stock_pipeline(KREA, root), "a fox", steps=3, guidance=5.5)
    assert levels(picture(Pipeline(root, device="cpu"), "a fox", steps=3), expected) <= 2
    del index["is_distilled"]
    path.write_text(json.dumps(index))
    with pytest.raises(InputError, match="has no is_distilled to tell Turbo from Raw"):
        Pipeline(root, device="cpu")
