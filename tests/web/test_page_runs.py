"""The page never acts on the wrong thing: input that comes fast or oddly, and runs that are interrupted."""

import re
import shutil
import threading
from pathlib import Path

import pytest
from adapter_files import photo, save_lora
from browser import choose, generate, number, small_size, unfold, upload, wait_until_loaded
from PIL import Image
from playwright.sync_api import expect
from support import PROMPT, TINY, hold, until

from hydit import Pipeline
from hydit.pictures import read_settings

pytestmark = pytest.mark.slow


def newest(site):
    return read_settings(max(site.results.glob("*.png"), key=lambda path: int(path.stem)))


def test_compare_takes_a_pasted_prompt_and_tells_what_ran(start_site, visit):
    site = start_site()
    page = visit(site, steps=8)
    page.fill("#prompt textarea", "an old prompt")
    unfold(page, "Caching and guidance")
    number(page, "Cache interval (0 follows the speed)").fill("3")
    unfold(page, "Caching and guidance")
    expect(page.locator("button.label-wrap", has_text="Caching and guidance")).to_contain_text("in use")
    generate(page, site)
    expect(page.locator("#gallery")).to_contain_text("exact + cache interval 3")

    page.get_by_role("tab", name="Compare").click()
    box = page.locator("#compare-prompt").get_by_role("textbox")
    expect(box).to_have_value("an old prompt")
    box.select_text()
    page.context.new_cdp_session(page).send(
        "Input.imeSetComposition", {"text": "hong", "selectionStart": 4, "selectionEnd": 4}
    )
    page.keyboard.insert_text("红色的猫")
    page.click("#compare")
    status = page.locator("#compare-status")
    expect(status).to_contain_text(re.compile("(Left|Right) · (Step|Preparing)"))
    expect(status).to_contain_text("Higher is closer")
    expect(status).to_contain_text("It does not know 猫")
    expect(status).not_to_contain_text("cache interval")
    assert newest(site)["request"]["prompt"] == "红色的猫"
    page.get_by_role("tab", name="Generate").click()
    expect(page.locator("#prompt textarea")).to_have_value("红色的猫")


def test_generate_at_once_after_stop_and_a_stop_in_the_last_step(start_site, visit, monkeypatch):
    site = start_site()
    page = visit(site)
    status = page.locator("#status")
    reached = threading.Event()
    release = threading.Event()
    generate_pictures = Pipeline.generate

    def pause_at_the_end(self, request, *arguments):
        result = generate_pictures(self, request, *arguments)
        reached.set()
        release.wait(60)
        return result

    monkeypatch.setattr(Pipeline, "generate", pause_at_the_end)
    page.fill("#prompt textarea", "a red star")
    page.dblclick("#generate")
    expect(status).to_contain_text("Step 2 of 2")
    until(reached.is_set)
    assert len(site.service.queue.open_tickets()) == 1
    expect(status).to_contain_text("This run has yet to end")
    page.click("#stop")
    expect(status).to_contain_text("Stopping")
    page.fill("#prompt textarea", "a blue star")
    page.click("#generate")
    expect(status).to_contain_text("with 1 ahead")
    release.set()
    expect(status).to_contain_text("Done.")
    assert [read_settings(path)["request"]["prompt"] for path in site.results.glob("*.png")] == ["a blue star"]


def test_reuse_takes_the_chosen_picture_after_a_fullscreen_that_covers_the_form(start_site, visit):
    site = start_site()
    page = visit(site, steps=1, viewport={"width": 1280, "height": 800})
    number(page, "Pictures").fill("3")
    page.get_by_label("Seed").fill("10")
    generate(page, site)
    expect(page.locator("#gallery .thumbnails button")).to_have_count(3)
    page.locator("#gallery .thumbnails button").last.click()
    page.get_by_role("button", name="Fullscreen").click()
    page.wait_for_function("document.fullscreenElement?.src.includes('2.png')")
    assert page.evaluate("document.elementFromPoint(200, 400) === document.fullscreenElement")
    page.mouse.click(200, 400)
    page.wait_for_function("!document.fullscreenElement")
    page.get_by_role("button", name="Reuse").click()
    expect(page.get_by_label("Seed")).to_have_value("12")


