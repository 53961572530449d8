"""Requests and pictures, on the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import QUICK, TINY, pixels

from hydit import HyditError, InputError, Pipeline, Request
from hydit.backends.checks import relative_error
from hydit.errors import NonFiniteError
from hydit.families.hunyuandit import DEFAULTS
from hydit.families.hunyuandit.conditioning import condition
from hydit.host.files import writing_behind
from hydit.pictures import read_settings
from hydit.pictures.png import Picture
from hydit.pipeline.generation import guided_denoiser
from hydit.request.table import DIFFUSION_SAMPLERS, MAX_SEED


@pytest.mark.parametrize("sampler", DIFFUSION_SAMPLERS)
def test_an_image_of_a_batch_is_the_single_run_of_its_seed(pipeline, sampler):
    options = {"size": (256, 272), "steps": 3, "sampler": sampler}
    batch = pipeline("a cat", seed=0, images=2, **options)
    assert torch.equal(batch.latents, pipeline("a cat", seed=0, images=2, **options).latents)
    assert relative_error(batch.latents[1], pipeline("a cat", seed=1, **options).latents[0]) < 1e-5
    assert relative_error(batch.latents[1], batch.latents[0]) > 0.1
    assert batch.pictures[1].image.size == (272, 256)


def test_a_saved_picture_can_be_made_again_from_its_settings(pipeline):
    picture = pipeline('猫 <b>"x"</b>\n', seed=-1, images=2, **QUICK).pictures[1]
    path = picture.save("out")
    settings = read_settings(path)
    assert (settings["backend"], settings["machine_generated"]) == ("torch", True)
    assert "Machine generated" in Image.open(path).info["Comment"]
    again = pipeline.generate(Request(**settings["request"])).pictures[0]
    assert abs(pixels(again.image) - pixels(Image.open(path))).max() <= 1


def test_seeds():
    assert len({Request("", seed=-1).resolve(DEFAULTS).seed for _ in range(5)}) > 1
    assert [job.seed for job in Request("", seed=MAX_SEED, images=2).resolve(DEFAULTS).singles()] == [MAX_SEED, 0]
    assert Request("", seed=5, images=3).after(2).seed == 11


def test_an_empty_negative_is_none_and_an_absent_one_is_the_default(pipeline):
    default, spelled, empty = (pipeline("a cat", negative=text, **QUICK) for text in (None, DEFAULTS.negative, ""))
    assert torch.equal(default.latents, spelled.latents)
    assert relative_error(empty.latents, default.latents) > 1e-2


def test_the_size_condition_has_width_before_height(pipeline, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "hydit.families.hunyuandit.conditioning.condition", lambda *given: seen.append(given[2]) or condition(*given)
    )
    guided_denoiser(pipeline.model, pipeline.resolve(Request("", size=(256, 320), size_cond=(800, 900))))
    assert seen[0].tolist() == [[800, 900, 320, 256, 0, 0]] * 2


def test_prompts_are_encoded_once(tiny_root):
    fresh = Pipeline(tiny_root, device="cpu")
    calls = []
    fresh.model.conditioner.encoders.t5.model.register_forward_hook(lambda *_: calls.append(1))
    for prompt in ("a cat", "a dog", "a cat"):
        fresh(prompt, **QUICK)
    assert len(calls) == 3  # The negative prompt, and two others.


def test_warnings(pipeline, caplog):
    pipeline("猫" * 100, **QUICK)
    assert "BERT reads only 77 of the 102 tokens" in caplog.text
    assert "mT5" not in caplog.text
    assert "Good ones: 1024x1024" in caplog.text
    assert [DEFAULTS.is_far(size) for size in ((1024, 1088), (720, 1280), (512, 512), (2048, 2048))] == [0, 0, 1, 1]


def test_a_nan_names_its_step(tiny_root):
    fresh = Pipeline(tiny_root, device="cpu")

    def spoil(done, total):
        if done == 2:
            fresh.model.denoiser.dit.blocks[1]["mlp.fc2.bias"][0] = torch.nan

    with pytest.raises(NonFiniteError, match=r"step 3 of 4 \(timestep 251\)"):
        fresh.generate(Request("a cat", size=(256, 256), steps=4), spoil)


def test_a_nan_in_the_vae_makes_no_picture(tiny_root):
    fresh = Pipeline(tiny_root, device="cpu")
    next(fresh.model.vae.parameters())[0] = torch.inf
    with pytest.raises(NonFiniteError, match="VAE"):
        fresh("a cat", **QUICK)


def test_encoders_of_another_model_are_refused(tiny_root):
    with pytest.raises(InputError, match="the --model-root that this DiT belongs to"):
        from hydit.families.hunyuandit.text_encoders import TextEncoders
        from hydit.models.locate import locate

        TextEncoders(locate(tiny_root), replace(TINY.arch, t5_dim=64), torch.device("cpu"), torch.float32)


def dot(seed):
    return Picture(Image.new("RGB", (1, 1)), {"request": {"seed": seed}})


@pytest.mark.parametrize("hard_links", [True, False])
def test_saving_never_overwrites(hard_links, monkeypatch):
    if not hard_links:
        monkeypatch.setattr("os.link", lambda *_: (_ for _ in ()).throw(PermissionError()))
    Path("9.png").mkdir()
    others = ["cat.png", "3.png", "11.PNG", "².png", "40.txt"]
    for name in others:
        Path(name).write_text("mine")
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda seed: dot(seed).save("."), range(24)))
    assert sorted(int(path.stem) for path in paths) == list(range(12, 36))
    assert [read_settings(path)["request"]["seed"] for path in paths] == list(range(24))
    assert all(Path(name).read_text() == "mine" for name in others)
    assert len(list(Path().iterdir())) == 30


def test_saving_overlaps_the_callers_work_and_reports_failure():
    carried_on = threading.Event()
    overlapped = []
    with writing_behind() as write:
        write(lambda: overlapped.append(dot(1).save("out") and carried_on.wait(5)))
        carried_on.set()
    assert overlapped == [True]
    with pytest.raises(OSError, match=r"0.png"), writing_behind() as write:
        write(dot(1).save, "out/0.png")


def test_running_out_of_memory_fails_one_request_with_advice(pipeline):
    def exhaust(done, total):
        raise torch.OutOfMemoryError

    with pytest.raises(HyditError, match=r"out of memory for 1 of 256x256.*fewer or smaller"):
        pipeline.generate(Request("a cat", **QUICK), exhaust)
    assert pipeline("a cat", **QUICK).latents.isfinite().all()


def test_previews_are_small_and_change_nothing(demo):
    previews = []
    request = {"size": (256, 512), "steps": 4, "seed": 1}
    watched = demo.generate(Request("a red circle on a blue background", **request), preview=previews.append)
    assert torch.equal(watched.latents, demo("a red circle on a blue background", **request).latents)
    assert {preview.size for preview in previews} == {(256, 128)}
    assert pixels(previews[-1]).mean(axis=(0, 1)).argmax() == 2


def test_sampling_does_not_wait_for_the_record_of_use(pipeline, monkeypatch):
    sampled = threading.Event()
    records = []

    def slow_disk(batches, size):
        records.append((batches, size, sampled.wait(20)))

    monkeypatch.setattr(pipeline.backend, "record_use", slow_disk)
    pipeline.generate(Request("a cat", **QUICK), lambda done, total: sampled.set())
    assert records == [([2], (256, 256), True)]


def test_the_prompt_is_pooled_by_a_kernel_that_repeats(pipeline, cudnn_for_single_queries):
    pipeline("a cat", size=(256, 256), steps=1)
    assert cudnn_for_single_queries == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
