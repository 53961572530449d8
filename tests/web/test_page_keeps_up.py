"""Nothing that the page shows is out of date, and nothing that the visitor did is lost."""

import re
import shutil
from pathlib import Path

import pytest
from adapter_files import photo
from browser import choose, generate, number, paint, unfold, upload
from playwright.sync_api import expect
from stream_models import QWEN
from support import hold, until

from hydit import InputError, Request
from hydit.errors import require_choice
from hydit.pictures import read_settings
from hydit.pictures.reading import read_photo
from hydit.server.customers import Credentials
from hydit.web.translator import Translator

IS_WITHIN_ITS_SLIDER = "one => one.getBoundingClientRect().right <= one.parentElement.getBoundingClientRect().right + 1"
PAINTED = "canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"


@pytest.mark.slow
def test_notices_reuse_a_typed_prompt_and_erasing(start_site, visit):
    photo().save("photo.png")
    site = start_site()
    page = visit(site, viewport={"width": 1280, "height": 800})
    prompt = page.locator("#prompt textarea")
    page.set_input_files("#restore input[type=file]", "photo.png")
    expect(page.locator("#notice")).to_contain_text("holds no settings")
    prompt.fill("a red star")
    number(page, "Pictures").fill("4")
    generate(page, site)
    expect(page.locator("#notice")).to_be_hidden()

    page.locator("#gallery .thumbnails button").nth(2).click()
    page.get_by_role("button", name="Reuse").click()
    expect(page.get_by_label("Seed")).to_have_value(str(read_settings(site.results / "2.png")["request"]["seed"]))
    expect(number(page, "Pictures")).to_have_value("1")

    prompt.fill("a blue hat")
    page.locator("#gallery figure:not([hidden])").get_by_role("button", name="Inpaint").click()
    canvas = page.locator("#mask canvas")
    expect(canvas).to_be_visible()
    expect(prompt).to_have_value("a blue hat")
    paint(page)
    for button, is_painted in (("Erase all", False), ("Undo", True), ("Undo", False)):
        page.locator("#mask").get_by_role("button", name=button).click()
        assert canvas.evaluate(PAINTED) == is_painted

    unfold(page, "Extending")
    limits = page.locator("#settings .max_value:visible")
    expect(limits.filter(has_text="1024")).to_have_count(4)
    for width in (1280, 900, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert limits.evaluate_all(f"labels => labels.every({IS_WITHIN_ITS_SLIDER})")


@pytest.mark.slow
def test_each_customers_history_follows_its_runs_and_turns_to_the_top(start_site, visit, demo):
    site = start_site(customers=[Credentials("anna", "first"), Credentials("bo", "second")])
    picture = demo("a red star", steps=1).pictures[0]
    for _ in range(50):
        picture.save(site.results / "anna")
    anna = visit(site, http_credentials={"username": "anna", "password": "first"})
    release = hold(site.service)
    anna.fill("#prompt textarea", "a green square")
    anna.click("#generate")
    until(lambda: anna.wait_for_timeout(20) or site.service.queue.open_tickets("anna"))
    anna.get_by_role("tab", name="History").click()
    first = anna.locator("#history figure").first
    expect(first).to_contain_text("a red star")
    release.set()
    expect(first).to_contain_text("a green square")
    anna.get_by_role("button", name="Older").click()
    expect(anna.locator("#pages")).to_contain_text("Page 2 of 3")
    expect(first).to_be_in_viewport()

    bo = visit(site, http_credentials={"username": "bo", "password": "second"})
    bo.get_by_role("tab", name="History").click()
    expect(bo.locator("#history")).to_have_text("There are no pictures yet.")


@pytest.mark.slow
def test_system_follows_the_model_compare_says_why_and_remove_takes_one(start_site, visit, small_model):
    shutil.copytree(small_model(QWEN).root, "ckpts/editor")
    photo().save("photo.png")
    page = visit(start_site())
    page.get_by_role("tab", name="System").click()
    expect(page.locator("#findings")).to_contain_text("demo_model")
    page.get_by_role("tab", name="Generate").click()
    unfold(page, "Checkpoint")
    choose(page, "Checkpoint", "editor")
    unfold(page, "Editing")
    for count in (1, 2):
        upload(page, "edit", "photo.png")
        expect(page.locator("#edit figure")).to_have_count(count)
    page.locator("#edit").get_by_role("button", name="Remove").first.click()
    expect(page.locator("#edit figure")).to_have_count(1)

    page.get_by_role("tab", name="Compare").click()
    choose(page, "Right · Speed", "fast")
    page.click("#compare")
    expect(page.locator("#compare-status")).to_contain_text(re.compile("identical. With .* exact and fast do the same"))
    page.get_by_role("tab", name="System").click()
    expect(page.locator("#running")).to_contain_text("Model: editor")
    expect(page.locator("#findings")).to_contain_text("editor")


@pytest.mark.parametrize(("width", "remedy"), [(4000, "at 4000 pixels it is too large"), (3500, "at most 1.15 times")])
def test_a_large_photo_is_told_what_will_work(width, remedy, demo):
    with pytest.raises(InputError, match=remedy):
        demo.resolve(Request("", image=photo(600, width), hires=1.25))
    assert demo.resolve(Request("", image=photo(600, 3500), hires=1.15)).final_size == (690, 4025)


def test_chinese_has_its_own_punctuation_and_a_visitors_words_keep_theirs():
    Path("a, b.png").write_text("no picture")
    say = Translator("zh")
    with pytest.raises(InputError) as refusal:
        read_photo(Path("a, b.png"), say("the picture"))
    assert "," not in say.message(refusal.value).replace("“a, b.png”", "")
    with pytest.raises(InputError) as refusal:
        require_choice("x", "a", ["b", "c"])
    assert "b、c" in say.message(refusal.value)