def test_restoring_removes_a_leftover_picture_and_names_another_schedule(start_site, visit, demo, tmp_path):
    site = start_site()
    plain = demo(PROMPT, steps=2).pictures[0].save(tmp_path / "made")
    other = Pipeline(demo=True, device="cpu", schedule={"beta_end": 0.03})(PROMPT, steps=2).pictures[0]
    other.write(tmp_path / "other.jpg")
    photo().save(tmp_path / "photo.png")
    page = visit(site)
    unfold(page, "Image to image")
    upload(page, "image", tmp_path / "photo.png")
    expect(page.locator("button.label-wrap", has_text="Image to image")).to_contain_text("in use")
    upload(page, "restore", plain)
    expect(page.locator("#notice")).to_contain_text("Settings restored.")
    assert Image.open(generate(page, site)).tobytes() == Image.open(plain).tobytes()
    upload(page, "restore", tmp_path / "other.jpg")
    expect(page.locator("#notice")).to_contain_text("will differ: the noise schedule beta_end 0.03")


def test_a_run_and_the_form_outlive_a_reload_and_a_lost_connection(start_site, visit):
    site = start_site()
    page = visit(site, steps=500)
    status = page.locator("#status")
    page.fill("#prompt textarea", "a red star")
    number(page, "Pictures").fill("4")
    page.click("#generate")
    expect(status).to_contain_text("of 500")
    page.fill("#prompt textarea", "typed since")
    page.wait_for_timeout(300)
    page.reload()
    expect(status).to_contain_text("of 500")
    expect(page.locator("#prompt textarea")).to_have_value("typed since")

    with page.expect_navigation():  # Gradio reloads the page when it gets through again.
        page.context.set_offline(True)
        page.wait_for_timeout(1500)
        page.context.set_offline(False)
    wait_until_loaded(page)
    expect(status).to_contain_text("of 500")
    expect(number(page, "Steps")).to_have_value("500")
    page.click("#stop")
    expect(status).to_contain_text("Stopped.")
    expect(page.locator("#gallery img")).to_have_count(0)


def test_history_and_an_upload_after_a_restart(start_site, visit, demo, tmp_path):
    site = start_site()
    demo("a red star", steps=1).pictures[0].save(site.results)
    demo("a blue star", steps=1).pictures[0].save(site.results)
    Image.new("1", (20_000, 20_000)).save(site.results / "2.png")
    photo().save(tmp_path / "photo.png")
    page = visit(site)
    unfold(page, "Image to image")
    upload(page, "image", tmp_path / "photo.png")
    expect(page.locator("#image img")).to_be_visible()
    page.get_by_role("tab", name="History").click()
    expect(page.locator("#history .prompt")).to_have_text(["a blue star", "a red star"])

    with page.expect_navigation():
        site.stop()
        page.wait_for_selector(".toast-body")
        start_site(port=int(site.url.rpartition(":")[2]))
    wait_until_loaded(page)
    page.click("#generate")
    expect(page.locator("#status")).to_contain_text("the picture has expired on the server")
    page.get_by_role("tab", name="History").click()
    page.wait_for_function("[...document.querySelectorAll('#history img')].filter(img => img.naturalWidth).length == 2")
    page.get_by_role("button", name="Use these settings").last.click()
    expect(page.locator("#prompt textarea")).to_have_value("a red star")


