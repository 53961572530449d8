"""Qwen-Image 1 and its editors against stock diffusers, in float32, on a small folder that diffusers saved."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from adapter_files import photo
from comfyui_files import make_comfyui, save, states_of
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from stream_models import QWEN_1, checkpoint_of, stock_picture, stock_pipeline
from support import pixels
from z_models import diffusers_shapes, levels, lora_pairs

import hydit
from hydit import InputError, Pipeline
from hydit.backends import loaded_dit
from hydit.backends.memory_plan import MemoryPlanner, Workload
from hydit.components.memory import HostMemory
from hydit.families import qwen_image_1
from hydit.families.qwen_image_1 import EDIT_PIPELINE, FAMILY, ZERO_COND_T
from hydit.models.locate import locate
from hydit.request.settings import Pieces, Settings
from hydit.sampling.flow import FlowSampler
from hydit.stages.stage import StepShape

GUIDED = {"guidance": 3.0, "steps": 2}


@pytest.fixture(scope="module")
def model(small_model):
    return small_model(QWEN_1)


@pytest.fixture(autouse=True)
def small_references(monkeypatch):
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 256**2)


def as_release(root, pipeline="QwenImagePipeline"):
    """Return a copy of Edit-2511's folder with another class of pipeline, and without `zero_cond_t`."""
    copy = Path(shutil.copytree(root, pipeline))
    for name, change in {
        "model_index.json": {"_class_name": pipeline},
        "transformer/config.json": {"zero_cond_t": False},
    }.items():
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | change))
    return copy


def picture(pipeline, prompt, **options):
    return pixels(pipeline(prompt, **(GUIDED | options)).pictures[0].image)


def test_a_seed_gives_the_stock_picture_on_an_odd_grid_and_a_long_prompt_is_cut(model):
    root = as_release(model.root)
    pipeline = Pipeline(root, device="cpu")
    stock = stock_pipeline(QWEN_1, root)
    prompt = "a red fox in the snow, " * 20
    options = {"size": (272, 256), **GUIDED}
    expected = stock_picture(stock, prompt, 43, negative_prompt="blur", **options)
    assert levels(pixels(pipeline(prompt, negative="blur", images=2, **options).pictures[1].image), expected) <= 2
    assert levels(picture(pipeline, prompt, negative="blur", seed=43, size=(272, 256), guidance=1), expected) > 4
    accelerated = stock_picture(hydit.accelerate(stock, "torch"), prompt, 43, negative_prompt="blur", **options)
    assert levels(accelerated, expected) <= 2
    with pytest.raises(InputError, match="but for its editors, does not take edit"):
        pipeline("a fox", edit=[photo()])


def test_each_editor_gives_its_own_stock_picture(model):
    older = as_release(model.root, EDIT_PIPELINE)
    photos = [photo(300, 500), photo(256, 256)]
    results = []
    for root, pipeline in ((model.root, model.pipeline), (older, Pipeline(older, device="cpu"))):
        stock = stock_pipeline(QWEN_1, root, kind=EDIT_PIPELINE)
        results.append(stock_picture(stock, "make it red", image=photos, negative_prompt="", **GUIDED))
        assert levels(picture(pipeline, "make it red", edit=photos), results[-1]) <= 2
    assert levels(*results) > 4


def test_accelerate_edits_one_photo_reads_the_modulations_once_and_can_be_undone(model, monkeypatch):
    pipe = stock_pipeline(QWEN_1, model.root, kind=EDIT_PIPELINE)
    options = {"image": photo(300, 280), "steps": 3}
    expected = stock_picture(pipe, "make it red", **options)
    readings = count_readings(monkeypatch)
    assert levels(stock_picture(hydit.accelerate(pipe, "torch"), "make it red", **options), expected) <= 2
    assert len(readings) == 1
    assert hydit.unaccelerate(pipe).transformer.zero_cond_t
    in_chunks = Pipeline(model.root, device="cpu", pieces=Pieces(chunk=300))
    ours = picture(in_chunks, "make it red", edit=[options["image"]], size=(256, 256), guidance=1, steps=3)
    assert levels(ours, expected) <= 2


