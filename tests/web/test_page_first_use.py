"""What a new user meets: another model, a phone, a slow link, and files that go away."""

import shutil

import httpx
import pytest
from adapter_files import photo
from browser import choose, generate, number, paint, unfold, upload, wait_until_loaded
from PIL import Image
from playwright.sync_api import expect
from stream_models import KLEIN, QWEN
from support import pixels

from hydit import Pipeline
from hydit.models.locate import DEMOS
from hydit.pictures import read_settings
from hydit.pictures.png import Picture

pytestmark = pytest.mark.slow
SIZE = "Size (height x width)"


def test_another_model_brings_its_sizes_and_examples(start_site, visit, z_root):
    shutil.copytree(z_root, "ckpts/z")
    page = visit(start_site())
    unfold(page, "Checkpoint")
    choose(page, "Checkpoint", "z")
    expect(page.get_by_label(SIZE, exact=True)).to_have_value("1024 x 1024")
    expect(number(page, "Height")).to_have_value("1024")
    expect(page.locator("#examples")).to_contain_text("old fisherman")
    choose(page, SIZE, "832 x 1248")
    expect(number(page, "Width")).to_have_value("1248")
    page.reload()
    wait_until_loaded(page)
    expect(page.get_by_label(SIZE, exact=True)).to_have_value("832 x 1248")
    unfold(page, "Checkpoint")
    choose(page, "Checkpoint", "demo_model")
    expect(page.get_by_label(SIZE, exact=True)).to_have_value("256 x 256")


def test_a_second_finger_paints_nothing_and_a_failed_press_says_so(start_site, visit):
    photo().save("photo.png")
    site = start_site()
    page = visit(site, viewport={"width": 360, "height": 720}, has_touch=True)
    unfold(page, "Inpainting")
    upload(page, "mask", "photo.png")
    canvas = page.locator("#mask canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    first, second = ({"x": box["x"] + x, "y": box["y"] + 50, "id": x} for x in (40, 120))
    session = page.context.new_cdp_session(page)
    for kind, points in (("touchStart", [first]), ("touchStart", [first, second]), ("touchEnd", [])):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.click("#generate")
    expect(page.locator("#status")).to_contain_text("nothing is painted")
    paint(page)
    generate(page, site)
    expect(page.locator("#status")).to_contain_text("Done.")

    def fail_a_press(route):
        is_press = len(route.request.post_data_json["data"]) > 20
        route.fulfill(status=500, body="Internal Server Error") if is_press else route.continue_()

    page.route("**/run/predict*", fail_a_press)
    page.click("#generate")
    expect(page.locator("#status")).to_contain_text("the server failed, or did not answer")
    page.unroute_all()
    generate(page, site)
    expect(page.locator("#status")).to_contain_text("Done.")


def test_generate_waits_for_a_photo_that_is_on_its_way(start_site, visit):
    photo(256, 384).save("photo.png")
    site = start_site()
    page = visit(site)
    held = []
    page.route("**/gradio_api/upload?*", lambda route: held.append(route))
    page.route("**/gradio_api/upload", lambda route: held.append(route))
    unfold(page, "Image to image")

    def press_early():
        page.set_input_files("#image input[type=file]", "photo.png")
        expect(page.locator("#image .arriving")).to_be_visible()
        page.click("#generate")
        expect(page.locator("#status")).to_contain_text("Waiting for the upload")
        return held.pop()

    press_early().abort()
    expect(page.locator("#status")).to_contain_text("a picture did not arrive")
    press_early().continue_()
    expect(page.locator("#status")).to_contain_text("Done.")
    (made,) = site.results.glob("*.png")
    assert "image" in read_settings(made)["pictures_used"]
    assert Image.open(made).size == (384, 256)


def test_what_is_hidden_removed_or_gone_spoils_no_run(start_site, visit, small_model, tmp_path):
    shutil.copytree(small_model(QWEN).root, "ckpts/qwen")
    photo().save("photo.png")
    site = start_site()
    page = visit(site)
    unfold(page, "Checkpoint")
    choose(page, "Checkpoint", "qwen")
    choose(page, "Background", "opaque")
    unfold(page, "Editing")
    upload(page, "edit", "photo.png")
    expect(page.locator("#edit img")).to_be_visible()
    assert Image.open(generate(page, site)).mode == "RGB"
    choose(page, "Checkpoint", "demo_model")
    for uploaded in tmp_path.glob("cache0/*/photo.png"):
        uploaded.unlink()
    assert read_settings(generate(page, site))["pictures_used"] == {}

    page.locator("#gallery").get_by_role("button", name="Enlarge").click()
    page.locator("#hires").get_by_role("button", name="Remove").click()
    expect(number(page, "Times as large (1 is off)")).to_have_value("1")

    unfold(page, "LoRAs")
    choose(page, "LoRA 1", "one")
    shutil.rmtree("ckpts/t2i/lora/one")
    expect(page.get_by_label("LoRA 1", exact=True)).to_have_value("one (its file is gone)")
    choose(page, "LoRA 1", "None")
    assert Image.open(generate(page, site)).size == (256, 256)


def test_a_link_never_opens_the_picture_that_took_its_number(start_site, visit, demo):
    site = start_site()
    path = demo("a red star", steps=1).pictures[0].save(site.results)
    page = visit(site)
    page.get_by_role("tab", name="History").click()
    link = page.locator("#history figure > a").evaluate("link => link.href")
    assert httpx.get(link).status_code == 200
    path.unlink()
    assert demo("a blue square", steps=1).pictures[0].save(site.results) == path
    assert httpx.get(link).status_code == 404


def test_an_editors_examples_show_an_edit(start_site, visit):
    shutil.copytree(DEMOS["klein"], "ckpts/klein")
    site = start_site()
    page = visit(site)
    example = page.get_by_role("button", name="An edit: make the circle green")
    expect(example).to_have_count(0)
    unfold(page, "Checkpoint")
    choose(page, "Checkpoint", "klein")
    example.click()
    expect(page.locator("#prompt textarea")).to_have_value("make the circle green")
    settings = read_settings(generate(page, site))
    assert (settings["family"], settings["pictures_used"]) == (KLEIN, {"edit": {"count": 1}})


def test_a_flow_models_picture_from_when_fast_skipped_nothing_is_restored_whole(start_site, visit):
    shutil.copytree(DEMOS["klein"], "ckpts/klein")
    (exact,) = Pipeline("ckpts/klein", device="cpu")("a red star", steps=40, guidance=1).pictures
    site = start_site()
    page = visit(site)
    older = Picture(exact.image, exact.settings | {"preset": "fast"}).save("older")
    page.set_input_files("#restore input[type=file]", older)
    expect(page.locator("#notice")).to_contain_text("Settings restored.")
    again = generate(page, site)
    assert read_settings(again)["preset"] == "fast"
    assert (pixels(Image.open(again)) == pixels(exact.image)).all()