def test_new_files_appear_and_a_checkpoint_keeps_the_users_steps(start_site, visit, tiny_root, tmp_path):
    site = start_site()
    page = visit(site, steps=7)
    save_lora(tmp_path / "ckpts/t2i/lora/late", TINY.arch)
    shutil.copytree(tiny_root, tmp_path / "ckpts/tiny")
    unfold(page, "LoRAs")
    unfold(page, "Checkpoint")
    page.wait_for_timeout(3000)
    choose(page, "Checkpoint", "tiny")
    expect(page.locator("#heading")).to_contain_text("tiny (random weights)")
    choose(page, "LoRA 1", "late")
    expect(number(page, "Guidance")).to_have_value("6")
    small_size(page)
    settings = read_settings(generate(page, site))
    assert (settings["model"], settings["request"]["steps"], settings["request"]["loras"]) == ("tiny", 7, [["late", 1]])


def test_an_open_menu_that_loses_choices_shows_the_rest_and_the_page_goes_on(start_site, visit):
    site = start_site()
    page = visit(site)
    unfold(page, "LoRAs")
    page.get_by_label("LoRA 1", exact=True).click()
    expect(page.get_by_role("option")).to_contain_text(["None", "one", "two"])
    site.service.loras.by_name["one"].unlink()
    expect(page.get_by_role("option")).to_have_count(2)
    page.get_by_role("option", name="two").click()
    assert read_settings(generate(page, site))["request"]["loras"] == [["two", 1]]


def test_with_nothing_saved(start_site, visit):
    site = start_site(results=None)
    page = visit(site)
    page.get_by_label("Seed").fill("5")
    page.click("#generate")
    expect(page.locator("#gallery img[src$='/seed-5.png']").first).to_be_visible()
    expect(page.get_by_role("tab", name="History")).to_have_count(0)


def test_typing_goes_on_through_previews_and_a_reload(start_site, visit):
    site = start_site()
    page = visit(site, steps=12, viewport={"width": 360, "height": 720})
    prompt = page.locator("#prompt textarea")
    page.click("#generate")
    prompt.click()
    page.keyboard.type("a red")
    expect(page.locator("#status")).to_contain_text("Done.")
    expect(page.locator("#gallery .caption")).to_contain_text("seed")
    page.keyboard.type(" star")
    expect(prompt).to_have_value("a red star")
    expect(page.locator("#stop")).to_be_in_viewport()

    held = []
    page.route(re.compile("/run/predict"), lambda route: held.append(route))
    page.reload()
    prompt.fill("typed at once")
    until(lambda: page.wait_for_timeout(50) or held)
    page.unroute_all()
    wait_until_loaded(page)
    expect(number(page, "Steps")).to_have_value("12")
    expect(prompt).to_have_value("typed at once")


def test_a_run_that_the_server_has_forgotten_is_reported(start_site, visit):
    site = start_site()
    page = visit(site)
    release = hold(site.service)
    page.click("#generate")
    expect(page.locator("#status")).to_contain_text("with 1 ahead")
    page.wait_for_function("sessionStorage.hyditBusy?.includes('status')")
    page.goto("about:blank")
    release.set()
    site.stop()
    page.goto(start_site(port=int(site.url.rpartition(":")[2])).url)
    expect(page.locator("#status")).to_contain_text("The server was restarted, and your run was lost")


def test_system_names_what_runs_and_lists_the_engines_anew(start_site, visit, monkeypatch):
    monkeypatch.setattr("hydit.tools.doctor._tensorrt", lambda: ("ok", "It is checked by other tests."))
    site = start_site()
    page = visit(site)
    page.get_by_role("tab", name="System").click()
    expect(page.locator("#running")).to_have_text("Model: demo_model · Backend: torch · Precision: fp32")
    expect(page.locator("#system-status")).to_contain_text("Done.")
    assert "/" not in page.locator("#findings tr", has_text="Weights").inner_text()
    folder = Path(site.service.info.settings.engine_dir)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "block-fp16-0123456789ab.plan").touch()
    page.click("#examine")
    expect(page.locator("#engines")).to_contain_text("block-fp16-0123456789ab")
