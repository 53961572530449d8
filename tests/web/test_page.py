"""The page, in headless Chromium."""

import ast
import re
import shutil
from string import Formatter

import pytest
from adapter_files import photo, save_controlnet, save_ip_adapter
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import ROOT, hold, pixels, until

from hydit.inputs import CONTROL_TYPES, FITS
from hydit.pictures import Picture, read_settings
from hydit.request.presets import PRESETS
from hydit.web.strings import LANGUAGES, STRINGS

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--enable-unsafe-swiftshader",  # The inpainting canvas needs WebGL.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if not program:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a page, and at the end checks that it asked no other host for anything."""
    pages = []
    asked = []

    def open_page(site, **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("request", lambda request: asked.append(request.url))
        page.goto(site.url)
        page.wait_for_selector("#generate")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not [url for url in asked if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))]


def number(page, label):
    return page.get_by_label(f"number input for {label}", exact=True)


def generate(page, site):
    """The file that was made."""
    before = set(site.results.glob("*.png"))
    page.click("#generate")
    (path,) = until(lambda: set(site.results.glob("*.png")) - before)
    expect(page.locator(f"#gallery img[src$='/{path.name}']").first).to_be_visible()
    return path


def test_every_string_is_in_both_languages_and_is_used():
    for key, texts in STRINGS.items():
        fields = [{field for _, field, _, _ in Formatter().parse(text)} - {None} for text in texts]
        assert len(texts) == len(LANGUAGES) and fields[0] == fields[1], key
        assert re.search("[\u4e00-\u9fff]", texts[1]) and not re.search("[\u4e00-\u9fff]", texts[0]), key
    sources = [path.read_text() for path in (ROOT / "hydit/web").glob("*.py") if path.name != "strings.py"]
    named = {key for source in sources for key in re.findall(r"""say\(["'](\w+)""", source)}
    assert named | {*PRESETS, *FITS, *CONTROL_TYPES, "free_size", "picture_size", "left", "right"} == STRINGS.keys()
    keywords = (node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.keyword))
    assert not [node.value.value for node in keywords if node.arg == "label" and isinstance(node.value, ast.Constant)]


def test_a_run_from_the_queue_to_the_picture_then_a_stop_and_a_comparison(start_site, visit):
    site = start_site()
    page = visit(site)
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
        page.locator("#gallery").get_by_label("Download").first.click()
    picture = pixels(Image.open(download.value.path()))
    assert (picture[128, 128].argmax(), picture[5, 5].argmax()) == (0, 2)

    number(page, "Steps").fill("500")
    page.click("#generate")
    expect(status).to_contain_text("of 500")
    expect(page.locator("#gallery")).to_contain_text("Preview")
    page.click("#stop")
    expect(status).to_have_text("Stopped.")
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


def test_settings_come_back_from_a_png_and_from_an_earlier_servers_history(start_site, visit, demo, tmp_path):
    site = start_site()
    prompt = "<img src=x onerror=document.title='run'> a **star**"
    asked = {"size": (272, 320), "steps": 3, "guidance": 40, "sampler": "euler", "seed": 0, "negative": "blue"}
    asked |= {"loras": ["two:2.5", "one"], "cache_interval": 2, "guidance_interval": (100, 900)}
    original = demo(prompt, **asked).pictures[0].save(site.results)
    photo().save(tmp_path / "plain.png")

    page = visit(site)
    page.set_input_files("#restore input[type=file]", tmp_path / "plain.png")
    expect(page.locator("#status")).to_contain_text("holds no settings")
    elsewhere = read_settings(original) | {"backend": "trt", "precision": "fp8", "model": "<b>theirs</b>"}
    page.set_input_files("#restore input[type=file]", Picture(photo(), elsewhere).save(tmp_path / "elsewhere"))
    expect(page.locator("#status")).to_contain_text("will differ: trt, <b>theirs</b>, fp8")
    page.set_input_files("#restore input[type=file]", original)
    expect(page.locator("#status")).to_have_text("Settings restored.")
    again = generate(page, site)
    assert read_settings(again)["request"] == read_settings(original)["request"]
    assert (pixels(Image.open(again)) == pixels(Image.open(original))).all()

    page.reload()
    page.get_by_role("tab", name="History").click()
    page.locator("#history button.thumbnail-item").last.click()
    expect(page.locator("#history-prompt textarea")).to_have_value(prompt)
    page.get_by_role("button", name="Use these settings").click()
    expect(page.locator("#prompt textarea")).to_have_value(prompt)
    expect(number(page, "Width")).to_have_value("320")
    assert page.title() != "run"


