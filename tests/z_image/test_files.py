"""The files that people have: ComfyUI's three, in every precision, and which of the two models they are."""

import json
import re
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from comfyui_files import save
from PIL import Image
from safetensors.torch import load_file
from support import QUICK, QUICK_FLAGS, hydit, with_ldm_names
from z_models import comfyui_dit, stock_pipeline

from hydit import InputError, Pipeline
from hydit.backends.checks import relative_error
from hydit.catalog.configs import Card
from hydit.models.locate import locate
from hydit.weights.checkpoint import dit_digest, read_checkpoint


@pytest.fixture(scope="module")
def states(z_root):
    """The three parts, under ComfyUI's names."""
    stock = stock_pipeline(z_root, dtype=torch.bfloat16)
    encoder = {f"model.{name}": tensor for name, tensor in stock.text_encoder.state_dict().items()}
    return {
        "dit": comfyui_dit(stock.transformer),
        "text_encoder": encoder,
        "vae": with_ldm_names(stock.vae.state_dict()),
    }


def latents(root, **files):
    return Pipeline(root, device="cpu", **files)("a fox", **QUICK).latents


def is_large(name, tensor):
    return tensor.ndim == 2 and "layers." in name and tensor.shape[1] % 32 == 0


def test_comfyuis_three_files_need_only_the_configs_of_the_folder(states, z_copy, z_pipeline):
    for path in [*z_copy.rglob("*.safetensors"), *z_copy.rglob("*.index.json")]:
        path.unlink()
    flags = [
        word for part in states for word in (f"--{part.replace('_', '-')}-weight", save(states[part], f"{part}.sft"))
    ]
    assert hydit("sample", "--model-root", z_copy, *flags, "--prompt", "a fox", *QUICK_FLAGS) == 0
    expected = z_pipeline("a fox", **QUICK).pictures[0]
    assert Image.open("results/0.png").tobytes() == expected.image.tobytes()
    assert dit_digest(read_checkpoint(Path("dit.sft"))) == dit_digest(z_pipeline.config.files.read_checkpoint())
    assert hydit("sample", "--from", "results/0.png", "--device", "cpu") == 0
    assert Image.open("results/1.png").tobytes() == expected.image.tobytes()


def test_one_file_that_packs_all_three_can_be_given_to_each_flag(states, z_root, z_pipeline):
    prefixes = {"dit": "model.diffusion_model.", "text_encoder": "text_encoders.qwen3_4b.transformer.", "vae": "vae."}
    state = {prefixes[part] + name: tensor for part in states for name, tensor in states[part].items()}
    path = save(state, "all.safetensors")
    ours = Pipeline(z_root, device="cpu", dit_weight=path, text_encoder_weight=path, vae_weight=path)
    assert ours("a fox", **QUICK).pictures[0].image == z_pipeline("a fox", **QUICK).pictures[0].image


def scaled_fp8(name, weight):
    scale = weight.float().abs().max() / 448
    stored = (weight / scale).to(torch.float8_e4m3fn)
    return {name: stored, f"{name}_scale": scale}, {"format": "float8_e4m3fn"}


def comfyui_int8(name, weight, **rotation):
    from comfy_kitchen.tensor import TensorWiseINT8Layout

    stored, described = TensorWiseINT8Layout.quantize(weight.float(), per_channel=True, **rotation)
    return {name: stored, f"{name}_scale": described.scale}, {"format": "int8_tensorwise", **rotation}


def rotated_int8(name, weight):
    return comfyui_int8(name, weight, convrot=True, convrot_groupsize=16)


@pytest.mark.parametrize("part", ["dit", "text_encoder"])
@pytest.mark.parametrize(
    ("quantize", "in_header", "limit"),
    [(scaled_fp8, True, 0.1), (comfyui_int8, False, 0.03), (rotated_int8, False, 0.03), (rotated_int8, True, 0.03)],
)
def test_comfyuis_quantised_files(part, quantize, in_header, limit, states, z_root, z_pipeline):
    state = dict(states[part])
    formats = {}
    for name, tensor in states[part].items():
        if is_large(name, tensor):
            stored, formats[name.removesuffix(".weight")] = quantize(name, tensor)
            state |= stored
    header = {"_quantization_metadata": json.dumps({"layers": formats})} if in_header else {}
    for layer, form in {} if in_header else formats.items():
        state[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(form).encode()), dtype=torch.uint8)
    ours = latents(z_root, **{f"{part}_weight": save(state, "quantised.safetensors", **header)})
    assert 0 < relative_error(ours, z_pipeline("a fox", **QUICK).latents) < limit


