"""Z-Image through each command and each server, on the CPU."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import httpx
import pytest
from PIL import Image
from support import QUICK, QUICK_FLAGS, decoded, hydit, pixels, post
from z_models import save_z_lora

from hydit.pictures import read_settings


@pytest.fixture(scope="module")
def expected(z_pipeline):
    return pixels(z_pipeline("a fox", **QUICK).pictures[0].image)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--precision", "fp16"), "the precision fp16, since its activations overflow there; use one of bf16, int8"),
        (("--precision", "fp8"), "the precision fp8, since int8 is nearer"),
        (("--sampler", "ddpm"), "does not take the sampler ddpm; use one of euler"),
        (("--cache-interval", 3), "does not take cache_interval"),
        (("--beta-end", 0.02), "noise schedule has no beta_end"),
        (("--shift", 0), "the shift is 0"),
        (("--precision", "int8", "--scales", "a.safetensors"), "takes no --scales"),
    ],
)
def test_what_it_lacks_is_refused_by_name(flags, message, z_root, capsys):
    assert hydit("sample", "--model-root", z_root, *QUICK_FLAGS, *flags) == 2
    assert message in capsys.readouterr().err


def test_int8_needs_no_calibration(z_root, capsys):
    assert hydit("sample", "--model-root", z_root, *QUICK_FLAGS, "--precision", "int8") == 0
    assert read_settings("results/0.png")["precision"] == "int8"
    assert not Path("ckpts/engines/scales").exists()
    assert hydit("calibrate", "--model-root", z_root) == 2
    assert "needs no calibration" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [(), pytest.param(("--workers", 1), marks=pytest.mark.slow)], ids=["here", "ray"])
def test_a_batch_and_its_resumption(workers, z_root, expected):
    save_z_lora(Path("style.safetensors"))
    Path("rows.csv").write_text("prompt,lora,seed\na fox,,42\na fox,style.safetensors,42\n")
    command = ("batch", "rows.csv", "--model-root", z_root, "--results-dir", "out", *QUICK_FLAGS, *workers)
    assert hydit(*command) == 0
    made = {path: path.stat().st_mtime_ns for path in Path("out").glob("*.png")}
    assert sorted(abs(pixels(Image.open(path)) - expected).max() <= 1 for path in made) == [False, True]
    assert hydit(*command) == 0
    assert made == {path: path.stat().st_mtime_ns for path in Path("out").glob("*.png")}


@pytest.mark.slow
def test_verify_tune_and_bench(z_root, capsys):
    Path("prompts.txt").write_text("a fox\n")
    model = ("--model-root", z_root, "--device", "cpu")
    drawing = (*model, "--image-size", 256, "--prompts", "prompts.txt")
    assert hydit("verify", *drawing, "--infer-steps", 2, "--precision", "int8", "--layers") == 0
    assert "every stage is within its limit" in capsys.readouterr().out

    assert hydit("tune", *drawing, "--infer-steps", 12, "--min-psnr", 5, "--try-precisions") == 0
    assert " 10 " in capsys.readouterr().out
    assert hydit("sample", *model, "--image-size", 256, "--infer-steps", 1, "--preset", "tuned") == 0
    capsys.readouterr()

    rows = ("--rows", "torch", "diffusers", "--cases", "256x256@2", "--repeats", 1, "--json")
    assert hydit("bench", *model, *rows) == 0
    assert [row["row"] for row in json.loads(capsys.readouterr().out)["rows"]] == ["torch", "diffusers, eager"]


@pytest.mark.slow
def test_export_needs_no_weights():
    assert hydit("export", "graphs", "--model-root", "z-image-turbo", "--precision", "int8") == 0
    assert {path.stem for path in Path("graphs").iterdir()} == {"decode", "matmul", "matmul-2", "matmul-3"}


@pytest.mark.slow
@pytest.mark.tensorrt
def test_build_needs_no_weights_and_covers_every_prompt(capsys):
    assert hydit("build", "--model-root", "z-image-turbo", "--trt-vae", "torch") == 0
    profiles = "batch 1-8 x tokens 384-17312, fixed 2x4224, fixed 2x4608, fixed 1x4224, fixed 1x4608"
    assert capsys.readouterr().out.strip().endswith(profiles)


def test_one_server_changes_between_families_and_frees_the_last(start_site, z_root, expected):
    shutil.copytree(z_root, "ckpts/small-z")
    site = start_site(language=None)
    pipeline = site.service.workers.pipeline
    assert "small-z" in [model["id"] for model in httpx.get(f"{site.url}/v1/models").json()["data"]]

    def parts():
        return [
            weakref.ref(part) for part in (pipeline.model.denoiser.dit, pipeline.model.conditioner, pipeline.model.vae)
        ]

    first = parts()
    reply = post(
        site.url, model="small-z", prompt="a fox", steps=2, size="256x256", seed=42, response_format="b64_json"
    )
    assert (decoded(reply.json()["data"][0]["b64_json"]) == expected).all()
    second = parts()
    assert post(site.url, model="small-z", sampler="ddpm").status_code == 400
    assert post(site.url).status_code == 200
    gc.collect()
    assert [part() for part in first + second] == [None] * 6