def test_input_pictures(start_site, visit, tmp_path):
    site = start_site()
    save_controlnet(tmp_path / "ckpts/t2i/controlnet/pytorch_model_canny_distill.pt", site.service.pipeline.arch)
    save_ip_adapter(tmp_path / "ckpts/t2i/ip_adapter", site.service.pipeline.arch)
    original = photo(256, 384)
    file = tmp_path / "photo.png"
    original.save(file)
    page = visit(site)
    number(page, "Steps").fill("2")

    def upload(fold, box):
        page.get_by_role("button", name=fold).first.click()
        with page.expect_response(re.compile("/upload")):
            page.set_input_files(f"#{box} input[type=file]", file)

    for fold, box in (("ControlNet", "control"), ("Image to image", "image"), ("Reference image", "reference")):
        upload(fold, box)
        expect(page.locator(f"#{box} img")).to_be_visible()
    expect(page.get_by_label("Size (height x width)")).to_have_value("As the input picture")
    settings = read_settings(generate(page, site))
    assert (settings["request"]["size"], set(settings["pictures_used"])) == (
        [256, 384],
        {"control", "image", "reference"},
    )

    page.reload()
    number(page, "Steps").fill("2")
    page.get_by_role("button", name="Inpainting").click()

    def taken():
        """The editor drops a file that comes before its canvas is set up, and gives no sign of being ready."""
        page.set_input_files("#canvas input[type=file]", [])
        page.set_input_files("#canvas input[type=file]", file)
        page.wait_for_timeout(3000)
        return page.get_by_label("Size (height x width)").input_value() == "As the input picture"

    page.wait_for_selector("#canvas canvas", state="attached")
    until(taken)
    page.locator("#canvas").get_by_label("Brush").first.click()
    page.locator("#canvas canvas").first.scroll_into_view_if_needed()
    box = page.locator("#canvas canvas").first.bounding_box()
    x = box["x"] + box["width"] / 2 + 60
    y = box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 30, y, steps=5)
    page.mouse.up()
    changed = (pixels(Image.open(generate(page, site))) != pixels(original)).any(axis=2)
    assert 0.002 < changed.mean() < 0.3
    page.locator("#canvas").get_by_label("Clear").first.click()
    assert read_settings(generate(page, site))["pictures_used"] == {}


def test_in_chinese_on_a_dark_phone(start_site, visit):
    site = start_site("zh")
    page = visit(site, viewport={"width": 375, "height": 720}, color_scheme="dark", locale="en-US")
    page.get_by_role("button", name="黑色背景上的黄色星形").click()
    expect(page.locator("#prompt textarea")).to_have_value("黑色背景上的黄色星形")
    assert pixels(Image.open(generate(page, site)))[3, 3].max() < 80
    expect(page.locator("#status")).to_have_text("完成。")
    expect(page.locator("#restore")).not_to_contain_text("Drop")
    assert page.evaluate("document.body.classList.contains('dark') && document.documentElement.scrollWidth <= 375")
    page.get_by_role("tab", name="系统").click()
    expect(page.locator("#engines")).to_have_text("尚未构建任何引擎。")
    page.click("#examine")
    expect(page.locator("#findings")).to_contain_text("only draws shapes")
