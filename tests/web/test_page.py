"""The page, in headless Chromium."""

import re
import shutil

import pytest
from adapter_files import photo, save_controlnet, save_ip_adapter
from browser import choose, generate, number, unfold, upload
from PIL import Image
from playwright.sync_api import expect
from support import hold, pixels

from hydit.pictures import read_settings
from hydit.pictures.png import Picture


def test_a_run_from_the_queue_to_the_picture_then_a_stop_and_a_comparison(start_site, visit):
    site = start_site()
    page = visit(site, steps=25)
    release = hold(site.service)
    status = page.locator("#status")
    page.fill("#prompt textarea", "a red circle in the center on a blue background")
    page.get_by_label("Seed").fill("3")
    page.click("#generate")
    expect(status).to_contain_text("with 1 ahead")
    release.set()
    page.wait_for_selector("#status progress[value]")
    expect(page.locator("#gallery")).to_contain_text(re.compile(r"seed 3 · torch · exact · [0-9.]+ s"))
    with page.expect_download() as download:
        page.locator("#gallery").get_by_role("link", name="Download").click()
    picture = pixels(Image.open(download.value.path()))
    assert (picture[128, 128].argmax(), picture[5, 5].argmax()) == (0, 2)

    number(page, "Steps").fill("500")
    page.click("#generate")
    expect(status).to_contain_text("of 500")
    expect(page.locator("#gallery")).to_contain_text("Preview")
    page.click("#stop")
    expect(status).to_contain_text("Stopped.")
    expect(page.locator("#gallery")).to_contain_text("seed 3")
    expect(page.locator("#gallery")).not_to_contain_text("Preview")
    assert not site.service.queue.open_tickets()
    assert len(list(site.results.glob("*.png"))) == 1

    number(page, "Steps").fill("6")
    page.get_by_role("button", name="Random").click()
    expect(page.get_by_label("Seed")).to_have_value("-1")
    page.get_by_role("tab", name="Compare").click()
    page.click("#compare")
    expect(page.locator("#compare-status")).to_contain_text(
        re.compile(r"seed (\d+) .* exact .*\s.* seed \1 .* turbo .*\sPSNR \d")
    )
    expect(page.locator("#slider img")).to_have_count(2)


@pytest.mark.slow
def test_settings_come_back_from_a_png_and_from_an_earlier_servers_history(start_site, visit, demo, tmp_path):
    site = start_site()
    prompt = "<img src=x onerror=document.title='run'> a **star** ${document.title='run'} {{x}}"
    asked = {"size": (272, 320), "steps": 3, "guidance": 40, "sampler": "euler", "seed": 0, "negative": "blue"}
    asked |= {"loras": ["two:2.5", "one"], "cache_interval": 2, "guidance_interval": (100, 900)}
    original = demo(prompt, **asked).pictures[0].save(site.results)
    photo().save(tmp_path / "plain.png")

    page = visit(site)
    page.set_input_files("#restore input[type=file]", tmp_path / "plain.png")
    expect(page.locator("#notice")).to_contain_text("holds no settings")
    elsewhere = read_settings(original) | {"backend": "trt", "precision": "fp8"}
    page.set_input_files("#restore input[type=file]", Picture(photo(), elsewhere).save(tmp_path / "elsewhere"))
    expect(page.locator("#notice")).to_contain_text("will differ: the backend trt; the precision fp8")
    page.set_input_files("#restore input[type=file]", original)
    expect(page.locator("#notice")).to_contain_text("Settings restored.")
    again = generate(page, site)
    assert read_settings(again)["request"] == read_settings(original)["request"]
    assert (pixels(Image.open(again)) == pixels(Image.open(original))).all()

    page = visit(site)
    page.get_by_role("tab", name="History").click()
    expect(page.locator("#history .prompt").last).to_have_text(prompt)
    page.get_by_role("button", name="Use these settings").last.click()
    expect(page.locator("#prompt textarea")).to_have_value(prompt)
    expect(number(page, "Width")).to_have_value("320")
    assert page.title() != "run"


def test_input_pictures(start_site, visit, tmp_path):
    site = start_site()
    save_controlnet(
        tmp_path / "ckpts/t2i/controlnet/pytorch_model_canny_distill.pt",
        site.service.workers.pipeline.config.checkpoint.arch,
    )
    save_ip_adapter(tmp_path / "ckpts/t2i/ip_adapter", site.service.workers.pipeline.config.checkpoint.arch)
    original = photo(256, 384)
    file = tmp_path / "photo.png"
    original.save(file)
    page = visit(site)
    for fold, box in (("ControlNet", "control"), ("Image to image", "image"), ("Reference image", "reference")):
        unfold(page, fold)
        upload(page, box, file)
        expect(page.locator(f"#{box} img")).to_be_visible()
    expect(page.get_by_label("Size (height x width)")).to_have_value("As the input picture")
    settings = read_settings(generate(page, site))
    assert (settings["request"]["size"], set(settings["pictures_used"])) == (
        [256, 384],
        {"control", "image", "reference"},
    )


@pytest.mark.slow
def test_the_form_follows_the_family_of_the_chosen_model(start_site, visit, z_root):
    shutil.copytree(z_root, "ckpts/small-z")
    site = start_site()
    page = visit(site)
    first = site.service.files
    unfold(page, "Checkpoint")
    choose(page, "Checkpoint", "small-z")
    expect(page.get_by_label("Sampler", exact=True)).to_have_value("euler")
    expect(page.locator("button.label-wrap", has_text="ControlNet")).to_be_hidden()
    settings = read_settings(generate(page, site))
    assert (settings["family"], settings["request"]["guidance"], settings["request"]["negative"]) == ("Z-Image", 1, "")

    choose(page, "Checkpoint", first.name)
    expect(page.locator("button.label-wrap", has_text="ControlNet")).to_be_visible()
    expect(page.get_by_label("Sampler", exact=True)).to_have_value(first.defaults.sampler)
    assert read_settings(generate(page, site))["family"] == "HunyuanDiT"
