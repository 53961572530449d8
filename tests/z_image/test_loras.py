"""LoRAs in each trainer's spelling, against stock diffusers, in Pipeline and in an accelerated pipeline."""

from pathlib import Path

import pytest
import torch
from adapter_files import photo, save_lora
from PIL import Image
from safetensors.torch import save_file
from support import QUICK, TINY, pixels
from z_models import TINY_Z, diffusers_shapes, levels, lora_pairs, prompt_of, save_z_lora, stock_picture, stock_pipeline

import hydit
from hydit import InputError, Pipeline
from hydit.backends.checks import relative_error
from hydit.families.z_image.dit import ZImageCheckpoint

SHAPES = TINY_Z.arch.shapes()
SPLIT_SHAPES = diffusers_shapes(ZImageCheckpoint(TINY_Z.arch, {}))
SPLIT = lora_pairs(SPLIT_SHAPES, ("to_q", "to_k", "to_v", "to_out.0", "w1", "w2", "w3", "adaLN_modulation.0"))
FUSED = lora_pairs(SHAPES, ("qkv", ".out", "w2"))


def spelled(pairs, pattern, down="lora_A.weight", up="lora_B.weight", alpha=None, joiner="."):
    state = {}
    for layer, tensors in pairs.items():
        name = pattern.format(layer.replace(".", joiner))
        state |= {f"{name}.{down}": tensors[0], f"{name}.{up}": tensors[1]}
        if alpha:
            state[f"{name}.alpha"] = torch.tensor(alpha)
    return state


KOHYA = {"down": "lora_down.weight", "up": "lora_up.weight", "alpha": 2.0}
DOTTED = {"down": "lora.down.weight", "up": "lora.up.weight"}
COPIES = {layer: pair for layer, pair in FUSED.items() if "attention" in layer}
SPELLINGS = {
    "diffusers": spelled(SPLIT, "transformer.{}"),
    "ai-toolkit": spelled(SPLIT, "diffusion_model.{}"),
    "DiffSynth": spelled(SPLIT, "{}", "lora_A.default.weight", "lora_B.default.weight"),
    "musubi-tuner": spelled(SPLIT, "lora_unet_{}", joiner="_", **KOHYA),
    "fused": spelled(FUSED, "diffusion_model.{}", **DOTTED),
    "written twice": spelled(SPLIT | COPIES, "diffusion_model.{}", **DOTTED),
}


def picture(pipeline, **options):
    return pixels(pipeline("a fox", **QUICK, **options).pictures[0].image)


@pytest.mark.parametrize("trainer", SPELLINGS)
def test_each_trainers_file_gives_stock_diffusers_picture(trainer, z_pipeline, z_root):
    save_file({key: tensor.clone() for key, tensor in SPELLINGS[trainer].items()}, "style.safetensors")
    stock = stock_pipeline(z_root)
    stock.load_lora_weights(dict(SPELLINGS[trainer]), "style")
    stock.set_adapters("style", 0.8)
    plain = picture(z_pipeline)
    ours = picture(z_pipeline, loras=["style.safetensors:0.8"])
    assert levels(ours, stock_picture(stock, "a fox")) <= 2 < 10 < levels(ours, plain)
    assert levels(picture(z_pipeline), plain) == 0


@pytest.mark.parametrize("stack", ["context_refiner", "layers"])
def test_a_lora_reaches_the_texts_refiner_and_int8_and_leaves_no_trace(stack, z_pipeline, z_root):
    save_file(spelled({layer: pair for layer, pair in SPLIT.items() if layer.startswith(stack)}, "{}"), "a.safetensors")
    small = Pipeline(z_root, device="cpu", precision="int8", low_vram=True)
    addresses = [tensor.data_ptr() for tensor in small.model.denoiser.dit.weights.values()]
    before, ours, after = (small("a fox", loras=loras, **QUICK).latents for loras in ([], ["a.safetensors"], []))
    expected = z_pipeline("a fox", loras=["a.safetensors"], **QUICK).latents
    assert relative_error(ours, expected) < relative_error(before, expected) / 3
    assert torch.equal(before, after)
    assert addresses == [tensor.data_ptr() for tensor in small.model.denoiser.dit.weights.values()]


def test_a_lora_of_another_family_is_refused_as_such(z_pipeline, pipeline, tmp_path):
    with pytest.raises(InputError, match="is a LoRA for another model: nothing in Z-Image matches"):
        picture(z_pipeline, loras=[save_lora(tmp_path / "hunyuan", TINY.arch)])
    with pytest.raises(InputError, match="is a LoRA for another model"):
        picture(pipeline, loras=[save_z_lora(tmp_path / "z.safetensors")])


@pytest.mark.parametrize("kind", ["ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline"])
def test_accelerate_gives_the_stock_picture(kind, z_root):
    options = {"guidance": 3, "negative_prompt": "blur", "size": (272, 256)}
    if kind != "ZImagePipeline":
        options |= {"image": photo(272, 256), "strength": 0.9}
    if "Inpaint" in kind:
        options["mask_image"] = Image.linear_gradient("L").resize((256, 272))
    pipe = stock_pipeline(z_root, kind)
    expected = stock_picture(pipe, prompt_of(130), **options)
    hydit.accelerate(pipe, "torch")
    assert levels(stock_picture(pipe, prompt_of(130), **options), expected) <= 2
    assert levels(stock_picture(hydit.unaccelerate(pipe), prompt_of(130), **options), expected) == 0


def test_the_stock_lora_calls_do_what_they_do_in_diffusers(z_root, tmp_path):
    one, two = (save_z_lora(tmp_path / f"{seed}.safetensors", seed=seed) for seed in (1, 2))
    calls = [
        lambda pipe: pipe.load_lora_weights(one.parent, weight_name=one.name, adapter_name="one"),
        lambda pipe: {"joint_attention_kwargs": {"scale": 0.3}},
        lambda pipe: pipe.load_lora_weights(two.parent, weight_name=two.name, adapter_name="two"),
        lambda pipe: pipe.set_adapters(["one", "two"], [0.5, -0.5]),
        lambda pipe: pipe.fuse_lora(lora_scale=0.6),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.delete_adapters("two"),
        lambda pipe: pipe.fuse_lora(),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    pipes = stock_pipeline(z_root), hydit.accelerate(stock_pipeline(z_root), "torch")
    for index, call in enumerate(calls):
        assert levels(*(stock_picture(pipe, "a fox", steps=1, **(call(pipe) or {})) for pipe in pipes)) <= 2, index


def test_load_transformer_and_what_a_drop_in_refuses(z_root):
    transformer = hydit.load_transformer(z_root, "torch", "cpu")
    pipe = stock_pipeline(z_root, transformer=transformer)
    assert levels(stock_picture(pipe, "a fox"), stock_picture(stock_pipeline(z_root), "a fox")) <= 2
    with pytest.raises(InputError, match="count is 600, and the limit is 512"):
        stock_picture(pipe, prompt_of(600), max_sequence_length=1024)
    with pytest.raises(InputError, match="does not take the precision fp16, since its activations overflow"):
        stock_picture(hydit.accelerate(stock_pipeline(z_root, dtype=torch.float16), "torch"), "a fox")
    assert not list(Path().iterdir())
