"""Driving the page in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import until

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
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
    """Opens a page, and at the end checks that no script failed, and that it asked no other host for anything."""
    pages = []
    asked = []
    errors = []

    def open_page(site, steps=2, **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.goto(site.url)
        wait_until_loaded(page)
        page.locator("#settings input[type=number]").nth(3).fill(str(steps))
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not errors
    assert not [url for url in asked if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))]


def wait_until_loaded(page):
    page.wait_for_function("window.hyditRecalled")
    page.wait_for_timeout(200)


def number(page, label):
    return page.get_by_label(f"number input for {label}", exact=True)


def small_size(page):
    for side in ("Height", "Width"):
        number(page, side).fill("256")


def choose(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


def unfold(page, title):
    """Gradio resets a fold's controls just before it first paints them. Only a script can type as early as that."""
    page.locator("button.label-wrap", has_text=title).click()
    page.evaluate("async () => { for (const frame of [1, 2, 3]) await new Promise(requestAnimationFrame) }")


def upload(page, box, file):
    with page.expect_response(re.compile("/upload")):
        page.set_input_files(f"#{box} input[type=file]", file)


def paint(page):
    """Draw a stroke to the right of the middle of the picture to inpaint."""
    canvas = page.locator("#mask canvas")
    canvas.scroll_into_view_if_needed()
    canvas.hover()
    box = canvas.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + box["height"] / 2, steps=5)
    page.mouse.up()


def title_of(page, fold):
    return page.locator("button.label-wrap", has_text=fold)


def generate(page, site):
    """The first file that was made."""
    before = set(site.results.glob("*.png"))
    page.click("#generate")

    def made():
        page.wait_for_timeout(20)
        return set(site.results.glob("*.png")) - before

    path = min(until(made))
    expect(page.locator(f"#gallery img[src*='/{path.name}?']").first).to_be_visible()
    return path