def count_readings(monkeypatch):
    readings = []
    read = loaded_dit._ChangedWeights.read_late
    monkeypatch.setattr(loaded_dit._ChangedWeights, "read_late", lambda *given: readings.append(1) or read(*given))
    return readings


def test_the_modulations_are_read_once_for_a_schedule_and_follow_a_lightning_lora(model, monkeypatch):
    root = as_release(model.root)
    readings = count_readings(monkeypatch)
    pipeline = Pipeline(root, device="cpu")
    plain = picture(pipeline, "a fox", guidance=1)
    picture(pipeline, "the sea", guidance=1)
    assert len(readings) == 1
    assert not [name for name in pipeline.model.denoiser.dit.weights if "_mod." in name]

    state = {}
    layers = ("to_q", "add_v_proj", "to_add_out", "img_mlp.net.2", "img_mod.1", "txt_mod.1")
    for layer, (down, up) in lora_pairs(diffusers_shapes(checkpoint_of(QWEN_1)), layers).items():
        state |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up, f"{layer}.alpha": torch.tensor(2.0)}
    stock = stock_pipeline(QWEN_1, root)
    stock.load_lora_weights(dict(state))
    expected = stock_picture(stock, "a fox")
    ours = picture(pipeline, "a fox", guidance=1, loras=[str(save(state, "lightning.safetensors"))])
    assert levels(ours, expected) <= 2 < 5 < levels(plain, expected)
    assert levels(picture(pipeline, "a fox", guidance=1), plain) == 0


def test_a_fixed_shift_gives_the_sigmas_of_lightning(model):
    config = model.pipeline.config
    shifted, usual = (
        FlowSampler(hydit.Request("", steps=4, shift=shift).resolve(config.defaults), config.schedule)
        for shift in (3, None)
    )
    assert shifted.timesteps.tolist() == pytest.approx([1000, 900, 750, 500])
    assert float(usual.timesteps[-1]) == pytest.approx(20, abs=1e-3)


def test_an_edit_in_int8_is_planned_for_12_gib_in_a_pc_of_32_gb():
    planner = MemoryPlanner(
        FAMILY.released_checkpoint().quantized("int8"), torch.bfloat16, torch.device("cpu"), Settings()
    )
    edit = Workload((StepShape(2, 4096, reference=4096),), vae=6.6e9)
    plan = planner.plan_within(edit, edit._replace(vae=1.9e9), 10.3e9, HostMemory(32e9, 24e9))
    assert plan.spare >= 0
    assert plan.on_host < 9e9


def test_comfyuis_files_run_by_one_name_and_nothing_is_guessed(model, monkeypatch):
    monkeypatch.setattr(qwen_image_1, "EDITING", model.pipeline.config.defaults)
    models = make_comfyui("ComfyUI", model.root)
    options = {"edit": [photo(100, 100)], "size": (256, 256), "guidance": 1}
    pipeline = Pipeline("qwen_image_edit_2511_fp8mixed", models_dirs=models, device="cpu")
    assert pipeline.config.checkpoint.arch.zero_cond_t
    assert levels(picture(pipeline, "a fox", **options), picture(model.pipeline, "a fox", **options)) <= 1

    dit, _, _ = states_of(model.root)
    folder = models / "diffusion_models"
    marked = locate(save(dit | {ZERO_COND_T: torch.zeros(0)}, folder / "marked.safetensors"))
    assert FAMILY.release_of(marked) == "qwen-image-edit-2511"
    assert "edit" not in locate(save(dit, folder / "qwen_image_fp8_e4m3fn.safetensors")).features.fields
    with pytest.raises(InputError, match="nothing in it says of which release"):
        locate(save(dit, folder / "mine.safetensors", **{"modelspec.architecture": "Qwen-Image"}))
    with pytest.raises(InputError, match="the first Qwen-Image-Edit"):
        locate(save(dit, folder / "qwen_image_edit_fp8_e4m3fn.safetensors"))


def test_too_many_pictures_for_the_text(model):
    with pytest.raises(InputError, match=r"the prompt with its pictures is \d+, and the limit is 1024"):
        model.pipeline("a fox", edit=[photo(64, 64)] * 5, steps=1)
