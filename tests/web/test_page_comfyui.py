"""The page with a ComfyUI's folder, in headless Chromium."""

import pytest
from browser import generate, number, unfold
from comfyui_files import WORKFLOW, save, save_workflow, states_of
from playwright.sync_api import expect
from stream_models import KREA
from support import load_file
from z_models import save_z_lora

from hydit.pictures import read_settings

WORDS = "<b>ink</b> *wash*"


@pytest.mark.slow
def test_comfyuis_picture_brings_its_model_and_its_lora_with_trigger_words(z_comfyui, small_model, start_site, visit):
    lora = save_z_lora(z_comfyui / "loras/styles/ink.safetensors")
    save(load_file(lora), lora, **{"modelspec.trigger_phrase": WORDS})
    save(states_of(small_model(KREA).root)[0], z_comfyui / "unet/krea2_turbo_int8.safetensors")
    site = start_site(device="cpu", models_dirs=z_comfyui)
    page = visit(site)
    expect(number(page, "Shift (0 follows the model)")).to_be_hidden()
    page.set_input_files("#restore input[type=file]", save_workflow(WORKFLOW))
    expect(page.locator("#notice")).to_contain_text("Settings restored.")
    expect(number(page, "Shift (0 follows the model)")).to_have_value("4")
    unfold(page, "Checkpoint")
    assert page.get_by_label("These lack a file").input_value().startswith("krea2_turbo_int8 lacks a text encoder")
    unfold(page, "LoRAs")
    expect(page.get_by_label("Trigger words")).to_have_value(WORDS)
    page.get_by_label("LoRA 2", exact=True).click()
    expect(page.get_by_role("option")).to_have_text(["✓ None", "✓ styles/ink"])
    page.keyboard.press("Escape")

    made = read_settings(generate(page, site))
    expected = {"prompt": "a heron", "sampler": "res_multistep", "shift": 4, "loras": [["ink.safetensors", 0.8]]}
    assert (made["model"], made["request"].items() >= expected.items()) == ("z_image_turbo_bf16.safetensors", True)