def save_gguf(state, path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    for name, tensor in state.items():
        values = tensor.float().numpy()
        if is_large(name, tensor) or ".ffn_up" in name:
            if "w2" in name:  # ComfyUI's converter reshapes some, and says so.
                writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
                values = values.reshape(-1, 256)
            kind = gguf.GGMLQuantizationType.Q8_0
        else:
            kind = gguf.GGMLQuantizationType.BF16 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(values[0] if "pad_token" in name else values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def test_gguf_files_of_the_dit_and_of_llama_cpp(states, z_root, z_pipeline):
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3)
    encoder = {table.get_name(name, (".weight",)): tensor for name, tensor in states["text_encoder"].items()}
    dit = save_gguf(states["dit"], "dit.gguf", "lumina2")
    ours = latents(z_root, dit_weight=dit, text_encoder_weight=save_gguf(encoder, "qwen.gguf", "qwen3"))
    assert 0 < relative_error(ours, z_pipeline("a fox", **QUICK).latents) < 0.02

    dit.write_bytes(dit.read_bytes()[:-5000])
    with pytest.raises(InputError, match=r"cannot read .*dit\.gguf as a checkpoint"):
        latents(z_root, dit_weight=dit)


def test_a_file_in_the_wrong_place_is_refused_by_its_name(states, z_root, tiny_root, capsys):
    files = {part: save(state, f"{part}/{part}.safetensors") for part, state in states.items()}
    unknown = {"layers.0.attention.out.weight": torch.zeros(384, 384, dtype=torch.int8)}
    cases = {
        "is a Z-Image, and lacks a text encoder": ("--model-root", files["dit"]),
        "is a Z-Image, and": ("--model-root", tiny_root, "--dit-weight", files["dit"]),
        "is a HunyuanDiT, and": ("--model-root", z_root, "--dit-weight", tiny_root),
        "vae.safetensors is not the text encoder": ("--model-root", z_root, "--text-encoder-weight", files["vae"]),
        "lack": ("--model-root", z_root, "--vae-weight", files["text_encoder"]),
        "give a .safetensors or .gguf file": ("--model-root", z_root, "--vae-weight", "absent.safetensors"),
        "has two text encoders": ("--model-root", tiny_root, "--text-encoder-weight", files["text_encoder"]),
        "quantised to int8": ("--model-root", z_root, "--dit-weight", save(states["dit"] | unknown, "int.safetensors")),
    }
    for message, flags in cases.items():
        assert hydit("sample", *flags, *QUICK_FLAGS) == 2
        assert message in capsys.readouterr().err


def set_shift(root, shift):
    path = root / "scheduler/scheduler_config.json"
    path.write_text(re.sub(r'"shift": [0-9.]+', f'"shift": {shift}', path.read_text()))


def choices(files):
    schedule = files.schedule(files.read_checkpoint(), {})
    return files.defaults.steps, files.defaults.guidance, schedule.shift


def test_configs_or_the_catalogue_tell_turbo_from_the_base_model_and_nothing_is_guessed(z_root, z_copy, states):
    bare = save(states["dit"], "my_turbo_mix.safetensors")
    set_shift(z_copy, 6.0)
    assert choices(locate(z_root)) == choices(locate(z_root, bare)) == (8, 1, 3)
    assert choices(locate(z_copy)) == choices(locate(z_copy, bare)) == choices(locate(z_root, z_copy)) == (50, 5, 6)

    set_shift(z_copy, 4.0)
    with pytest.raises(InputError, match="nothing says whether it is Turbo or the base model"):
        choices(locate(z_copy))
    Card(defaults={"steps": 20, "guidance": 2.5}).write(z_copy)
    assert choices(locate(z_copy)) == (20, 2.5, 4)

    Card(repository="Tongyi-MAI/Z-Image").write(z_copy)
    assert choices(locate(z_copy)) == (50, 5, 4)

    shutil.rmtree(z_copy / "scheduler")
    with pytest.raises(InputError, match="has no scheduler to say"):
        choices(locate(z_copy))


def test_a_config_that_no_tensor_shows_is_refused(z_copy):
    path = z_copy / "transformer/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rope_theta": 10000.0}))
    with pytest.raises(InputError, match="sets rope_theta 10000"):
        Pipeline(z_copy, device="cpu")


def test_a_dit_that_lacks_one_of_three_projections_is_refused(z_copy):
    for shard in (z_copy / "transformer").glob("*.safetensors"):
        save({name: tensor for name, tensor in load_file(shard).items() if "1.attention.to_k" not in name}, "shard")
        Path("shard").replace(shard)
    (index,) = (z_copy / "transformer").glob("*.index.json")
    index.write_text("".join(line for line in index.open() if "1.attention.to_k" not in line))
    with pytest.raises(InputError, match=r"wrong shape for layers\.1\.attention\.qkv"):
        Pipeline(z_copy, device="cpu")
