"""LoRAs in every format against weights merged by hand, and changing weights in a running pipeline."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from adapter_files import ATTENTION_LAYERS, factors, keyed, save_lora
from diffusers import HunyuanDiT2DModel
from safetensors.torch import load_file, save_file
from support import CPU, QUICK, QUICK_FLAGS, TINY, hydit, pixels

from hydit import InputError, Lora, Pipeline
from hydit.backends.checks import relative_error
from hydit.families.hunyuandit import DEFAULTS
from hydit.families.hunyuandit.random_model import random_dit
from hydit.host.system import IS_WINDOWS
from hydit.models.locate import DEMO_ROOT, locate_dit
from hydit.pictures import read_settings
from hydit.weights.checkpoint import read_checkpoint

SHAPES = TINY.arch.shapes()
EVERY_LINEAR = (*ATTENTION_LAYERS, "fc1", "fc2", "default_modulation.1", "skip_linear")


def latents(pipeline, *loras):
    return pipeline("a cat", loras=loras, **QUICK).latents


def by_hand(weights, pairs, scale, prefix=""):
    merged = {name: tensor.float() for name, tensor in weights.items()}
    for layer, (up, down) in pairs.items():
        merged[f"{prefix}{layer}.weight"] = merged[f"{prefix}{layer}.weight"] + scale * up @ down
    return merged


def assert_same_as(pipeline, lora, expected):
    assert relative_error(latents(pipeline, lora), latents(expected)) < 1e-5
    assert relative_error(latents(pipeline), latents(expected)) > 1e-2


def with_dit(root, weights, **settings):
    save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, "merged.safetensors")
    return Pipeline(root, dit_weight="merged.safetensors", device="cpu", **settings)


def flat(layer):
    return layer.replace(".", "_")


def dotted(layer):
    return layer.replace("_", ".")


KOHYA = ("lora_unet_{}.lora_up.weight", "lora_unet_{}.lora_down.weight", flat)
SINGLE = ("unet.{}.lora.up.weight", "unet.{}.lora.down.weight", dotted)
FORMATS = {
    "PEFT without its JSON": (("base_model.model.{}.lora_B.weight", "base_model.model.{}.lora_A.weight"), None, 1),
    "ComfyUI": (("lora_unet_{}_lora_B_weight", "lora_unet_{}_lora_A_weight", flat), None, 1),
    "kohya": (KOHYA, (lambda layer: f"lora_unet_{flat(layer)}.alpha", 3), 3 / 4),
    "kohya, alpha 0": (KOHYA, (lambda layer: f"lora_unet_{flat(layer)}.alpha", 0), 1),
    "kohya, no alpha": (KOHYA, None, 1),
    "single file": (SINGLE, None, 1 / 2),
    "single file with alpha": (SINGLE, (lambda layer: f"{layer}.weight.alpha", 6), 6 / 4),
}


@pytest.mark.parametrize(("keys", "alpha", "scale"), FORMATS.values(), ids=FORMATS)
def test_formats_with_upstreams_names(keys, alpha, scale, pipeline, tiny_root):
    pairs = factors(SHAPES, EVERY_LINEAR)
    assert "pooler.q_proj" in pairs
    alphas = {alpha[0](layer): torch.tensor(float(alpha[1])) for layer in pairs} if alpha else {}
    name = Path("a.safetensors").absolute() if IS_WINDOWS else "a:b.safetensors"  # Each has a colon.
    save_file(keyed(pairs, *keys) | alphas, name)
    expected = with_dit(tiny_root, by_hand(read_checkpoint(locate_dit(tiny_root)).weights, pairs, 0.8 * scale))
    assert_same_as(pipeline, f"{name}:0.8", expected)


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "alpha_pattern": {"to_v": 2}, "rank_pattern": {"to_k": 2}}]
)
def test_a_folder_that_peft_wrote(options, pipeline, tiny_root):
    from peft import LoraConfig, get_peft_model

    layers = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.2", "norm_out.linear", "pooler.q_proj", "pos_embed.proj"]
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=6, target_modules=layers, init_lora_weights=False, **options)
    model = get_peft_model(HunyuanDiT2DModel.from_pretrained(tiny_root / "transformer"), config)
    model.save_pretrained("written")
    assert_same_as(pipeline, "written", with_dit(tiny_root, model.merge_and_unload().state_dict()))


@pytest.mark.parametrize(("recorded", "scale"), [(None, 1), ({"transformer.lora_alpha": 2, "transformer.r": 4}, 0.5)])
def test_diffusers_names(recorded, scale, pipeline, tiny_root):
    weights = load_file(locate_dit(tiny_root))
    pairs = factors({name: tensor.shape for name, tensor in weights.items()}, ("to_k", "to_v", "norm1.linear"))
    tensors = keyed(pairs, "transformer.{}.lora_B.weight", "transformer.{}.lora_A.weight")
    save_file(tensors, "lora.safetensors", recorded and {"lora_adapter_metadata": json.dumps(recorded)})
    assert_same_as(pipeline, Lora("lora.safetensors", -1.5), with_dit(tiny_root, by_hand(weights, pairs, -1.5 * scale)))


@pytest.mark.parametrize(
    ("device", "low_vram"), [("cpu", False), ("cpu", True), pytest.param("cuda", False, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("folder", "prefix", "layers"),
    [("text_encoder", "te1", ("query", "value", "dense")), ("text_encoder_2", "te2", ".o")],
)
def test_text_encoder_layers(folder, prefix, layers, device, low_vram, tiny_root, tiny_copy):
    weights = load_file(tiny_root / folder / "model.safetensors")
    pairs = factors({name: tensor.shape for name, tensor in weights.items() if name.startswith("encoder")}, layers)
    save_file(keyed(pairs, *(key.replace("unet", prefix) for key in KOHYA[:2]), flat), "text.safetensors")
    save_file(by_hand(weights, pairs, 1), tiny_copy / folder / "model.safetensors")
    settings = {"device": device, "mode": "torch", "precision": "fp32"}
    fresh = Pipeline(tiny_root, **settings, low_vram=low_vram)
    base = latents(fresh)  # Leaves the prompt in the cache.
    assert_same_as(fresh, "text.safetensors", Pipeline(tiny_copy, **settings))
    assert torch.equal(latents(fresh), base)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8", "int8"])
def test_swapping_leaves_no_trace_and_moves_no_tensor(precision, tiny_root, without_decoding):
    a, b = (save_lora(Path(name), TINY.arch, seed) for seed, name in enumerate("ab"))
    fresh = Pipeline(tiny_root, device="cpu", precision=precision, scales=calibrated(tiny_root, precision))
    denoiser = fresh.model.denoiser
    addresses = [tensor.data_ptr() for tensor in fresh.model.denoiser.dit.weights.values()]
    base = latents(fresh)
    first = latents(fresh, a)
    other = latents(fresh, b)
    both = latents(fresh, a, b)
    assert min(relative_error(x, first) for x in (base, other, both)) > 0.1
    assert torch.equal(latents(fresh, a), first)
    assert torch.equal(latents(fresh, (a, 0)), base)
    assert torch.equal(latents(fresh), base)
    assert fresh.model.denoiser is denoiser
    assert addresses == [tensor.data_ptr() for tensor in denoiser.dit.weights.values()]
    exact = latents(Pipeline(tiny_root, device="cpu"), a)
    assert relative_error(first, exact) < relative_error(base, exact) / 3


def calibrated(root, precision):
    from hydit.stages.quantization import BY_NAME

    if precision not in BY_NAME:
        return None
    plain = Pipeline(root, device="cpu")
    config = replace(plain.config, defaults=replace(DEFAULTS, sizes=((256, 256),)))
    plain.model.conditioner.calibrate(config, precision, ["a cat"], Path("scales.safetensors"))
    return "scales.safetensors"


def test_a_lora_that_is_saved_again_is_read_again(pipeline):
    first = latents(pipeline, save_lora(Path("a"), TINY.arch, seed=1))
    assert relative_error(latents(pipeline, save_lora(Path("a"), TINY.arch, seed=2)), first) > 0.1


ONE = keyed({"blocks.0.attn1.Wqkv": (torch.ones(144, 2), torch.ones(2, 48))}, *KOHYA)
UP, DOWN = ONE


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (ONE | {"lora_unet_blocks_9_mlp_fc1.lora_up.weight": torch.ones(2, 2)}, "match nothing.*blocks_9_mlp_fc1"),
        ({"lora_unet_down_blocks_0_attentions_0_proj_in.lora_up.weight": torch.ones(2, 2)}, "for another model"),
        (ONE | {UP: torch.ones(4224, 2)}, "for another model.*4224x48.*144x48"),
        ({"lora_unet_blocks_0_attn1_Wqkv.hada_w1_a": torch.ones(2, 2)}, "without its hada_w1_b matrix"),
        ({"lora_unet_blocks_0_attn1_Wqkv.lokr_w1": torch.ones(2, 2)}, "without its lokr_w2"),
        ({f"lora_unet_blocks_0_attn1_Wqkv.lokr_w{n}": torch.ones(2, 2) for n in (1, 2)}, "is for no weight of 144x48"),
        (ONE | {"lora_unet_blocks_0_attn1_Wqkv.diff": torch.ones(144, 48)}, "no one kind"),
        ({"lora_unet_blocks_0_attn1_Wqkv.lambda_layer": torch.ones(1, 2)}, "T-LoRA"),
        (ONE | {"lora_unet_blocks_0_attn1_Wqkv.dora_scale": torch.ones(2)}, "is for no weight of 144x48"),
        ({DOWN: ONE[DOWN]}, "without its up matrix"),
        (ONE | {UP: torch.ones(144)}, "hydit cannot follow"),
        ({"blocks.0.mlp.fc1.weight": torch.ones(2)}, "is not a LoRA"),
    ],
)
def test_files_that_do_not_fit_say_so_and_change_nothing(tensors, message, pipeline):
    base = latents(pipeline)
    save_file(tensors, "bad.safetensors")
    with pytest.raises(InputError, match=message):
        latents(pipeline, save_lora(Path("good"), TINY.arch), "bad.safetensors")
    assert torch.equal(latents(pipeline), base)


def test_the_flags_find_loras_by_path_and_by_name(tiny_root, pipeline):
    save_lora(Path("ckpts/t2i/lora/jade"), TINY.arch)
    flags = ("--lora", "jade:0.5", "--lora-ckpt", save_lora(Path("mine/b").absolute(), TINY.arch, seed=1))
    assert hydit("sample", "--model-root", tiny_root, "--prompt", "a cat", *QUICK_FLAGS, *flags) == 0
    assert read_settings("results/0.png")["request"]["loras"] == [["jade", 0.5], ["b", 1.0]]
    expected = pipeline("a cat", loras=[("jade", 0.5), "mine/b"], **QUICK).pictures[0]
    assert Path("results/0.png").read_bytes() == expected.png()


def test_checkpoints_change_in_a_running_pipeline(tiny_root):
    other = with_dit(tiny_root, random_dit(TINY.arch, CPU, torch.float32, seed=5).weights)
    fresh = Pipeline(tiny_root, device="cpu")
    lora = save_lora(Path("a"), TINY.arch)
    first = latents(fresh, lora)
    backend = fresh.backend
    encoders = fresh.model.conditioner.encoders
    fresh.load(dit_weight="merged.safetensors")
    assert torch.equal(latents(fresh), latents(other))
    assert (fresh.backend, fresh.model.conditioner.encoders) == (backend, encoders)
    with pytest.raises(InputError, match="the --model-root that this DiT belongs to"):
        fresh.load(dit_weight=wider_dit())
    assert torch.equal(latents(fresh), latents(other))
    fresh.load(DEMO_ROOT)
    ours, theirs = (model("a red star", steps=2).pictures[0] for model in (fresh, Pipeline(demo=True, device="cpu")))
    assert (pixels(ours.image) == pixels(theirs.image)).all()
    fresh.load(tiny_root)
    assert torch.equal(latents(fresh, lora), first)


def wider_dit():
    from dataclasses import replace

    save_file(dict(random_dit(replace(TINY.arch, t5_dim=64), CPU, torch.float32).weights), "wider.safetensors")
    return "wider.safetensors"
