"""AUTOMATIC1111's `parameters` and ComfyUI's graph in --from and in `hydit info`, and that command's other ways."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from adapter_files import save_lora
from comfyui_files import WORKFLOW, save_workflow
from PIL import ExifTags, Image, PngImagePlugin
from support import QUICK, QUICK_FLAGS, hydit
from z_models import save_z_lora

from hydit import Request
from hydit.pictures import read_settings
from hydit.request.foreign import ForeignRecipe

TEXT = (
    "a (red:1.2) circle, (shiny)\r\n<lora:ink:0.5> <lora:absent:1>\r\nNegative prompt: green\r\n"
    "Steps: 3, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 2.5, Seed: 31337, Size: 390x256, "
    'Model hash: 31e35c80fc, Model: sd_xl_base_1.0, Clip skip: 2, Lora hashes: "ink: 1a, absent: 2b", Version: v1.10.1'
)
UNFOLLOWED = "(shiny); Model: sd_xl_base_1.0; Clip skip: 2; Size: 390x256; <lora:absent:1>."


def save_foreign(name, text=TEXT):
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", text)
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + text.encode("utf-16-be")
    Image.new("RGB", (8, 8)).save(name, **({"pnginfo": info} if name.endswith("png") else {"exif": exif}))
    return name


@pytest.mark.parametrize("name", ["theirs.png", "theirs.jpg", "theirs.webp"])
def test_from_follows_what_it_can_and_names_the_rest(name, demo, capsys):
    save_lora(Path("ckpts/t2i/lora/ink"), demo.config.checkpoint.arch)
    assert hydit("sample", "--demo", "--device", "cpu", "--from", save_foreign(name), "--steps", 2) == 0
    assert f"Not followed: {UNFOLLOWED}" in capsys.readouterr().err
    expected = {"prompt": "a (red:1.2) circle, (shiny)", "negative": "green", "steps": 2, "sampler": "dpmms_karras"}
    expected |= {"guidance": 2.5, "seed": 31337, "size": [256, 384], "loras": [["ink", 0.5]]}
    assert read_settings("results/0.png")["request"].items() >= expected.items()


def test_a_sampler_that_the_family_lacks_is_named(z_root, capsys):
    assert hydit("sample", "--model-root", z_root, "--from", save_foreign("theirs.png"), *QUICK_FLAGS) == 0
    assert "Schedule type: Karras" in capsys.readouterr().err
    assert read_settings("results/0.png")["request"]["sampler"] == "dpmms"
    assert (
        hydit(
            "sample", "--model-root", z_root, "--from", save_foreign("a.png", "Steps: 2, Sampler: DDIM"), *QUICK_FLAGS
        )
        == 0
    )
    assert "Sampler: DDIM" in capsys.readouterr().err


def test_hires_values_out_of_range_and_texts_of_other_kinds():
    recipe = ForeignRecipe.parse("Steps: 900, Sampler: LMS, Seed: x, Denoising strength: 0.4, Hires upscale: 2")
    assert (recipe.request.hires, recipe.request.hires_strength) == (2, 0.4)
    assert recipe.unfollowed == ("Steps: 900", "Sampler: LMS", "Seed: x")
    assert ForeignRecipe.parse('{"sui_image_params": {"steps": 20}}') is None


def test_info_takes_many_files_of_every_kind(capsys):
    assert hydit("sample", "--demo", *QUICK_FLAGS, "--sweep", "seed=1,2") == 0
    files = ["results/0.png", "absent.png", "results/sweep-0.png", save_foreign("theirs.png")]
    capsys.readouterr()
    assert hydit("info", "--json", *files) == 2
    said = capsys.readouterr()
    ours, sheet, theirs = map(json.loads, said.out.splitlines())
    assert (ours["file"], ours["request"]["seed"], theirs["request"]["seed"]) == (str(Path(files[0])), 1, 31337)
    assert "Clip skip: 2" in theirs["not_followed"] and "sweep" in sheet["sheet"]
    assert said.err == "error: there is no picture at absent.png\n"
    assert hydit("info", *files[2:]) == 0
    assert hydit("sample", "--from", files[2]) == 2
    assert "is the sheet of a sweep" in capsys.readouterr().err


def test_a_reader_that_leaves_early_causes_no_message():
    command = [sys.executable, "-m", "hydit", "info", *[save_foreign("theirs.png")] * 1000]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().split() == [b"file", b"theirs.png"]
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_forges_shift_template_and_two_strengths():
    facts = "Steps: 8, Sampler: Res Multistep, Schedule type: Beta, Shift: 4.5, Seed: 1"
    for templates in (', Template: "a {fox|dog}"', "\nTemplate: a {fox|dog}\nNegative Template: __bad__"):
        recipe = ForeignRecipe.parse(f"a fox <lora:ink:0.5:0.7> <lora:oil:1:1>\n{facts}{templates}")
        options = {"sampler": "res_multistep", "spacing": "beta", "loras": [("ink", 0.7), ("oil", 1)]}
        assert recipe.request == Request("a fox", negative="", steps=8, shift=4.5, seed=1, **options)
        assert (recipe.facts["Template"], recipe.unfollowed) == ("a {fox|dog}", ("ink at 0.5 on the text encoder",))


def test_hydits_own_parameters_have_the_shift_and_bare_names(z_pipeline):
    picture = z_pipeline("a fox", loras=[(save_z_lora(Path("ink.safetensors")), 0.5)], **QUICK).pictures[0]
    recipe = ForeignRecipe.parse(Image.open(picture.save("results")).text["parameters"])
    assert (recipe.request.loras, recipe.request.shift) == ((("ink", 0.5),), 3)


def test_from_draws_comfyuis_picture_with_its_own_model_and_lora(z_comfyui, capsys):
    save_z_lora(z_comfyui / "loras/styles/ink.safetensors")
    assert hydit("sample", "--models-dir", z_comfyui, "--from", save_workflow(WORKFLOW), "--device", "cpu") == 0
    assert "Not followed" not in capsys.readouterr().err
    made = read_settings("results/0.png")
    expected = {"prompt": "a heron", "negative": "", "steps": 2, "guidance": 1, "sampler": "res_multistep", "seed": 7}
    expected |= {"size": [256, 288], "shift": 4, "spacing": "auto", "loras": [["ink", 0.8]]}
    assert made["request"].items() >= expected.items()
    assert made["model"] == "z_image_turbo_bf16.safetensors"


def test_a_custom_sampler_a_second_pass_and_nodes_that_hydit_lacks(capsys):
    parts = {"noise": ["noise", 0], "guider": ["guider", 0], "sampler": ["select", 0], "sigmas": ["sigmas", 0]}
    nodes = {"second": ("KSampler", WORKFLOW["sampler"][1] | {"latent_image": ["larger", 0], "steps": 9})} | WORKFLOW
    nodes |= {
        "sampler": ("SamplerCustomAdvanced", {**parts, "latent_image": ["latent", 0]}),
        "noise": ("RandomNoise", {"noise_seed": 5}),
        "guider": ("CFGGuider", {"model": ["shift", 0], "positive": ["text", 0], "negative": ["zero", 0], "cfg": 4}),
        "select": ("KSamplerSelect", {"sampler_name": "dpmpp_2m_sde"}),
        "sigmas": ("BasicScheduler", {"scheduler": "beta", "steps": ["steps", 0], "denoise": 1.0}),
        "larger": ("LatentUpscaleBy", {"samples": ["sampler", 0]}),
    }
    assert hydit("info", "--json", save_workflow(nodes)) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["request"].items() >= {"steps": 2, "seed": 5, "guidance": 4, "spacing": "beta", "shift": 4}.items()
    assert {"Sampler: dpmpp_2m_sde", "the node KSampler", "the node LatentUpscaleBy"} < set(found["not_followed"])


def test_a_graph_that_tells_nothing_or_runs_in_a_circle(capsys):
    assert hydit("info", save_workflow({"1": ("LoadImage", {"image": "a.png"})})) == 2
    assert "is ComfyUI's, and hydit finds no KSampler" in capsys.readouterr().err
    circle = {"steps": ("PrimitiveInt", {"value": ["steps", 0]}), "lora": ("Other", {"model": ["shift", 0]})}
    assert hydit("info", save_workflow(WORKFLOW | circle | {"words": ("Rewriter", {})})) == 0
    assert "Prompt: computed by a node" in capsys.readouterr().out
