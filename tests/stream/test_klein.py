"""FLUX.2 klein against stock diffusers, in float32, on a small folder that diffusers saved."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from adapter_files import photo
from comfyui_files import make_comfyui, save, states_of
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from PIL import Image
from stream_models import KLEIN, checkpoint_of, stock_picture, stock_pipeline
from support import QUICK, QUICK_FLAGS, pixels, with_ldm_names
from support import hydit as command
from z_models import diffusers_shapes, levels, lora_pairs

import hydit
from hydit import InputError, Pipeline, Request
from hydit.backends.checks import random_latents, relative_error
from hydit.backends.tensorrt.choices import StepProfile
from hydit.backends.tensorrt.signature import decoder_signature, engine_calls, meta_vae
from hydit.components.tiled_decoder import decode_in_tiles
from hydit.families.flux2 import FAMILY
from hydit.families.joint_attention import reference_pictures
from hydit.models.checkpoints import offers
from hydit.models.locate import locate
from hydit.request.settings import FlowSchedule
from hydit.request.sizes import token_count


@pytest.fixture(scope="module")
def model(small_model):
    return small_model(KLEIN)


@pytest.fixture(scope="module")
def stock(model):
    """It is not marked as distilled, so that it heeds a guidance scale."""
    return stock_pipeline(KLEIN, model.root, is_distilled=False)


def picture(pipeline, prompt, **options):
    return pixels(pipeline(prompt, **(QUICK | options)).pictures[0].image)


def test_a_seed_gives_the_stock_picture(model, stock):
    expected = stock_picture(stock, "a fox")
    assert levels(picture(model.pipeline, "a fox"), expected) <= 2
    assert levels(picture(model.pipeline, "the sea at night"), expected) > 4


def test_guidance_and_a_prompt_that_is_cut(model, stock):
    prompt = "a red fox in the snow, " * 30
    options = {"size": (288, 256), "guidance": 3.5, "steps": 3}
    second = model.pipeline(prompt, images=2, **options).pictures[1]
    assert levels(pixels(second.image), stock_picture(stock, prompt, 43, **options)) <= 2


@pytest.mark.parametrize("sizes", [[(256, 256)], [(135, 279), (200, 64)]], ids=["one photo", "two that are cropped"])
def test_an_edit_gives_the_stock_picture(sizes, model, stock):
    photos = [photo(*size) for size in sizes]
    expected = stock_picture(stock, "make it red", image=photos, guidance=2)
    assert levels(picture(model.pipeline, "make it red", edit=photos, guidance=2), expected) <= 2
    assert levels(picture(model.pipeline, "make it red", guidance=2), expected) > 4


@pytest.mark.parametrize("size", [(3000, 4000), (1081, 1921), (700, 300)])
def test_a_photo_is_shrunk_and_cropped_as_in_diffusers_and_the_first_gives_the_size(size, stock, monkeypatch):
    given = photo(*size)
    seen = []

    def stop(images, **_):
        seen.extend(images)
        raise StopIteration

    monkeypatch.setattr(stock, "prepare_image_latents", stop)
    with pytest.raises(StopIteration):
        stock(image=given, prompt="", guidance_scale=1)
    expected = (seen[0][0].permute(1, 2, 0) * 127.5 + 127.5).round().numpy()
    job = Request("", edit=[given, photo(64, 64)]).resolve(FAMILY.defaults)
    assert job.size == expected.shape[:2]
    assert levels(pixels(next(reference_pictures(job, FAMILY.defaults))), expected) == 0


def test_photos_of_many_shapes_share_two_sets_of_engines():
    dit = FAMILY.released_checkpoint().meta_dit(torch.bfloat16)
    sets = set()
    for width in range(1000, 4000, 170):
        job = Request("", edit=[Image.new("RGB", (width, 1200))]).resolve(FAMILY.defaults)
        (shape,) = dit.step_shapes(1, token_count(job.size), FAMILY.reference_tokens(job, FAMILY.defaults))
        sets.add(frozenset(StepProfile.fixed(shape).engines(engine_calls(dit, "fused"))))
    assert len(sets) <= 2


@pytest.mark.parametrize(("size", "message"), [((63, 200), "side of 63, and the least is 64"), ((81, 650), "is 8.03")])
def test_a_photo_that_diffusers_refuses(size, message, model):
    with pytest.raises(InputError, match=message):
        model.pipeline("a", edit=[photo(*size)])


def test_the_shift_is_that_of_diffusers():
    schedule = FlowSchedule(shift=3.0, use_dynamic_shifting=True, empirical_mu=True)
    for tokens, steps in ((256, 1), (4096, 4), (4300, 50), (4301, 50), (16384, 300)):
        assert schedule.mu(tokens, steps) == pytest.approx(compute_empirical_mu(tokens, steps))


def test_image_to_image_starts_from_the_stock_latents_and_a_masked_edit_keeps_the_rest(model, stock):
    image = photo(256, 256)
    start = model.pipeline.model.full_vae.encode(image)
    expected = stock._encode_vae_image(stock.image_processor.preprocess(image), None).detach()
    assert relative_error(start, expected) < 1e-4
    near, far = (model.pipeline("a fox", image=image, strength=one, steps=10).latents for one in (0.1, 0.3))
    assert relative_error(near, start) < relative_error(far, start)

    image = photo(270, 300)
    mask = Image.new("L", image.size)
    mask.paste(255, (64, 32, 192, 160))
    changed = (
        pixels(model.pipeline("a fox", edit=[image], mask=mask, steps=2).pictures[0].image) != pixels(image)
    ).any(-1)
    assert changed[pixels(mask) > 0].mean() > 0.9
    assert not changed[pixels(mask) == 0].any()


def test_enlarging_and_the_vaes_tiles(model, stock):
    assert model.pipeline("a fox", hires=1.5, **QUICK).pictures[0].image.size == (384, 384)
    vae = model.pipeline.model.vae
    latents = vae.unscale(torch.randn(1, 128, 16, 36, generator=torch.Generator().manual_seed(0)))
    tiled = diffusers.AutoencoderKLFlux2.from_pretrained(model.root / "vae", dtype=torch.float32)
    vae.set_tiles(tiled)
    with torch.no_grad():
        expected = stock.image_processor.postprocess(tiled.tiled_decode(latents).sample)[0]
    assert levels(decode_in_tiles(vae, latents)[0].numpy().astype(int), pixels(expected)) <= 1


def test_a_lora_in_either_naming_gives_the_stock_picture_and_leaves_no_trace(model):
    """diffusers has no converter for kohya's names of the last modulation, whose halves are swapped."""
    layers = ("to_k", "add_q_proj", "ff.linear_in", "to_qkv_mlp_proj", "attn.to_out", "norm_out.linear")
    pairs = lora_pairs(diffusers_shapes(checkpoint_of(KLEIN)), layers)
    theirs = {}
    for layer, (down, up) in pairs.items():
        theirs |= {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    pipes = [stock_pipeline(KLEIN, model.root) for _ in range(2)]
    hydit.accelerate(pipes[1], "torch")
    for pipe in pipes:
        pipe.load_lora_weights(dict(theirs), "style")
    expected, accelerated = (stock_picture(pipe, "a fox") for pipe in pipes)
    plain = picture(model.pipeline, "a fox")
    assert levels(accelerated, expected) <= 2 < 5 < levels(plain, expected)

    kohyas = {}
    fused = {"to_k": ("img_attn_qkv", 1), "add_q_proj": ("txt_attn_qkv", 0)}
    names = {"linear_in": "img_mlp_0", "to_qkv_mlp_proj": "linear1", "to_out": "linear2"}
    for layer, (down, up) in pairs.items():
        stack, index, *_, last = f"{layer}.linear".split(".") if layer == "norm_out.linear" else layer.split(".")
        block = f"{'single' if stack.startswith('single') else 'double'}_blocks_{index}"
        if last in fused:
            name, third = fused[last]
            name, up = f"{block}_{name}", torch.cat([up * (third == one) for one in range(3)])
        elif last in names:
            name = f"{block}_{names[last]}"
        else:
            name, up = "final_layer_adaLN_modulation_1", up.roll(len(up) // 2, 0)
        kohyas |= {f"lora_unet_{name}.lora_down.weight": down, f"lora_unet_{name}.lora_up.weight": up}
    for state in (theirs, kohyas):
        path = save(state, f"style{len(next(iter(state)))}.safetensors")
        assert levels(picture(model.pipeline, "a fox", loras=[str(path)]), expected) <= 2
    assert levels(picture(model.pipeline, "a fox"), plain) == 0


def test_accelerate_edits_and_inpaints(model, stock):
    options = {"image": [photo(128, 160), photo(64, 96)], "guidance": 2, "max_sequence_length": 100}
    pipe = hydit.accelerate(stock_pipeline(KLEIN, model.root, is_distilled=False), "torch")
    assert levels(stock_picture(pipe, "a fox", **options), stock_picture(stock, "a fox", **options)) <= 2
    with pytest.raises(InputError, match="are not those that diffusers' pipelines make"):
        pipe.transformer(torch.zeros(1, 1, 128), torch.zeros(1, 1, 96), torch.ones(1), *torch.ones(2, 1, 4))

    assert random_latents(pipe.vae.decode._plain_decoder(), (64, 64)).shape == (1, 32, 8, 8)  # A GPU's check takes it.

    hydit.unaccelerate(pipe)
    inpaint = diffusers.Flux2KleinInpaintPipeline(**pipe.components)
    options = {"image": photo(256, 256), "mask_image": photo(256, 256).convert("L"), "strength": 1}
    expected = stock_picture(inpaint, "a fox", **options)
    assert levels(stock_picture(hydit.accelerate(inpaint, "torch"), "a fox", **options), expected) <= 2


def test_int8_stays_near_and_chunks_change_only_the_rounding(model):
    options = {"edit": [photo(100, 100)], **QUICK}
    exact = model.pipeline("a fox", **options).latents
    in_chunks = Pipeline(model.root, device="cpu", pieces=hydit.request.settings.Pieces(chunk=300))
    assert relative_error(in_chunks("a fox", **options).latents, exact) < 1e-5
    in_int8 = Pipeline(model.root, device="cpu", precision="int8")
    assert 0 < relative_error(in_int8("a fox", **options).latents, exact) < 0.03


def test_comfyuis_files_run_by_one_name(model, stock):
    dit, _, vae = states_of(model.root)
    converted = convert_flux2_transformer_checkpoint_to_diffusers(dict(dit))
    assert all(torch.equal(converted[name].float(), one) for name, one in stock.transformer.state_dict().items())
    models = make_comfyui("ComfyUI", model.root)
    within = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    save(
        {within.get(name.split(".")[0], "") + name: one for name, one in vae.items()},
        models / "vae/flux2-vae.safetensors",
    )
    pipeline = Pipeline("flux-2-klein-4b-fp8", models_dirs=models, device="cpu")
    assert pipeline.config.defaults.steps == 4
    options = {"edit": [photo(100, 100)]}
    assert levels(picture(pipeline, "a fox", **options), picture(model.pipeline, "a fox", **options)) <= 1

    as_comfyui_saves = {name.replace("_norm.scale", "_norm.weight"): one for name, one in dit.items()}
    save(as_comfyui_saves, models / "diffusion_models/flux-2-klein-base-4b.safetensors")
    base = locate("flux-2-klein-base-4b.safetensors", models_dirs=models)
    assert (base.defaults.steps, base.defaults.guidance, base.read_checkpoint().arch.single_depth) == (50, 4, 2)
    save(dit, models / "diffusion_models/mine.safetensors")
    with pytest.raises(InputError, match=r"--release flux-2-klein-4b or flux-2-klein-base-4b, once"):
        locate("mine", models_dirs=models)


def test_a_vae_with_a_narrower_decoder(model):
    sizes = FAMILY.vae.config((32, 64, 64, 64), 1, 32)
    vae = diffusers.AutoencoderKLFlux2(**sizes, decoder_block_out_channels=(32, 32, 32, 32))
    with pytest.raises(InputError, match="has decoder"):
        Pipeline(model.root, vae_weight=save(vae.state_dict(), "other.safetensors"), device="cpu")

    vae = diffusers.AutoencoderKLFlux2(**FAMILY.vae.config([64] * 4, 1, 32), decoder_block_out_channels=[32] * 4)
    models = make_comfyui("ComfyUI", model.root)
    save(with_ldm_names(vae.state_dict()), models / "vae/flux2-vae.safetensors")
    decoder = Pipeline("flux-2-klein-4b-fp8", models_dirs=models, device="cpu").model.vae
    signature = decoder_signature(decoder, (256, 256))
    assert decoder_signature(meta_vae(signature.source, torch.float32), (256, 256)).ports == signature.ports


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("flux-2-klein-9b-kv-fp8", {}, "named as the KV variant"),
        ("flux2_dev_fp8mixed", {"guidance_in.in_layer.weight": torch.zeros(1)}, "holds FLUX.2 dev"),
    ],
)
def test_its_kin_are_refused_by_name_and_not_offered(name, more, message, capsys):
    path = save(
        {"single_stream_modulation.lin.weight": torch.zeros(1), **more}, f"m/diffusion_models/{name}.safetensors"
    )
    assert command("sample", "--model-root", path) == 2
    assert message in capsys.readouterr().err
    assert not offers((Path("m").absolute(),))


