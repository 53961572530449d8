"""Pictures on their way into the page and through it: the boxes, the brush, History, and the buttons that send one."""

import shutil
from pathlib import Path

import pytest
from adapter_files import photo
from browser import choose, generate, number, paint, title_of, unfold, upload, wait_until_loaded
from PIL import Image, PngImagePlugin
from playwright.sync_api import expect
from stream_models import QWEN
from support import pixels

from hydit.pictures import read_settings
from hydit.pictures.reading import register_formats

pytestmark = pytest.mark.slow


def test_inpainting_a_phones_photo_and_using_its_settings_again(start_site, visit):
    register_formats()
    photo(800, 600).save("IMG_2.HEIC")
    original = Image.open("IMG_2.HEIC")
    site = start_site()
    page = visit(site)
    unfold(page, "Inpainting")
    expect(page.locator("#mask canvas")).to_have_count(0)  # With no picture there is nothing to paint on.
    upload(page, "mask", "IMG_2.HEIC")
    page.wait_for_function("document.querySelector('#mask img')?.naturalWidth == 600")
    expect(title_of(page, "Inpainting")).to_contain_text("in use")
    paint(page)
    for _ in range(2):
        page.get_by_role("button", name="Undo").click()
    page.click("#generate")
    expect(page.locator("#status")).to_contain_text("nothing is painted")

    paint(page)
    first = generate(page, site)
    changed = (pixels(Image.open(first)) != pixels(original)).any(axis=2)
    assert changed[400, 300:420].mean() > 0.9 and 0.005 < changed.mean() < 0.05

    page.reload()
    wait_until_loaded(page)
    expect(title_of(page, "Inpainting")).to_contain_text("in use")
    page.get_by_role("tab", name="History").click()
    page.get_by_role("button", name="Use these settings").click()
    expect(page.locator("#notice")).to_have_text("Settings restored.")
    assert Image.open(generate(page, site)).tobytes() == Image.open(first).tobytes()

    unfold(page, "Inpainting")

    page.locator("#mask").get_by_role("button", name="Remove").click()
    expect(title_of(page, "Inpainting")).not_to_contain_text("in use")
    assert read_settings(generate(page, site))["pictures_used"] == {}
    upload(page, "restore", first)
    expect(page.locator("#notice")).to_contain_text("will differ: the picture to start from; the mask")


def test_history_shows_facts_searches_deletes_and_never_shows_a_deleted_picture(start_site, visit, demo):
    site = start_site()
    for colour in ("blue", "red"):
        demo(f"a white star on a {colour} background", steps=6, size=(256, 384)).pictures[0].save(site.results)
    page = visit(site)
    page.get_by_role("tab", name="History").click()
    expect(page.locator("#history figure").first).to_contain_text("256 high, 384 wide · 6 steps")
    page.wait_for_function("document.querySelector('#history img').naturalWidth")

    (site.results / "1.png").unlink()
    demo("a green circle", steps=1).pictures[0].save(site.results)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").first.click()
    expect(page.locator("#history")).to_contain_text("no longer on the server")
    expect(page.locator("#history .prompt").first).to_have_text("a green circle")
    page.wait_for_function("document.querySelector('#history img').naturalWidth == 256")

    page.get_by_label("Search the prompts").fill("STAR blue")
    expect(page.locator("#history .prompt")).to_have_text(["a white star on a blue background"])
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#history")).to_contain_text("No prompt has those words.")
    assert [path.name for path in site.results.glob("*.png")] == ["1.png"]


def test_a_picture_is_sent_to_each_part_of_the_form(start_site, visit):
    site = start_site()
    page = visit(site, viewport={"width": 360, "height": 720})
    page.fill("#prompt textarea", "a red star")
    generate(page, site)

    def send(button, box):
        page.locator("#gallery").get_by_role("button", name=button).click()
        expect(page.locator(f"#{box} img")).to_be_in_viewport()

    send("Extend", "outpaint")
    for side in ("Above", "Below", "On the left"):
        number(page, side).fill("0")
    assert Image.open(generate(page, site)).size == (384, 256)
    send("Enlarge", "hires")
    expect(title_of(page, "Extending")).not_to_contain_text("in use")
    assert Image.open(generate(page, site)).size == (768, 512)
    send("Edit", "image")
    assert read_settings(generate(page, site))["pictures_used"]["image"]["strength"] == 0.6

    page.set_viewport_size({"width": 800, "height": 720})
    page.get_by_role("tab", name="History").click()
    page.locator("#history").get_by_role("button", name="Inpaint").last.click()
    expect(page.locator("#mask canvas")).to_be_in_viewport()
    paint(page)
    settings = read_settings(generate(page, site))
    assert (settings["request"]["prompt"], settings["pictures_used"]["image"]["mask"]) == ("a red star", True)


def test_editing_by_instruction_with_several_pictures(start_site, visit, small_model):
    shutil.copytree(small_model(QWEN).root, "ckpts/small-qwen")
    photo(256, 256).save("a.tiff")
    photo(200, 200).save("b.png")
    site = start_site()
    page = visit(site)
    expect(title_of(page, "Editing")).to_be_hidden()
    unfold(page, "Checkpoint")
    choose(page, "Checkpoint", "small-qwen")
    unfold(page, "Editing")
    upload(page, "edit", ["a.tiff", "b.png"])
    page.wait_for_function("[...document.querySelectorAll('#edit img')].filter(img => img.naturalWidth).length == 2")
    made = generate(page, site)
    assert read_settings(made)["pictures_used"] == {"edit": {"count": 2}}
    upload(page, "restore", made)
    expect(page.locator("#notice")).to_have_text("Settings restored.")


def test_another_programs_picture_is_restored_with_a_notice_in_view_until_the_next_picture(start_site, visit):
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", "a (red:1.2) star <lora:one:0.5>\nSteps: 3, Seed: 7, Size: 384x256, Clip skip: 2")
    Image.new("RGB", (8, 8)).save("theirs.png", pnginfo=info)
    site = start_site()
    page = visit(site, viewport={"width": 360, "height": 720})
    page.locator("#seeds").scroll_into_view_if_needed()
    upload(page, "restore", Path("theirs.png"))
    expect(page.locator("#notice")).to_contain_text("will differ: Clip skip: 2")
    expect(page.locator("#notice")).to_be_in_viewport()
    request = read_settings(generate(page, site))["request"]
    assert [request[name] for name in ("prompt", "seed", "size", "loras")] == [
        "a (red:1.2) star",
        7,
        [256, 384],
        [["one", 0.5]],
    ]
    expect(page.locator("#notice")).to_be_hidden()
