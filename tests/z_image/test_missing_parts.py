"""Files that lack a part, hold more than a DiT, or say in their header what they are."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from stream_models import KREA
from support import QUICK, QUICK_FLAGS, hydit, load_file, packed_file
from z_models import TINY_Z, diffusers_shapes, lora_pairs

from hydit import InputError, Pipeline
from hydit.catalog.layout import shards
from hydit.families.z_image.dit import ZImageCheckpoint
from hydit.host.links import real_path
from hydit.models.locate import locate, locate_dit
from hydit.pictures import read_settings
from hydit.weights.checkpoint import read_checkpoint, read_state
from hydit.weights.lora import read_lora

MATRIX = "layers.0.feed_forward.w2"


def saved(name, state, **metadata):
    save_file({key: tensor.contiguous().clone() for key, tensor in state.items()}, name, metadata)
    return Path(name)


@pytest.fixture
def dit(z_root):
    return read_state(locate_dit(z_root))


@pytest.fixture
def refusal(capsys):
    def refuse(root, *flags):
        assert hydit("sample", "--model-root", root, *QUICK_FLAGS, *flags) == 2
        return capsys.readouterr().err

    return refuse


def without_last_block(state):
    return {name: tensor for name, tensor in state.items() if not name.startswith("layers.1.")}


def test_a_dit_without_its_last_block(z_copy, dit, refusal):
    lone = saved("lone.safetensors", without_last_block(dit))
    assert "it has 1 blocks where n_layers" in refusal(z_copy, "--dit-weight", lone)
    for shard in shards(locate_dit(z_copy)):
        saved(shard, without_last_block(load_file(shard)))
    assert "which its index puts there" in refusal(z_copy)
    lone.replace(z_copy / "transformer/diffusion_pytorch_model.safetensors")
    assert "it has 1 blocks where n_layers" in refusal(z_copy)


def test_shards_that_make_no_one_model(z_copy, refusal):
    index = locate_dit(z_copy)
    first, second, *_ = shards(index)
    assert "is one shard of several" in refusal(z_copy, "--dit-weight", first)
    saved(second, load_file(second) | dict([load_file(first).popitem()]))
    assert "and so has another shard" in refusal(z_copy)
    for damaged in ({"weight_map": {"a": 1}}, {"weight_map": ["a"]}, {"weight_map": {"a": ""}}, {}):
        index.write_text(json.dumps(damaged))
        assert "does not name a shard for each tensor" in refusal(z_copy)


@pytest.mark.parametrize("content", [b"GGU", b"GGUF", b"GGUF" + bytes(range(60)), b"abc"])
@pytest.mark.parametrize("flag", ["--dit-weight", "--text-encoder-weight", "--lora"])
def test_a_stub_of_a_gguf_file(flag, content, z_root, refusal):
    Path("stub.gguf").write_bytes(content)
    assert re.search(r"stub\.gguf.*(download it again|give another file)", refusal(z_root, flag, "stub.gguf"))


def test_scaled_fp8_that_has_lost_its_scales(dit):
    weight = dit[f"{MATRIX}.weight"].float()
    plain = dit | {f"{MATRIX}.weight": weight.to(torch.float8_e4m3fn)}
    read_checkpoint(saved("plain.safetensors", plain))
    label = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    lost = [
        dit | {f"{MATRIX}.weight": (448 * weight / weight.abs().max()).to(torch.float8_e4m3fn)},
        dit | {f"{MATRIX}.weight": (100 * weight).to(torch.float8_e4m3fn), "scaled_fp8": torch.zeros(0)},
        plain | {f"{MATRIX}.comfy_quant": label},
    ]
    for index, state in enumerate(lost):
        with pytest.raises(InputError, match="lacks its scale"):
            read_checkpoint(saved(f"{index}.safetensors", state))


def latents(root, **files):
    return Pipeline(root, device="cpu", **files)("a heron", **QUICK).latents


def test_an_all_in_one_checkpoint_keeps_its_own_encoder(z_root, z_pipeline, dit):
    encoder = read_state(locate(z_root).parts().text_encoders[1])
    tuned = {f"text_encoders.qwen3_4b.transformer.model.{name}": -tensor for name, tensor in encoder.items()}
    file = saved("all.safetensors", {f"model.diffusion_model.{name}": tensor for name, tensor in dit.items()} | tuned)
    own = latents(z_root, dit_weight=file)
    usual = z_pipeline("a heron", **QUICK).latents
    assert torch.equal(own, latents(z_root, text_encoder_weight=file))
    assert not torch.equal(own, usual)
    assert torch.equal(latents(z_root, dit_weight=file, dit_only=True), usual)

    for number, flags in enumerate([(), ("--dit-only",)]):
        assert hydit("sample", "--model-root", z_root, "--dit-weight", file, *QUICK_FLAGS, *flags) == 0
        assert hydit("sample", "--device", "cpu", "--from", f"results/{number}.png", "--output", "again.png") == 0
        assert read_settings("again.png")["contents"] == read_settings(f"results/{number}.png")["contents"]


def test_hunyuandits_single_file_keeps_its_parts_too(tiny_root, upstream_root, refusal):
    file = packed_file(tiny_root, "all.safetensors").absolute()
    parts = locate(tiny_root, file).parts()
    assert [real_path(path) for path in parts.text_encoders + parts.vae].count(file) == 3
    assert "--dit-only" in refusal(upstream_root, "--dit-weight", file)


def test_an_encoder_with_the_same_shapes_but_of_another_model(z_root, small_model, refusal):
    state = {f"model.{name}": one for name, one in read_state(locate(z_root).parts().text_encoders[1]).items()}
    plain = saved("qwen_3_4b.safetensors", state)
    seeing = saved("qwen3vl_4b.safetensors", state | {"model.visual.merger.norm.weight": torch.ones(1)})
    assert "it holds 'qwen3vl', and Z-Image takes 'qwen3'" in refusal(z_root, "--text-encoder-weight", seeing)
    assert "it holds 'qwen3', and Krea 2 takes" in refusal(small_model(KREA).root, "--text-encoder-weight", plain)


def test_a_header_that_names_another_model(z_root, dit, refusal):
    vae = read_state(z_root / "vae/diffusion_pytorch_model.safetensors")
    other = saved("vae.safetensors", vae, **{"modelspec.architecture": "stable-diffusion-v3-medium/vae"})
    assert "Z-Image takes another VAE" in refusal(z_root, "--vae-weight", other)
    turbo = saved("turbo.safetensors", dit, **{"modelspec.architecture": "Z-Image-Turbo"})
    either = saved("either.safetensors", dit, **{"modelspec.architecture": "Z-Image"})
    assert locate(z_root, turbo).defaults.steps == locate(z_root, either).defaults.steps == 8


def test_turbo_is_not_sampled_as_the_base_model(z_copy, dit, refusal):
    config = z_copy / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"shift": 6.0}))
    turbo = saved("turbo.safetensors", dit, **{"modelspec.title": "Z Image Turbo"})
    assert "give --model-root z-image-turbo" in refusal(z_copy, "--dit-weight", turbo)


def peft_header(**config):
    return {"lora_adapter_metadata": json.dumps(config)}


@pytest.mark.parametrize("layer", ["transformer.{}", "diffusion_model.{}", "{}", "lora_unet_{}"])
@pytest.mark.parametrize(
    ("header", "scale"),
    [
        ({}, 1),
        (peft_header(**{"transformer.lora_alpha": 2, "text_encoder.lora_alpha": 64}), 0.5),
        (peft_header(lora_alpha=2, use_rslora=True), 1),
        (peft_header(**{"transformer.lora_alpha": 2, "transformer.alpha_pattern": {"feed_forward.w2": 8}}), 2),
        *(({name: "2"}, 0.5) for name in ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha", "LoRA_Alpha")),
        ({"transformer.lora_alpha": "2.0", "alpha": "2"}, 0.5),
        ({"ss_network_alpha": "None"}, 1),
        ({"alpha": "2", "lora_alpha": "8"}, None),
        ({"alpha": "nan"}, None),
    ],
)
def test_a_loras_alpha_in_its_header(layer, header, scale):
    checkpoint = ZImageCheckpoint(TINY_Z.arch, {})
    down, up = lora_pairs(diffusers_shapes(checkpoint), (MATRIX,))[MATRIX]
    name = layer.format(MATRIX.replace(".", "_") if layer.startswith("lora") else MATRIX)
    file = saved("lora.safetensors", {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, **header)
    if scale is None:
        with pytest.raises(InputError, match="state an alpha of"):
            read_lora(file, checkpoint.layer_table({}))
    else:
        (update,) = read_lora(file, checkpoint.layer_table({}))
        assert update.scale(len(down)) == scale