def test_a_folder_of_the_kv_variant_is_refused(model):
    root = Path(shutil.copytree(model.root, "kv"))
    (root / "model_index.json").write_text(json.dumps({"_class_name": "Flux2KleinKVPipeline"}))
    with pytest.raises(InputError, match="holds a Flux2KleinKVPipeline"):
        locate(root)


def test_the_9bs_engines_are_not_taken_for_the_4bs(capsys):
    assert command("export", "graphs", "--model-root", "flux-2-klein-9b") == 2
    assert "hydit download black-forest-labs/FLUX.2-klein-9B" in capsys.readouterr().err


def test_the_commands(model, capsys):
    photo(100, 100).save("photo.png")
    flags = ("--model-root", model.root, *QUICK_FLAGS)
    assert command("sample", *flags, "--prompt", "make it red", "--edit", "photo.png") == 0
    assert command("sample", "--from", "results/0.png", "--edit", "photo.png", "--device", "cpu") == 0
    assert Image.open("results/1.png").tobytes() == Image.open("results/0.png").tobytes()
    rows = ("--rows", "torch", "diffusers", "--cases", "256x256@2", "--repeats", 1, "--edit", "photo.png")
    assert command("bench", "--model-root", model.root, "--device", "cpu", *rows) == 0
    assert "2 steps, an edit" in capsys.readouterr().out
