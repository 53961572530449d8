"""--models-dir: a DiT by its name, the files that go with it, its release, and the list of what can run."""

import io
import json
import shutil
import socket
from pathlib import Path

import httpx
import pytest
import torch
from comfyui_files import make_comfyui, save, states_of
from PIL import Image
from stream_models import KREA, QWEN
from support import QUICK, QUICK_FLAGS, hydit, load_file, packed_file
from z_models import save_z_lora

from hydit import InputError, Pipeline
from hydit.host.links import real_path
from hydit.models.locate import locate
from hydit.pictures import read_settings

TURBO = "z_image_turbo_bf16"


def tree(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def listed(capsys, *flags):
    capsys.readouterr()
    assert hydit("models", "--json", *flags) == 0
    return {row["name"]: (row["family"], row["lacks"]) for row in json.loads(capsys.readouterr().out)}


def parts_of(files):
    return [real_path(paths[1]).name for paths in (files.parts().text_encoders, files.parts().vae)]


@pytest.mark.wine
def test_one_name_draws_with_a_lora_from_a_sub_folder_offline_and_the_folder_stays(z_comfyui, z_pipeline, monkeypatch):
    lora = save_z_lora(z_comfyui / "loras/styles/Ink.safetensors")
    before = tree(z_comfyui.parent)
    monkeypatch.setattr(socket.socket, "connect", None)
    flags = ("--models-dir", z_comfyui, "--model-root", TURBO, "--prompt", "a fox <lora:ink:0.8>")
    assert hydit("sample", *flags, *QUICK_FLAGS) == 0
    expected = z_pipeline("a fox", **QUICK, loras=[(lora, 0.8)]).pictures[0].image
    assert Image.open("results/0.png").tobytes() == expected.tobytes()
    assert read_settings("results/0.png")["model"] == f"{TURBO}.safetensors"

    assert hydit("sample", "--from", "results/0.png", "--device", "cpu") == 0
    assert Image.open("results/1.png").tobytes() == expected.tobytes()
    assert tree(z_comfyui.parent) == before
    assert max(path.lstat().st_size for path in Path("ckpts").rglob("*.safetensors/*/*.safetensors")) < 1000


@pytest.mark.parametrize(("name", "file"), [(KREA, "krea2_turbo_bf16"), (QWEN, "qwen_image_2.1_bf16")])
def test_the_other_families_alone_draw_their_folders_pictures(name, file, small_model):
    small = small_model(name)
    models = make_comfyui("ComfyUI", small.root)
    alone = Pipeline(models / f"diffusion_models/{file}.safetensors", device="cpu")
    if name == KREA:  # Its random tokenizer has a piece for the system prompt, which ComfyUI's has not.
        alone.model.conditioner.tokenizer = small.pipeline.model.conditioner.tokenizer
    options = {**QUICK, "shift": 2.0, "steps": 1}
    assert alone("a fox", **options).pictures[0].image == small.pipeline("a fox", **options).pictures[0].image
    assert alone.config.defaults.steps == small.pipeline.config.defaults.steps


def test_every_way_to_name_the_dit_and_the_folder(z_comfyui, monkeypatch):
    dit = z_comfyui / f"diffusion_models/{TURBO}.safetensors"
    expected = locate(dit).root
    assert locate(dit_weight=dit).root == locate(dit_weight=TURBO, models_dirs=z_comfyui.parent).root == expected
    monkeypatch.setenv("HYDIT_MODELS_DIR", str(z_comfyui))
    assert locate(f"{TURBO.upper()}.safetensors").root == expected
    assert hydit("sample", *QUICK_FLAGS) == 0
    assert read_settings("results/0.png")["model"] == dit.name
    with pytest.raises(InputError, match="has no folder such as diffusion_models"):
        locate(TURBO, models_dirs="results")


def test_forges_folders_two_folders_and_a_file_that_packs_all_three(z_comfyui, z_root):
    for ours, forges in (("text_encoders", "text_encoder"), ("vae", "VAE")):
        shutil.move(z_comfyui / ours, Path("Forge/models", forges))
    assert parts_of(locate(TURBO, models_dirs=[z_comfyui, "Forge"])) == ["qwen_3_4b.safetensors", "ae.safetensors"]

    prefixes = ("model.diffusion_model.", "text_encoders.qwen3_4b.transformer.", "vae.")
    parts = zip(prefixes, states_of(z_root), strict=True)
    state = {prefix + name: tensor for prefix, part in parts for name, tensor in part.items()}
    save(state, "Forge/models/Stable-diffusion/z/all.safetensors")
    pipeline = Pipeline("z/all", models_dirs=[z_comfyui, "Forge"], release="z-image-turbo", device="cpu")
    assert parts_of(pipeline.config.files) == ["all.safetensors"] * 2
    assert pipeline("a fox", **QUICK).latents.isfinite().all()


def test_an_encoder_and_a_vae_are_chosen_by_their_tensors_and_then_by_their_names(z_comfyui, small_model):
    encoder = z_comfyui / "text_encoders/qwen_3_4b.safetensors"
    state = load_file(encoder)
    gemma = state | {"model.layers.0.pre_feedforward_layernorm.weight": torch.ones(64)}
    save(gemma, encoder.with_name("gemma.safetensors"))
    save(states_of(small_model(QWEN).root)[1], encoder.with_name("qwen3vl.safetensors"))
    save(state | {"spare": torch.ones(9999)}, encoder.with_name("qwen_3_4b_abliterated.safetensors"))
    fp8 = {name: one.to(torch.float8_e4m3fn) if one.ndim == 2 else one for name, one in state.items()}
    save(fp8, encoder.with_name("qwen_3_4b_fp8_mixed.safetensors"))
    shutil.copy(z_comfyui / "vae/ae.safetensors", z_comfyui / "vae/sd3.5_vae.safetensors")
    (z_comfyui / "vae/ae.safetensors").rename(z_comfyui / "vae/mine.safetensors")
    assert parts_of(locate(TURBO, models_dirs=z_comfyui)) == [encoder.name, "mine.safetensors"]

    encoder.unlink()
    encoder.with_name("qwen_3_4b_fp8_mixed.safetensors").rename(encoder.with_name("other.safetensors"))
    with pytest.raises(InputError, match=r"a choice of a text encoder among other\S+, qwen_3_4b_abliterated\S+ \("):
        locate(TURBO, models_dirs=z_comfyui)
    assert parts_of(locate(TURBO, text_encoder_weight="other", models_dirs=z_comfyui))[0] == "other.safetensors"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_an_unknown_release_is_asked_for_once_and_again_when_the_file_changes(z_comfyui, capsys, monkeypatch):
    dit = (z_comfyui / f"diffusion_models/{TURBO}.safetensors").rename(
        z_comfyui / "diffusion_models/de-turbo.safetensors"
    )
    command = ("sample", "--models-dir", z_comfyui, "--model-root", "de-turbo", *QUICK_FLAGS)
    assert hydit(*command) == 2
    assert "Give --release z-image-turbo or z-image, once" in capsys.readouterr().err
    assert list(listed(capsys, "--models-dir", z_comfyui)) == ["de-turbo as z-image-turbo", "de-turbo as z-image"]

    monkeypatch.setattr("sys.stdin", Terminal("2\n"))
    assert hydit(*command) == hydit(*command) == 0
    assert capsys.readouterr().err.count("Is de-turbo.safetensors sampled as") == 1
    made = read_settings("results/1.png")
    assert (made["model"], made["request"]["guidance"], made["shift"]) == ("de-turbo.safetensors as z-image", 5, 6)
    assert locate("de-turbo as z-image-turbo", models_dirs=z_comfyui).defaults.steps == 8
    assert locate(dit).defaults.steps == 50
    assert locate(dit, release="z-image-turbo").defaults.steps == locate(dit).defaults.steps == 8

    save(load_file(dit), dit, comment="another merge")
    assert hydit(*command) == hydit(*command, "--release", "krea-2-raw") == 2


@pytest.mark.parametrize(
    ("name", "steps"),
    [("z_image_bf16", 50), ("z-image-Q4_K_M", 50), ("Z-Image-Turbo_fp8_e4m3fn_scaled", 8), ("z_image", None)],
)
def test_only_a_releases_own_name_tells_it(name, steps, z_comfyui):
    dit = z_comfyui / f"diffusion_models/{TURBO}.safetensors"
    dit = dit.rename(dit.with_stem(name))
    if steps:
        assert locate(dit).defaults.steps == steps
    else:
        with pytest.raises(InputError, match="nothing in it says of which release"):
            locate(dit)


def test_the_command_and_the_api_list_what_can_run_and_what_each_lacks(
    z_comfyui, z_root, small_model, tiny_root, start_site, capsys
):
    save(states_of(small_model(KREA).root)[0], z_comfyui / "unet/new/krea2_turbo_int8.safetensors")
    save({"model.diffusion_model.input_blocks.0.0.weight": torch.ones(1)}, z_comfyui / "checkpoints/sdxl.safetensors")
    packed_file(tiny_root, z_comfyui / "checkpoints/hunyuan.safetensors", without="vae.")
    (z_comfyui / "checkpoints/empty.safetensors").touch()
    shutil.rmtree(shutil.copytree(z_root, Path("ckpts/half")) / "vae")
    lacking = [
        "a text encoder, such as text_encoders/qwen3vl_4b.safetensors",
        "a VAE, such as vae/qwen_image_vae.safetensors",
    ]
    expected = {
        "half": ("Z-Image", ["vae"]),
        "hunyuan": ("HunyuanDiT", ["vae"]),
        "new/krea2_turbo_int8": (KREA, lacking),
        TURBO: ("Z-Image", []),
    }
    assert listed(capsys, "--models-dir", z_comfyui) == expected
    assert hydit("models", "--models-dir", z_comfyui) == 0
    assert f"Krea 2\n  new/krea2_turbo_int8  lacks {'; '.join(lacking)}\n" in capsys.readouterr().out

    site = start_site(language=None, device="cpu", models_dirs=z_comfyui)
    reply = httpx.get(f"{site.url}/v1/models", timeout=60).json()
    offered = {row["id"]: (row["family"], row.get("lacks", [])) for row in reply["data"][1:] + reply["unavailable"]}
    assert offered == expected
    body = {"model": TURBO, "prompt": "a fox", "size": "256x256", "steps": 1}
    assert httpx.post(f"{site.url}/v1/images/generations", json=body, timeout=60).json()["model"] == TURBO


def test_a_model_in_hugging_faces_cache_is_used_from_there(z_root, z_pipeline, capsys, monkeypatch, tmp_path):
    repository = tmp_path / "hub/models--Tongyi-MAI--Z-Image-Turbo"
    snapshot = shutil.copytree(
        z_root, repository / "snapshots" / ("1" * 40), ignore=shutil.ignore_patterns("hydit.json")
    )
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    before = tree(repository)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(socket.socket, "connect", None)
    assert hydit("sample", "--model-root", "z-image-turbo", "--prompt", "a fox", *QUICK_FLAGS) == 0
    assert Image.open("results/0.png").tobytes() == z_pipeline("a fox", **QUICK).pictures[0].image.tobytes()
    assert listed(capsys) == {read_settings("results/0.png")["model"]: ("Z-Image", [])}
    vae = shutil.copy(snapshot / "vae/diffusion_pytorch_model.safetensors", "vae.safetensors")
    assert locate("z-image-turbo", vae_weight=vae).name == "Tongyi-MAI/Z-Image-Turbo"
    assert tree(repository) == before
